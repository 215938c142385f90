"""The networks of AdaIN-VC (Chou, Yeh and Lee 2019, arXiv:1904.05742).

Every tensor is (batch, frames, channels). That is the channels-last layout, in which convolutions
run fastest, and the layout of the spectrograms themselves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.speech.mel_pitch import PitchTracker
from common.audio.speech.pitch_steps import STEPS_PER_OCTAVE
from common.methods.vae import layers as winograd
from common.methods.vae.layers import TimeConv, instance_norm
from common.models.portable import Graph

# The normalised features in which a speech model reads, writes and is scored.

WHITENING = 0.6
"""Each cepstral coefficient is divided by its spread to this power; 1 would make all equal."""


class FeatureSpace(nn.Module):
    """An invertible linear map of log-mel frames, fitted to the training data.

    With `cepstra` = 0 it only standardises the mels. Otherwise it turns them into partly whitened
    cepstra: loudness holds most of the variance of mels, and drowns the formants that tell words
    and voices apart. The first `cepstra` coefficients hold the envelope without the pitch.
    """

    mean: Tensor
    matrix: Tensor
    inverse: Tensor

    def __init__(self, mels: int, cepstra: int) -> None:
        super().__init__()
        self.size = mels
        self.content_size = cepstra or mels
        self.cepstra = cepstra
        self.register_buffer("mean", torch.zeros(mels))
        self.register_buffer("matrix", torch.eye(mels))
        self.register_buffer("inverse", torch.eye(mels))

    def fit(self, recordings: Iterable[np.ndarray]) -> None:
        """Take the mean and the scales from the training log-mels."""
        basis = (
            scipy.fft.dct(np.eye(self.size), norm="ortho") if self.cepstra else np.eye(self.size)
        )
        count = 0
        total = np.zeros(self.size)
        squares = np.zeros(self.size)
        for mels in recordings:
            frames = mels[:: 1 + len(mels) // 2000].astype(np.float64) @ basis
            count += len(frames)
            total += frames.sum(axis=0)
            squares += (frames**2).sum(axis=0)
        # The floor keeps an empty band, as above 4 kHz in telephone speech, from being blown up.
        std = np.sqrt((squares / count - (total / count) ** 2).clip(min=1e-4))
        gain = std**-WHITENING if self.cepstra else 1 / std.clip(min=0.2)
        gain /= np.sqrt(np.mean((gain * std) ** 2))
        self.mean.copy_(torch.from_numpy(basis @ total / count))
        self.matrix.copy_(torch.from_numpy(basis * gain))
        self.inverse.copy_(torch.from_numpy((basis / gain).T))

    def forward(self, mels: Tensor) -> Tensor:
        if not self.cepstra:
            return (mels - self.mean) * self.matrix.diagonal().contiguous()
        with torch.autocast(mels.device.type, enabled=False):  # bf16 would round off the detail
            return (mels - self.mean) @ self.matrix

    def to_mels(self, features: Tensor) -> Tensor:
        """Map features back to log-mels."""
        return features @ self.inverse + self.mean


# The networks of AdaIN-VC (Chou, Yeh and Lee 2019, arXiv:1904.05742).


@dataclass(frozen=True)
class Shape:
    """The sizes of AdaIN-VC's three networks."""

    channels: int
    code_size: int
    bank_size: int
    kernel_size: int
    subsampling: Sequence[int]
    activation: str
    """The name of a function in torch.nn.functional."""

    def activate(self, x: Tensor) -> Tensor:
        return getattr(F, self.activation)(x)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """Trade channels for frames: (batch, frames, factor * c) -> (batch, factor * frames, c)."""
    return x.reshape(x.shape[0], x.shape[1] * factor, -1)


