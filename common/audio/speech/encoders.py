"""Frozen pretrained encoders of speech: Whisper's, and wav2vec2 with its relatives."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.encoders import HubAudioEncoder
from common.audio.spectrogram import hann
from common.core.errors import UserError
from common.models import pretrained

STRIDE, FIELD = 320, 400
"""Samples from one frame to the next, and under one frame of wav2vec2."""


class SpeechEncoder(nn.Module):
    """Gives two layers' features for each 20 ms of a wave at 16 kHz, whatever its loudness.

    They are the layers that say most of the sounds and least of the speaker: Whisper's late ones,
    and wav2vec2's middle ones (Pasad, Chou and Livescu 2021).
    """

    def __init__(self, network: nn.Module, assets: Mapping[str, Any]) -> None:
        super().__init__()
        self.network: Any = network
        self.assets = dict(assets)
        """What it takes to make this encoder again without a download."""
        self.is_whisper = isinstance(network, HubAudioEncoder)
        described = assets["model"]
        width = described["d_model" if self.is_whisper else "hidden_size"]
        depth = described["encoder_layers" if self.is_whisper else "num_hidden_layers"]
        shares = (2 / 3, 1) if self.is_whisper else (1 / 2, 3 / 4)
        self.depths = [round(share * depth) for share in shares]
        self.features = 2 * width
        pretrained.freeze(self)

    @classmethod
    def load(cls, name: str) -> "SpeechEncoder":
        """Load a pretrained encoder by its Hub id or folder."""
        name = pretrained.locate(name, "--encoder", ("small",))
        with pretrained.loading(name, "--encoder") as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.model_type == "whisper":
                whisper = HubAudioEncoder.load(name)
                return cls(whisper, whisper.assets)
            if math.prod(getattr(config, "conv_stride", ())) != STRIDE:
                raise UserError(
                    f"--encoder {name} is a {config.model_type} model. Give a Whisper, or a "
                    "wav2vec2, HuBERT or WavLM with 50 frames a second."
                )
            network = pretrained.load_model(transformers.AutoModel, name, ("masked_spec_embed",))
            if hasattr(network, "masked_spec_embed"):  # of pretraining, and often left unset
                nn.init.zeros_(network.masked_spec_embed)
            return cls(network, {"model": pretrained.describe_model(network)})

    @classmethod
    def remake(cls, assets: Mapping[str, Any]) -> "SpeechEncoder":
        """Make the encoder that an export's `assets` describe, with fresh weights."""
        if "extractor" in assets:
            return cls(HubAudioEncoder.remake(assets), assets)
        return cls(pretrained.remake_model("AutoModel", assets["model"]), assets)

    def _whisper_mels(self, waves: Tensor) -> Tensor:
        """Return (1, frames, mels), as the extractor does."""
        # In single precision, ONNX Runtime's transform is off in the quiet bands.
        extractor = self.network.extractor
        waves = waves.double() if waves.is_cpu else waves.float()
        window = torch.from_numpy(hann(extractor.n_fft, extractor.n_fft)).to(waves)
        filters = torch.from_numpy(extractor.mel_filters).to(waves)
        with torch.autocast(waves.device.type, enabled=False):
            spectra = torch.stft(
                waves, extractor.n_fft, extractor.hop_length, window=window, return_complex=True
            )
            power = filters.T @ torch.view_as_real(spectra)[:, :, :-1].square().sum(3)
        logs = power.clamp(min=1e-10).log10()
        return ((logs.maximum(logs.max() - 8) + 4) / 4).mT

    def forward(self, waves: Tensor) -> Tensor:
        """(1, frames x STRIDE) of unit variance -> (1, frames, features), centred on sample 0."""
        weight = next(self.parameters())
        frames = waves.shape[1] // STRIDE
        if self.is_whisper:
            mels = self._whisper_mels(0.05 * waves).to(weight)
            states, _ = self.network.hidden_states(mels, torch.ones_like(mels[..., 0]).bool())
        else:
            padded = F.pad(waves, (FIELD // 2, FIELD // 2)).to(weight)
            states = self.network(padded, output_hidden_states=True).hidden_states
        layers = [states[depth][:, :frames].to(weight.dtype) for depth in self.depths]
        return torch.cat([F.layer_norm(layer, layer.shape[2:]) for layer in layers], dim=2)
