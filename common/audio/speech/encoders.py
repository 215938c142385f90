"""Frozen pretrained encoders of speech: Whisper's, and wav2vec2 with its relatives."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.encoders import HubAudioEncoder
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
        self.depths, self.features = [round(share * depth) for share in shares], 2 * width
        pretrained.freeze(self)

    @classmethod
    def load(cls, name: str) -> "SpeechEncoder":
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
        if "extractor" in assets:
            return cls(HubAudioEncoder.remake(assets), assets)
        return cls(pretrained.remake_model("AutoModel", assets["model"]), assets)

    def _whisper_mels(self, wave: np.ndarray) -> Tensor:
        """Return (1, frames, mels), as the extractor does, which works only in single precision."""
        extractor, samples = self.network.extractor, torch.from_numpy(wave).float()
        window = torch.hann_window(extractor.n_fft, dtype=samples.dtype)
        with torch.autocast("cpu", enabled=False):
            spectrum = torch.stft(
                samples, extractor.n_fft, extractor.hop_length, window=window, return_complex=True
            )
            power = torch.from_numpy(extractor.mel_filters).float().T @ spectrum[:, :-1].abs() ** 2
        logs = power.clamp(min=1e-10).log10()
        return ((logs.maximum(logs.max() - 8) + 4) / 4).T[None]

    def forward(self, wave: np.ndarray, frames: int) -> Tensor:
        """Return (frames, features). The first frame is centred on the first sample."""
        weight = next(self.parameters())
        wave = (wave - wave.mean()) / (wave.std() + 1e-7)
        if self.is_whisper:
            wave = np.pad(
                0.05 * wave, (0, max(FIELD, frames * STRIDE) - min(len(wave), frames * STRIDE))
            )
            mels = self._whisper_mels(wave).to(weight)
            states, _ = self.network.hidden_states(mels, torch.ones_like(mels[..., 0]).bool())
        else:
            padded = torch.from_numpy(np.pad(wave, (FIELD // 2, FIELD)))[None].to(weight)
            states = self.network(padded, output_hidden_states=True).hidden_states
        layers = [states[depth][0, :frames].to(weight.dtype) for depth in self.depths]
        return torch.cat([F.layer_norm(layer, layer.shape[1:]) for layer in layers], dim=1)