class ConvBank(nn.Module):
    """Convolutions of every width up to `bank_size`, mixed with their input into `channels`."""

    def __init__(self, mels: int, shape: Shape, bias: bool) -> None:
        super().__init__()
        self.activate = shape.activate
        widths = range(1, shape.bank_size + 1)
        self.bank = nn.ModuleList(TimeConv(mels, shape.channels, width) for width in widths)
        self.mix = TimeConv(mels + shape.bank_size * shape.channels, shape.channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        before = winograd.MAX_TAPS // 2
        parts = []
        tiles = None
        for conv in self.bank:
            assert isinstance(conv, TimeConv)
            if conv.takes_tiles(x):  # which all of them share
                tiles = winograd.tiles_of(x, before, spare=2) if tiles is None else tiles
                parts.append(self.activate(conv.of_tiles(tiles, before, x.shape[1])))
            else:
                parts.append(self.activate(conv(x)))
        return self.mix(torch.cat([*parts, x], dim=2))


class EncoderBlock(nn.Module):
    """Two convolutions and a shortcut. A bias before a norm would do nothing, so there is none."""

    def __init__(self, shape: Shape, stride: int, normalise: bool) -> None:
        super().__init__()
        self.activate = shape.activate
        self.stride = stride
        self.normalise = normalise
        sizes = shape.channels, shape.channels, shape.kernel_size
        self.first = TimeConv(*sizes, bias=not normalise)
        self.second = TimeConv(*sizes, stride, bias=not normalise)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for conv in (self.first, self.second):
            y = self.activate(instance_norm(conv(y)) if self.normalise else conv(y))
        return y + (x.unflatten(1, (-1, self.stride)).mean(2) if self.stride > 1 else x)


class SpeakerEncoder(nn.Module):
    """Encodes who speaks. `pool` averages over time, and `embed` refines the result."""

    def __init__(self, mels: int, shape: Shape) -> None:
        super().__init__()
        self.activate = shape.activate
        size = shape.channels
        self.bank = ConvBank(mels, shape, bias=True)
        self.blocks = nn.Sequential(*(EncoderBlock(shape, s, False) for s in shape.subsampling))
        self.dense = nn.ModuleList(nn.Linear(size, size) for _ in range(2 * len(self.blocks)))
        self.output = nn.Linear(size, size)

    def pool(self, mels: Tensor) -> Tensor:
        """Return a voice as an average over time, (batch, channels)."""
        return self.blocks(self.activate(self.bank(mels))).mean(1)

    def embed(self, x: Tensor) -> Tensor:
        """Refine what `pool` gave into the speaker's embedding."""
        layers = list(self.dense)
        for first, second in zip(layers[::2], layers[1::2], strict=True):
            x = x + self.activate(second(self.activate(first(x))))
        return self.output(x)


class ContentEncoder(nn.Module):
    """Encodes what is said, as a mean and a log-variance of (batch, codes, code_size)."""

    def __init__(self, mels: int, shape: Shape) -> None:
        super().__init__()
        self.activate = shape.activate
        self.bank = ConvBank(mels, shape, bias=False)
        self.blocks = nn.Sequential(*(EncoderBlock(shape, s, True) for s in shape.subsampling))
        self.output = TimeConv(shape.channels, 2 * shape.code_size)

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.blocks(self.activate(instance_norm(self.bank(mels))))
        mean, log_variance = self.output(hidden).to(mels.dtype).chunk(2, dim=2)
        return mean, log_variance


class DecoderBlock(nn.Module):
    """Two convolutions, each followed by adaptive instance norm, and a shortcut."""

    def __init__(self, shape: Shape, factor: int) -> None:
        super().__init__()
        self.activate = shape.activate
        self.factor = factor
        size = shape.channels
        self.first = TimeConv(size, size, shape.kernel_size, bias=False)
        self.second = TimeConv(size, size * factor, shape.kernel_size, bias=False)
        self.style = nn.Linear(size, 4 * size)

    def forward(self, x: Tensor, speaker: Tensor) -> Tensor:
        scale_1, shift_1, scale_2, shift_2 = self.style(speaker).unsqueeze(1).chunk(4, dim=2)
        y = self.activate(instance_norm(self.first(x), scale_1, shift_1))
        y = pixel_shuffle(self.second(y), self.factor)
        y = self.activate(instance_norm(y, scale_2, shift_2))
        return y + (x.repeat_interleave(self.factor, dim=1) if self.factor > 1 else x)


class Decoder(nn.Module):
    """A content code and a speaker -> (batch, frames, outputs)."""

    def __init__(self, outputs: int, shape: Shape) -> None:
        super().__init__()
        self.activate = shape.activate
        self.input = TimeConv(shape.code_size, shape.channels, bias=False)
        self.blocks = nn.ModuleList(DecoderBlock(shape, f) for f in reversed(shape.subsampling))
        self.output = TimeConv(shape.channels, outputs)

    def layers(self) -> list[nn.Module]:
        return [self.input, *self.blocks, self.output]

    def forward(self, code: Tensor, speaker: Tensor) -> Tensor:
        x = self.activate(instance_norm(self.input(code)))
        for block in self.blocks:
            x = block(x, speaker)
        return self.output(x)


class Adversary(nn.Module):
    """Guesses the speaker from the content code, which learns to defeat it (Chou et al. 2018).

    It has a fixed number of classes, so that the model's shape does not depend on the data. With
    more speakers than that, some share a class.
    """

    CLASSES = 128

    def __init__(self, code_size: int, channels: int = 64, kernel: int = 5) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            TimeConv(code_size, channels, kernel),
            nn.SiLU(),
            TimeConv(channels, channels, kernel),
            nn.SiLU(),
            TimeConv(channels, self.CLASSES),
        )

    def forward(self, code: Tensor, speakers: Tensor, mask: Tensor, reversal: float) -> Tensor:
        """Return each example's cross-entropy. Its gradient reaches `code` times `-reversal`."""
        logits = self.layers(code.detach() - reversal * (code - code.detach()))
        classes = (speakers % self.CLASSES).view(-1, 1, 1).expand(-1, code.shape[1], 1)
        surprise = -logits.log_softmax(2).gather(2, classes).squeeze(2)  # (batch, codes)
        real = mask.unflatten(1, (code.shape[1], -1)).amax(2)
        return (surprise * real).sum(1) / real.sum(1)


