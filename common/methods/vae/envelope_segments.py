"""The `auto` preset's examples: a segment and a reference, cut from features that are cached."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.audio.speech.source_filter import BANDS, band_hertz
from common.core.batches import Examples, TensorDict
from common.core.samples import Sample, Spectrograms
from common.data.cache.features import FrozenEncoder, FrozenFeatures
from common.methods.vae.conversion.utterance import (
    COLUMNS,
    FRAMES_PER_SECOND,
    Utterance,
    describe,
    for_encoder,
    pieces_of,
    warp_origins,
)
from common.methods.vae.data.speech import Speech
from common.methods.vae.envelope_model import EnvelopeVAE

STEPS_PER_SECOND = FRAMES_PER_SECOND // 2
REFERENCE_STEPS = 4 * STEPS_PER_SECOND
EQUALISER_TERMS = 6
SHOWN_SECONDS = 6


class EnvelopeSegments:
    """A recording gives an example for each segment of its length, once `cache` is filled.

    A row of the cache is 20 ms: two frames of an `Utterance`, and then the encoder's features.
    """

    streamed = None

    def __init__(
        self, speech: Speech, model: EnvelopeVAE, steps: int, mels_per_second: float
    ) -> None:
        self.speech = speech
        self.steps = steps
        seconds = np.array([recording.length for recording in speech]) / mels_per_second
        counts = np.maximum(1, np.round(seconds * STEPS_PER_SECOND / steps)).astype(int)
        self._recording_of = np.repeat(np.arange(len(speech)), counts)
        self._voice_of = {index: voice for voice in speech.voices for index in voice}
        encode = partial(_encode, model)
        encoder = FrozenEncoder(
            model.encoder, "speech 3", encode, batch_size=None, dtype=torch.float16
        )
        self.cache = FrozenFeatures(encoder, speech)
        self.prepare = self.cache.fill

    def __len__(self) -> int:
        return len(self._recording_of)

    def name_of(self, example: int) -> str:
        return self.speech[self._recording_of[example]].name

    def load(self, examples: Sequence[int], rngs: Sequence[np.random.Generator]) -> TensorDict:
        """Return rows of the cache as `segment` and `reference`, their masks, and `disguise`."""
        rows = [self._draw(example, rng) for example, rng in zip(examples, rngs, strict=True)]
        names = "segment", "mask", "reference", "reference_mask", "disguise"
        columns = (torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True))
        return dict(zip(names, columns, strict=True))

    def preview(self, examples: Examples, strength: float, frames_per_second: float) -> Sample:
        """Draw the start of the examples' recordings, which the encoder hears undisguised."""
        recordings = (self.speech[self._recording_of[i]] for i in examples.indices[:6])
        frames = round(SHOWN_SECONDS * frames_per_second)
        panels = {
            f"{n}. {recording.name}": recording.values[:frames]
            for n, recording in enumerate(recordings, 1)
        }
        return Spectrograms(panels, frames_per_second)

    def _draw(self, example: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Take the reference from the rest of the recording, and then from the speaker's others."""
        index = self._recording_of[example]
        rows = self.cache[index]
        others = [i for i in self._voice_of[index] if i != index]
        length = min(self.steps, len(rows) if others else max(1, len(rows) // 2))
        start = int(rng.integers(len(rows) - length + 1))
        parts = [max(rows[:start], rows[start + length :], key=len)]
        while others and sum(map(len, parts)) < REFERENCE_STEPS:
            parts.append(self.cache[others.pop(rng.integers(len(others)))])
        reference = np.concatenate([_some(part, rng) for part in parts])
        draws = np.r_[rng.uniform(-1, 1), rng.standard_normal(EQUALISER_TERMS)].astype(np.float32)
        return (
            *_repeated(rows[start : start + length], self.steps),
            *_repeated(reference if len(reference) else rows, REFERENCE_STEPS),
            draws,
        )


def _some(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rows[rng.integers(max(len(rows) - REFERENCE_STEPS, 0) + 1) :][:REFERENCE_STEPS]


def _repeated(rows: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut or repeat rows, and return them with the mask of the 10 ms frames that are no repeats."""
    return rows[np.arange(steps) % len(rows)], np.arange(2 * steps) < 2 * len(rows)


def _encode(model: EnvelopeVAE, speech: Speech) -> list[Tensor]:
    def rows_of(piece: np.ndarray, described: Utterance) -> Tensor:
        frames = torch.from_numpy(described.pack()).view(-1, 2 * COLUMNS)
        features = model.features(*map(torch.tensor, for_encoder(piece, described)))[0]
        return torch.cat([frames, features.to(frames)], dim=1).half()

    encoded = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        recordings = [pieces_of(recording.wave()) for recording in speech]
        analyses = [pool.map(describe, pieces) for pieces in recordings]
        for pieces, described in zip(recordings, list(map(list, analyses)), strict=True):
            encoded.append(torch.cat(list(map(rows_of, pieces, described))))
    return encoded


def unpack_rows(rows: Tensor) -> tuple[Tensor, Utterance]:
    """Return the features and the speech in a batch of the cache's rows."""
    frames, features = rows.to(torch.get_default_dtype()).tensor_split([2 * COLUMNS], dim=2)
    return features, Utterance.unpack(frames.reshape(len(rows), -1, COLUMNS))


def as_another_voice(speech: Utterance, draws: Tensor, strength: float, basis: Tensor) -> Utterance:
    """Scale all frequencies, and change the tone. The encoder's features stay as they were.

    So the decoder must take the voice from the reference, and meets more voices than the data has.
    """
    draws = strength * draws.to(basis.dtype)
    log_factor = 0.15 * draws[:, 0]
    with torch.autocast(basis.device.type, enabled=False):
        tone = 1.2 * draws[:, 1:] @ basis.T[1 : 1 + EQUALISER_TERMS]
        envelope = warp(speech.envelope, log_factor) + tone.view(-1, 1, BANDS)
    return speech._replace(
        envelope=envelope, octaves=speech.octaves + log_factor[:, None] / np.log(2)
    )


def warp(envelope: Tensor, log_factor: Tensor) -> Tensor:
    """Move the formants of (batch, frames, BANDS) up by each example's factor."""
    band = torch.arange(BANDS, device=envelope.device, dtype=envelope.dtype)
    mel_step = float(np.log1p(band_hertz()[1] / 700))
    origin = warp_origins(700 * torch.expm1(band * mel_step), log_factor[:, None].exp())
    place = (torch.log1p(origin / 700) / mel_step).clamp(max=BANDS - 1)
    return envelope @ (1 - (place[:, None, :] - band[:, None]).abs()).clamp(min=0)
