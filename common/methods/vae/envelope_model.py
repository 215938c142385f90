"""The VAE of the `auto` preset: from a pretrained encoder's features to spectral envelopes.

Tensors are (batch, frames, channels). The networks take a step for every two 10 ms frames.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.speech.encoders import SpeechEncoder
from common.audio.speech.source_filter import BANDS
from common.core.devices import full_precision
from common.methods.vae.conversion.envelopes import NARROW, WIDE, Kernel
from common.methods.vae.conversion.utterance import (
    Summary,
    Utterance,
    cepstral_basis,
    describe,
    for_encoder,
    in_pairs,
)
from common.methods.vae.layers import TimeConv, instance_norm
from common.models.portable import Graph

# The kernel of a conversion's regression, as training learns it.
#
# Each frame has a key of unit length, which says what sound it is. Frames with near keys are taken
# to have near errors. `regression.py` solves the same regression for a whole voice.


class LearnedKernel(nn.Module):
    """A sum of a constant, a linear, a wide and a narrow kernel. Training learns their weights."""

    PACE = 3.0
    """These few weights must move further than the network's, at the same learning rate."""

    def __init__(self) -> None:
        super().__init__()
        self.log_weights = nn.Parameter(torch.zeros(4))

    @property
    def weights(self) -> list[Tensor]:
        """The fields of a `Kernel`."""
        factors = (self.PACE * self.log_weights).exp()
        return [initial * factor for initial, factor in zip(Kernel(), factors, strict=True)]

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        linear, wide, narrow, _ = self.weights
        cosine = queries @ keys.mT
        near = wide * torch.exp(WIDE * (cosine - 1)) + narrow * torch.exp(NARROW * (cosine - 1))
        return 1 + linear * cosine + near

    def regress(self, queries: Tensor, keys: Tensor, errors: Tensor, mask: Tensor) -> Tensor:
        """Predict the errors at `queries` from the real frames, differentiably and in batches."""
        with full_precision(keys.device):
            gram = self(keys, keys) * mask[:, None] * mask[..., None]
            gram = gram + self.weights[-1] * torch.eye(
                keys.shape[1], device=keys.device, dtype=keys.dtype
            )
            # This waits for no GPU. A batched LU can also fail on a CPU with several threads.
            lower, _ = torch.linalg.cholesky_ex(gram)
            half = torch.linalg.solve_triangular(lower, errors * mask[..., None], upper=False)
            return self(queries, keys) @ torch.linalg.solve_triangular(lower.mT, half, upper=True)


# The VAE of the `auto` preset: from a pretrained encoder's features to spectral envelopes.

BLOCKS = 3
KERNEL_SIZE = 3
STYLE_SIZE = 32
KEY_SIZE = 64
STYLE_CEPSTRA = 24
DROPOUT = 0.1
MIDDLE_OCTAVE = 7.2
"""147 Hz, between men and women."""


class ContentEncoder(nn.Module):
    """From a frozen encoder's features to the content code's mean and log-variance."""

    def __init__(self, features: int, channels: int, code_size: int) -> None:
        super().__init__()
        self.input = nn.Linear(features, channels)
        self.context = TimeConv(channels, channels, KERNEL_SIZE)
        self.output = nn.Linear(channels, 2 * code_size)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.input(F.dropout(features, DROPOUT, self.training))
        hidden = hidden + F.dropout(self.context(F.silu(hidden)), DROPOUT, self.training)
        mean, log_variance = self.output(F.silu(hidden)).to(features.dtype).chunk(2, dim=2)
        return mean, log_variance


