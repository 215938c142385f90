"""Encoders from a recording to a row of frames: a small one, Whisper's, and AST.

Each turns a file into its own spectrogram, and a padded batch of those into frames that do not
depend on the padding.
"""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.files import FRAME_BATCH_SIZE, LONGEST_HOURS, in_pieces, stream_audio
from common.audio.spectrogram import EVERYDAY_IDENTITY, EVERYDAY_SOUND, log_mels
from common.core.errors import UserError
from common.core.evaluation import evaluating
from common.models import pretrained
from common.models.masked import (
    NormedConv,
    halve_mask,
    is_all_real,
    is_long,
    missing_to_multiple,
    pool_over_time,
    pool_parts,
    zero_padding,
)

# A small convolutional network over log-mel spectrograms.

MEAN, STD = -2.5, 1.25
"""Where log10 mel magnitudes of everyday sound lie."""
PART, REACH = 16_384, 64
"""A longer recording is encoded in parts, with a margin. In frames of the spectrogram."""


class SoundEncoder(nn.Module):
    """Four layers that each halve time and frequency, then one over all bands at once."""

    def __init__(self, mels: int, width: int) -> None:
        super().__init__()
        widths = (1, width // 2, width, 2 * width, 3 * width)
        self.stages = nn.ModuleList(NormedConv(*sizes, (3, 3), 2) for sizes in pairwise(widths))
        self.frame_features = 4 * width
        self.mixer = NormedConv(widths[-1] * -(-mels // 16), self.frame_features, (1, 3))
        self.features = 2 * self.frame_features

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, time, mels) -> (batch, features)."""
        if self.training or not is_long(values, mask, PART):
            return pool_over_time(*self.frames(values, mask))
        return pool_parts((self._part(values, i), None) for i in range(0, values.shape[1], PART))

    def _part(self, values: Tensor, start: int) -> Tensor:
        """Return the frames of one part, which hear as far into its neighbours as they would."""
        before = min(start, REACH)
        frames, _ = self.frames(values[:, start - before : start + PART + REACH])
        return frames[:, before // 16 :][:, : PART // 16]

    def frames(self, values: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return (batch, time / 16, frame features), and its mask."""
        x = (values.to(self.mixer.conv.weight.dtype) - MEAN) / STD
        x = zero_padding(x.transpose(1, 2).contiguous()[..., None].permute(0, 3, 1, 2), mask)
        for stage in self.stages:
            mask = halve_mask(mask)
            x = F.silu(stage(x, mask))
        x = F.silu(self.mixer(x.flatten(1, 2)[:, :, None], mask))
        return x[:, :, 0].transpose(1, 2), mask

    def layers(self) -> list[nn.Module]:
        return [*self.stages, self.mixer]


# Encoders from a recording to a row of frames: a small one, Whisper's, and AST.

WINDOW, HOP = 400, 160
"""In samples, of both pretrained spectrograms."""
WINDOW_BATCH_SIZE = 4


class AudioEncoder(nn.Module):
    """Encodes (batch, time, mels) and its mask into (batch, frames, features) and theirs."""

    features: int
    inputs_per_second: float
    frames_per_second: float
    assets: dict[str, Any]
    """What it takes to make this encoder again without a download."""
    identity: str
    """Names all that `spectrogram` depends on."""

    def spectrogram(self, content: bytes) -> np.ndarray:
        """Decode a file into (time, mels), in half precision."""
        raise NotImplementedError

    def frames_in(self, inputs: int) -> int:
        """Return how many frames of a clip of this length are real."""
        stride = round(self.inputs_per_second / self.frames_per_second)
        return (inputs + stride - 1) // stride

    def layers(self) -> list[nn.Module]:
        """Return the parts from input to output, for `--layer-decay`."""
        raise NotImplementedError


class SmallAudioEncoder(AudioEncoder):
    """A small convolutional encoder that starts from nothing, for the captioner."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = SoundEncoder(EVERYDAY_SOUND.mels, width)
        self.features = self.network.frame_features
        self.assets = {}
        self.inputs_per_second = EVERYDAY_SOUND.frames_per_second
        self.frames_per_second = self.inputs_per_second / 16
        self.identity = EVERYDAY_IDENTITY

    def spectrogram(self, content: bytes) -> np.ndarray:
        return log_mels(EVERYDAY_SOUND, content)

    def forward(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        frames, _ = self.network.frames(values, None if is_all_real(mask) else mask)
        return frames, mask[:, ::16]

    def layers(self) -> list[nn.Module]:
        return self.network.layers()


class HubAudioEncoder(AudioEncoder):
    """A pretrained encoder. A clip that is longer than its window is encoded in windows."""

    inputs_per_second = 100.0
    window_frames: int

    def __init__(self, whole: Any, extractor: Any) -> None:
        super().__init__()
        self.extractor = extractor
        described = json.loads(extractor.to_json_string())
        self.assets = {"model": pretrained.describe_model(whole), "extractor": described}
        self.identity = f"hub audio 2 {sorted(described.items())}"
        self.network = whole

    @staticmethod
    def load(name: str) -> "HubAudioEncoder":
        with pretrained.loading(name, "--encoder") as transformers:
            kind = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
            if kind not in KINDS:
                raise UserError(f"--encoder {name} is a {kind} model. Give a Whisper or an AST.")
            extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
            return KINDS[kind](pretrained.load_model(transformers.AutoModel, name), extractor)

    @staticmethod
    def remake(assets: Mapping[str, Any]) -> "HubAudioEncoder":
        """Make the encoder that an export's `assets` describe, with fresh weights."""
        kind = getattr(pretrained.library(), assets["extractor"]["feature_extractor_type"])
        whole = pretrained.remake_model("AutoModel", assets["model"])
        extractor = kind.from_dict(dict(assets["extractor"]))
        encoder = KINDS[assets["model"]["model_type"]](whole, extractor)
        return encoder.padded_to(assets.get("pad_seconds", 0))

    def padded_to(self, seconds: float) -> "HubAudioEncoder":
        """Have a shorter sound heard with silence after it, if this encoder has no padding yet."""
        return self

    def hidden_states(self, values: Tensor, mask: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the frames before the first layer and after each, and their mask."""
        raise NotImplementedError

    def forward(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        states, real = self.hidden_states(values, mask)
        return states[-1], real

    def some_layers(self, values: Tensor, mask: Tensor) -> tuple[dict[int, Tensor], Tensor]:
        """Return the frames of several layers by their depth, and their mask.

        A speech model's last layer has learned to ignore other sounds, and its first ones have not.
        """
        states, real = self.hidden_states(values, mask)
        return pretrained.some_layers(states, first=0.0), real

    def spectrogram(self, content: bytes, slow_down: int = 1) -> np.ndarray:
        def frames(wave: np.ndarray) -> np.ndarray:
            return self._mels(np.pad(wave, (0, max(0, WINDOW - len(wave))))).astype(np.float16)

        blocks = stream_audio(content, self.extractor.sampling_rate * slow_down, LONGEST_HOURS)
        return in_pieces(blocks, frames, getattr(self.extractor, "hop_length", HOP))

    def _mels(self, wave: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def layers(self) -> list[nn.Module]:
        return pretrained.layers_of(self.network)


SILENCE, DYNAMIC_RANGE = -1.5, 2.0
"""In Whisper's log-mels: the lowest value, and how far below its peak a recording's floor lies."""


class WhisperAudioEncoder(HubAudioEncoder):
    """Whisper's encoder (Radford et al. 2023), with only as many positions as the clip needs."""

    frames_per_second = 50.0

    def __init__(self, whole: Any, extractor: Any) -> None:
        super().__init__(whole, extractor)
        self.network = whole.encoder
        self.features = whole.config.d_model
        self.network.embed_positions.requires_grad_(False)
        self.window_frames = 2 * len(self.network.embed_positions.weight)
        self.padded_frames = 0

    def padded_to(self, seconds: float) -> "HubAudioEncoder":
        """Whisper was trained on padded windows, and hears a single word poorly without one."""
        positions = len(self.network.embed_positions.weight)
        self.padded_frames = 2 * min(positions, round(seconds * self.frames_per_second))
        if seconds:
            self.assets["pad_seconds"] = seconds
        return self

    def _with_silence(self, values: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Fill each window up to `padded_frames`. Return it, and which of its frames are heard."""
        length = torch.sym_max(values.shape[1], self.padded_frames)
        extra = length - values.shape[1]
        loudest = values.masked_fill(~real[..., None], SILENCE).amax((1, 2), keepdim=True)
        real = F.pad(real, (0, extra))
        floor = (loudest - DYNAMIC_RANGE).clamp(min=SILENCE)
        values = torch.where(real[..., None], F.pad(values, (0, 0, 0, extra)), floor)
        is_heard = real | (torch.arange(length, device=real.device) < self.padded_frames)
        return values * is_heard[..., None], is_heard

    def limit_window(self, frames: int) -> None:
        """Hear at most so many frames at once. Features depend on the position within those."""
        self.window_frames = min(frames + frames % 2, 2 * len(self.network.embed_positions.weight))

    def spectrogram(self, content: bytes, slow_down: int = 1) -> np.ndarray:
        mels = super().spectrogram(content, slow_down)
        if len(mels) > FRAME_BATCH_SIZE:  # each piece has had a floor by its own peak
            np.maximum(mels, mels.max() - DYNAMIC_RANGE, out=mels)
        return mels

    def _mels(self, wave: np.ndarray) -> np.ndarray:
        options = {"padding": "longest", "truncation": False, "return_tensors": "np"}
        made = self.extractor(wave, sampling_rate=self.extractor.sampling_rate, **options)
        return made["input_features"][0].T

    def hidden_states(self, values: Tensor, mask: Tensor) -> tuple[list[Tensor], Tensor]:
        network = self.network
        clips = values.shape[0]
        positions = network.embed_positions.weight
        values, real = _windows(values, mask, min(values.shape[1], self.window_frames), 0.0)
        heard = real
        if self.padded_frames:
            values, heard = self._with_silence(values, real)
        x = F.gelu(network.conv1(values.to(positions.dtype).transpose(1, 2))) * heard[:, None]
        x = F.gelu(network.conv2(x)).transpose(1, 2)
        real = real[:, ::2]
        heard = heard[:, ::2]
        x = x + positions[: x.shape[1]]
        barred = None if is_all_real(heard) else -1e4 * (~heard[:, None, None]).to(x.dtype)
        states = [x]
        for layer in network.layers:
            output = layer(states[-1], barred)
            states.append(output[0] if isinstance(output, tuple) else output)
        states[-1] = network.layer_norm(states[-1])
        if self.padded_frames:
            states = [x[:, : real.shape[1]] for x in states]
        return [x.reshape(clips, -1, self.features) for x in states], real.reshape(clips, -1)


class SpectrogramTransformer(HubAudioEncoder):
    """AST (Gong et al. 2021). Its window has one length, to which it pads as it was trained."""

    def __init__(self, whole: Any, extractor: Any) -> None:
        super().__init__(whole, extractor)
        self.features = whole.config.hidden_size
        self.window_frames = whole.config.max_length
        self.frames_per_second = self.inputs_per_second / whole.config.time_stride

    def _mels(self, wave: np.ndarray) -> np.ndarray:
        extractor = copy(self.extractor)
        extractor.max_length = 1 + (len(wave) - WINDOW) // HOP
        made = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="np")
        return made["input_values"][0]

    def hidden_states(self, values: Tensor, mask: Tensor) -> tuple[list[Tensor], Tensor]:
        config = self.network.config
        extractor = self.extractor
        clips = len(values)
        blank = -extractor.mean / (2 * extractor.std) if extractor.do_normalize else 0.0
        values, real = _windows(values, mask, config.max_length, blank)
        bands, times = self.network.embeddings.get_shape(config)
        outputs = self.network(values.to(self.network.dtype), output_hidden_states=True)
        states = [*outputs.hidden_states[:-1], outputs.last_hidden_state]
        frames = [state[:, 2:].unflatten(1, (bands, times)).mean(1) for state in states]
        real = real[:, :: config.time_stride][:, :times]
        return [x.reshape(clips, -1, self.features) for x in frames], real.reshape(clips, -1)

    def frames_in(self, inputs: int) -> int:
        config = self.network.config
        full, rest = divmod(inputs, config.max_length)
        _, times = self.network.embeddings.get_shape(config)
        return full * times + min(times, -(-rest // config.time_stride))


KINDS: dict[str, type[HubAudioEncoder]] = {
    "whisper": WhisperAudioEncoder,
    "audio-spectrogram-transformer": SpectrogramTransformer,
}


def _windows(values: Tensor, mask: Tensor, size: int, blank: float) -> tuple[Tensor, Tensor]:
    """Cut a batch into (batch x windows, size, mels), and its mask likewise."""
    extra = missing_to_multiple(values.shape[1], size)
    mask = F.pad(mask, (0, extra))
    values = torch.where(mask[..., None], F.pad(values, (0, 0, 0, extra)), blank)
    return values.reshape(-1, size, values.shape[2]), mask.reshape(-1, size)


class PooledAudioEncoder(nn.Module):
    """A pretrained encoder that sums a whole clip up, for a classifier."""

    def __init__(self, encoder: HubAudioEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.features = 2 * encoder.features

    def forward(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        if parts := self._parts(values, mask):
            return pool_parts(self.encoder(part, _or_all(None, part)) for part in parts)
        return pool_over_time(*self.encoder(values, _or_all(mask, values)))

    def groups(self, values: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Return named groups of (batch, features), pooled over time from several layers."""
        if not (parts := self._parts(values, mask)):
            return pretrained.pooled_layers(
                *self.encoder.some_layers(values, _or_all(mask, values))
            )
        pooled = [self.groups(part) for part in parts]
        shares = [p.shape[1] / values.shape[1] for p in parts]
        joined = {}
        for name in (name.removesuffix("mean") for name in pooled[0] if name.endswith("mean")):
            means, stds = (
                torch.stack([layer[name + kind] for layer in pooled], -1)
                for kind in ("mean", "std")
            )
            mean = joined[f"{name}mean"] = means @ means.new_tensor(shares)
            variances = stds.square() + (means - mean[..., None]).square()
            joined[f"{name}std"] = (variances @ means.new_tensor(shares)).sqrt()
        return joined

    def group_sizes(self) -> dict[str, int]:
        """Return how many features each of `groups` has."""
        blank = torch.from_numpy(self.encoder._mels(np.zeros(4 * WINDOW, np.float32)))
        with evaluating(self):
            return {name: group.shape[1] for name, group in self.groups(blank[None]).items()}

    def _parts(self, values: Tensor, mask: Tensor | None) -> Sequence[Tensor]:
        """Cut a long recording between its windows, which the encoder hears apart anyway."""
        size = WINDOW_BATCH_SIZE * self.encoder.window_frames
        return values.split(size, dim=1) if is_long(values, mask, size) else ()

    def layers(self) -> list[nn.Module]:
        return self.encoder.layers()


def _or_all(mask: Tensor | None, values: Tensor) -> Tensor:
    return torch.ones_like(values[..., 0], dtype=torch.bool) if mask is None else mask


class LayeredAudioEncoder(AudioEncoder):
    """A pretrained encoder whose frames hold several layers side by side, each standardised."""

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: HubAudioEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.assets = encoder.assets
        self.identity = encoder.identity
        self.inputs_per_second = encoder.inputs_per_second
        self.frames_per_second = encoder.frames_per_second
        depths = pretrained.some_depths(len(pretrained.blocks_of(encoder) or ()), first=0.0)
        self.features = len(depths) * encoder.features
        self.register_buffer("mean", torch.zeros(self.features))
        self.register_buffer("std", torch.ones(self.features))

    def spectrogram(self, content: bytes) -> np.ndarray:
        return self.encoder.spectrogram(content)

    def frames_in(self, inputs: int) -> int:
        return self.encoder.frames_in(inputs)

    def layers(self) -> list[nn.Module]:
        return self.encoder.layers()

    def forward(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        states, real = self.encoder.some_layers(values, mask)
        return (torch.cat(list(states.values()), dim=2) - self.mean) / self.std, real

    def adapt(self, spectrograms: Sequence[np.ndarray]) -> None:
        """Take each feature's mean and spread from the frames of a few training clips."""
        with evaluating(self):
            batches = (
                torch.from_numpy(spectrogram.astype(np.float32))[None]
                for spectrogram in spectrograms
            )
            outputs = (self(values, _or_all(None, values)) for values in batches)
            frames = torch.cat([frames[real] for frames, real in outputs])
        std = frames.std(0, correction=0)
        self.mean.copy_(frames.mean(0))
        self.std.copy_(std + 0.02 * std.mean() + 1e-5)