class AdainVC(nn.Module):
    """The three networks, which read and write log-mels through `space`.

    `guided` adds two paths around them, for what a network learns badly from few speakers: the
    reference's average spectrum, and the harmonics of a given pitch. It learns how much of each.
    """

    def __init__(
        self,
        space: FeatureSpace,
        pitch: PitchTracker,
        shape: Shape,
        guided: bool,
        with_adversary: bool,
    ) -> None:
        super().__init__()
        self.space = space
        self.pitch = pitch
        self.guided = guided
        self.speaker = SpeakerEncoder(space.size, shape)
        self.content = ContentEncoder(space.content_size, shape)
        self.decoder = Decoder(space.size * (2 if guided else 1), shape)
        self.average_share = nn.Parameter(torch.full((space.size,), 0.7)) if guided else None
        self.pitch_head = nn.Linear(shape.channels, 1) if guided else None
        self.adversary = Adversary(shape.code_size) if with_adversary else None

    def encode(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the content code's mean and log-variance."""
        return self.content(self.space(mels)[..., : self.space.content_size])

    def summarise(self, reference: Tensor) -> Tensor:
        """Return a voice as time averages, so that several summaries can be averaged."""
        features = self.space(reference)
        return torch.cat([self.speaker.pool(features), features.mean(1)], dim=1)

    def median_pitch(self, summary: Tensor) -> Tensor:
        """Estimate the voice's median pitch, (batch, 1). One word's own pitch may be far off."""
        assert self.pitch_head
        octaves = self.pitch_head(self.speaker.embed(summary[:, : -self.space.size]))
        return STEPS_PER_OCTAVE * (1 + 0.25 * octaves)

    def decode(self, code: Tensor, summary: Tensor, harmonics: Tensor | None) -> Tensor:
        """Return the rebuilt frames, (batch, frames, mels), in `space`."""
        pooled, average = summary.tensor_split([-self.space.size], dim=1)
        output = self.decoder(code, self.speaker.embed(pooled))
        if self.average_share is None or harmonics is None:
            return output
        envelope, depth = output.chunk(2, dim=2)
        ripple = ((0.7 + 0.3 * depth) * harmonics) @ self.space.matrix
        return envelope + ripple + self.average_share * average.unsqueeze(1)

    def forward(
        self, source: Tensor, reference: Tensor, harmonics: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Return the output, the code, its mean and log-variance, and the voice's summary."""
        mean, log_variance = self.encode(source)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp() if self.training else mean
        summary = self.summarise(reference)
        return self.decode(code, summary, harmonics), code, mean, log_variance, summary


# AdaIN-VC in the parts that a conversion calls, and that an export writes.


class Part(nn.Module):
    """A part of the model that a conversion calls, and that an export writes as a graph."""

    def __init__(self, model: AdainVC) -> None:
        super().__init__()
        self.model = model


class Content(Part):
    """From log-mels to the content code."""

    def forward(self, windows: Tensor) -> tuple[Tensor]:
        return (self.model.encode(windows)[0],)


class Speaker(Part):
    """From log-mels to a voice's summary."""

    def forward(self, windows: Tensor) -> tuple[Tensor]:
        return (self.model.summarise(windows),)


class MedianPitch(Part):
    """From a voice's summary to its median pitch."""

    def forward(self, summary: Tensor) -> tuple[Tensor]:
        return (self.model.median_pitch(summary),)


class DecoderGraph(Part):
    """From a content code and a voice to log-mels."""

    def forward(
        self,
        code: Tensor,
        summary: Tensor,
        pitch: Tensor | None = None,
        voiced: Tensor | None = None,
    ) -> tuple[Tensor]:
        """Only a guided model takes each frame's pitch and voicing."""
        harmonics = (
            None if pitch is None or voiced is None else self.model.pitch.harmonics(pitch, voiced)
        )
        return (self.model.space.to_mels(self.model.decode(code, summary, harmonics)),)


def parts(model: AdainVC) -> dict[str, nn.Module]:
    """Return the modules that a conversion calls, by the names of their graphs."""
    found = {"content": Content(model), "speaker": Speaker(model), "model": DecoderGraph(model)}
    return (
        found
        | {"pitch": model.pitch}
        | ({"usual_pitch": MedianPitch(model)} if model.guided else {})
    )


@torch.no_grad()
def graphs(model: AdainVC, speech: Tensor, frames: int) -> list[Graph]:
    """Describe the parts for an export, with samples from the log-mels of some speech."""
    windows = speech.unfold(0, frames, frames // 2).mT
    batches = [windows[:2].contiguous(), windows[2:3].contiguous(), windows[:3].contiguous()]
    decoded = [[model.encode(batch)[0].contiguous(), model.summarise(batch)] for batch in batches]
    names = ["code", "summary"]
    if model.guided:
        names += ["pitch", "voiced"]
        for sample, mels in zip(decoded, batches, strict=True):
            sample += model.pitch(mels)
    module = parts(model)
    batch = {0: "batch"}
    of_windows = [[batch] for batch in batches]
    of_any_length = [[batches[0]], [speech[None]], [speech[None, :1]]]
    found = [
        Graph("content", module["content"], {"windows": batch}, "code", of_windows),
        Graph("speaker", module["speaker"], {"windows": batch}, "summary", of_windows),
        Graph("model", module["model"], dict.fromkeys(names, batch), "mels", decoded),
        Graph(
            "pitch",
            module["pitch"],
            {"mels": batch | {1: "frames"}},
            "pitch",
            of_any_length,
            further_outputs=["voiced"],
        ),
    ]
    if model.guided:
        summaries = [sample[1:2] for sample in decoded]
        found.append(
            Graph("usual_pitch", module["usual_pitch"], {"summary": batch}, "pitch", summaries)
        )
    return found