class StyledBlock(nn.Module):
    """A convolution under adaptive instance norm, beside a shortcut."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convolution = TimeConv(channels, channels, KERNEL_SIZE, bias=False)
        self.style = nn.Linear(STYLE_SIZE, 2 * channels)
        self.output = nn.Linear(channels, channels)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        styled = instance_norm(self.convolution(x), *self.style(style)[:, None].chunk(2, dim=2))
        return x + self.output(F.dropout(F.silu(styled), DROPOUT, self.training))


class EnvelopeVAE(nn.Module):
    """Rebuilds an envelope from a content code, the pitch and level, and a voice's summary."""

    basis: Tensor
    whitening: Tensor

    def __init__(self, encoder: SpeechEncoder, channels: int, code_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.content = ContentEncoder(encoder.features, channels, code_size)
        self.speaker = nn.Sequential(
            nn.Linear(2 * STYLE_CEPSTRA + 1, 2 * STYLE_SIZE),
            nn.SiLU(),
            nn.Dropout(DROPOUT),
            nn.Linear(2 * STYLE_SIZE, STYLE_SIZE),
        )
        self.input = TimeConv(code_size + 8, channels, KERNEL_SIZE)
        self.blocks = nn.ModuleList(StyledBlock(channels) for _ in range(BLOCKS))
        self.output = nn.Linear(channels, 2 * BANDS)
        self.keys = nn.Linear(channels, KEY_SIZE)
        self.average_share = nn.Parameter(torch.full((BANDS,), 0.8))
        self.kernel = LearnedKernel()
        # Cepstra shrink about as 1 / order. Half of that is undone, so that formants count.
        gains = 0.4 * np.sqrt(1 + np.arange(BANDS))
        for name, matrix in (("basis", cepstral_basis()), ("whitening", cepstral_basis() * gains)):
            self.register_buffer(name, torch.tensor(matrix).to(torch.get_default_dtype()), False)

    def features(self, waves: Tensor, is_speech: Tensor) -> Tensor:
        """Return the frozen encoder's features of one wave, instance-normalised over its speech.

        A word's own average is much of the word, so little is taken from a very short wave.
        """
        features = self.encoder(waves)
        weights = is_speech[..., None].to(features) + 1e-3
        features = features - (features * weights).sum(1, keepdim=True) / (weights.sum() + 20)
        std = features.square().mean(1, keepdim=True).sqrt()
        return features / (std + 0.1 * std.mean() + 1e-6)

    def decode(self, code: Tensor, speech: Utterance, voice: Summary) -> tuple[Tensor, Tensor]:
        """Return the envelope, and a key for each two frames. `speech.envelope` is not read."""
        cepstra = (voice.envelope + 1) / 3, voice.voiced_envelope - voice.envelope
        averages = [(cepstrum @ self.basis)[:, :STYLE_CEPSTRA] for cepstrum in cepstra]
        style = self.speaker(torch.cat([*averages, 2 * (voice.octave - MIDDLE_OCTAVE)], dim=1))
        prosody = [
            2 * (speech.octaves - MIDDLE_OCTAVE) * speech.voiced,
            3 * (speech.octaves - voice.octave) * speech.voiced,
            speech.voiced,
            (speech.level + 1) / 2,
        ]
        hidden = self.input(
            torch.cat([code, torch.stack(prosody, 2).view(code.shape[0], -1, 8)], 2)
        )
        for block in self.blocks:
            hidden = block(hidden, style)
        output = self.output(hidden).to(code.dtype)
        keys = self.keys(hidden).to(code.dtype)
        with torch.autocast(code.device.type, enabled=False):
            average = (voice.envelope @ self.basis * self.average_share) @ self.basis.T
        envelope = (
            output.view(code.shape[0], -1, BANDS) + speech.level[..., None] + average[:, None]
        )
        return envelope, F.normalize(keys, dim=2)

    def forward(
        self, features: list[Tensor], speeches: list[Utterance], reference_mask: Tensor
    ) -> dict[str, Tensor]:
        """Rebuild a segment and its reference, which are the two items of each list.

        The segment is also corrected by the regression on the reference, as in a conversion. So
        the keys learn to tell which frames share an error.
        """
        voice = Summary.of(speeches[1], reference_mask)
        posteriors = []
        outputs: dict[str, Tensor] = {}
        for name, content, speech in zip(("segment", "reference"), features, speeches, strict=True):
            mean, log_variance = self.content(content)
            noise = torch.randn_like(mean) if self.training else 0
            envelope, keys = self.decode(mean + noise * (log_variance / 2).exp(), speech, voice)
            outputs |= {name: envelope, f"{name}_keys": keys}
            posteriors.append((mean, log_variance))
        means, log_variances = zip(*posteriors, strict=True)
        outputs |= {"mean": torch.cat(means, 1), "log_variance": torch.cat(log_variances, 1)}
        errors = in_pairs(speeches[1].envelope - outputs["reference"])
        correction = self.kernel.regress(
            outputs["segment_keys"], outputs["reference_keys"], errors, reference_mask[:, ::2]
        )
        return outputs | {"adapted": outputs["segment"] + correction.repeat_interleave(2, dim=1)}


# The model on an encoder in the parts that a conversion calls, and that an export writes.


class Content(nn.Module):
    """The part of an export that gives a wave's content code."""

    def __init__(self, model: EnvelopeVAE) -> None:
        super().__init__()
        self.model = model

    def forward(self, waves: Tensor, is_speech: Tensor) -> tuple[Tensor]:
        return (self.model.content(self.model.features(waves, is_speech))[0],)


class Decoder(nn.Module):
    """The part of an export that gives envelopes."""

    def __init__(self, model: EnvelopeVAE) -> None:
        super().__init__()
        self.model = model

    def forward(self, code: Tensor, speech: Tensor, voice: Tensor) -> tuple[Tensor, Tensor]:
        """`speech` is a packed `Utterance`, and `voice` a `Summary`'s parts side by side."""
        summary = Summary(*voice.split([BANDS, BANDS, 1], dim=1))
        return self.model.decode(code, Utterance.unpack(speech), summary)


def parts(model: EnvelopeVAE) -> dict[str, nn.Module]:
    """Return the modules that a conversion calls, by the names of their graphs."""
    return {"content": Content(model), "model": Decoder(model)}


@torch.no_grad()
def graphs(model: EnvelopeVAE, waves: Sequence[np.ndarray]) -> list[Graph]:
    """Describe the parts for an export, with samples from some speech. Batches are of one."""
    module = parts(model)
    heard = []
    decoded = []
    for wave in waves:
        speech = describe(wave)
        heard.append([torch.tensor(array) for array in for_encoder(wave, speech)])
        given = speech.pack(), np.concatenate(Summary.of(speech))
        decoded.append([*module["content"](*heard[-1]), *(torch.tensor(x)[None] for x in given)])
    listening = {"waves": {1: "samples"}, "is_speech": {1: "steps"}}
    speaking = {"code": {1: "steps"}, "speech": {1: "frames"}, "voice": {}}
    return [
        Graph("content", module["content"], listening, "code", heard),
        Graph("model", module["model"], speaking, "envelope", decoded, further_outputs=["keys"]),
    ]
