"""Training examples for voice conversion: a segment to rebuild, and a reference of its speaker."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from common.audio.spectrogram import SILENCE
from common.core.batches import Examples
from common.core.samples import Sample, Spectrograms
from common.data.stream.examples import StreamedExamples
from common.methods.vae.conversion.mels import pad_segment
from common.methods.vae.data.speech import Speech

Reference = Literal["other", "same"]

EQUALISER_TERMS = 7


class Segments:
    """The training examples. A recording gives one for each segment of its length.

    With `starts`, the examples are its rows instead: a recording, and a frame to start at.
    """

    prepare = None
    """They need no cache."""

    def __init__(
        self, speech: Speech, frames: int, reference: Reference, starts: np.ndarray | None = None
    ) -> None:
        self.speech = speech
        self.frames = frames
        self.reference = reference
        self.starts = starts
        self._counts = np.array([max(1, round(r.length / frames)) for r in speech])
        self._ends = self._counts.cumsum()
        self._voice_of = {index: i for i, voice in enumerate(speech.voices) for index in voice}
        self._in_block: dict[tuple[int, int], list[int]] = {}
        for index, block in enumerate(speech.streamed.blocks.tolist() if speech.streamed else ()):
            self._in_block.setdefault((self._voice_of[index], block), []).append(index)

    def __len__(self) -> int:
        return int(self._ends[-1]) if self.starts is None else len(self.starts)

    @property
    def streamed(self) -> StreamedExamples | None:
        recording_of = np.repeat(np.arange(len(self.speech)), self._counts)
        return self.speech.streamed and self.speech.streamed.take(recording_of)

    def name_of(self, example: int) -> str:
        return self.speech[self._locate(example)[0]].name

    def load(
        self, examples: Sequence[int], rngs: Sequence[np.random.Generator]
    ) -> dict[str, Tensor]:
        """Return `mels` (batch, frames, mels), `mask`, `speaker`, `disguise` and any `reference`.

        They keep the cache's precision, until `widened`.
        """
        rows = [self._draw(example, rng) for example, rng in zip(examples, rngs, strict=True)]
        segments, masks, references, draws = zip(*rows, strict=True)
        columns = {"mels": segments, "mask": masks, "disguise": draws}
        if self.reference == "other":
            columns["reference"] = references
        batch = {name: torch.from_numpy(np.stack(column)) for name, column in columns.items()}
        speakers = [self._voice_of[self._locate(example)[0]] for example in examples]
        draws_as_weights = batch["disguise"].to(torch.get_default_dtype())  # MPS has no float64
        return batch | {"speaker": torch.tensor(speakers), "disguise": draws_as_weights}

    def preview(self, examples: Examples, strength: float, frames_per_second: float) -> Sample:
        """Draw the disguised segments that the content encoder gets."""
        batch = widened(self.load(examples.indices, examples.generators()))
        perturbed = disguise(batch["mels"], batch["disguise"], strength).numpy()
        titles = (f"{n}. {self.name_of(i)}" for n, i in enumerate(examples.indices[:6], start=1))
        return Spectrograms(dict(zip(titles, perturbed, strict=False)), frames_per_second)

    def _locate(self, example: int) -> tuple[int, int]:
        """Return an example's recording, and its number there or its given start."""
        if self.starts is not None:
            return int(self.starts[example, 0]), int(self.starts[example, 1])
        index = int(self._ends.searchsorted(example, side="right"))
        return index, int(example - self._ends[index] + self._counts[index])

    def _draw(self, example: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        index, part = self._locate(example)
        mels = self.speech[index].values
        frames = self.frames
        spare = len(mels) - frames
        start = int((part + rng.random()) / self._counts[index] * (max(spare, 0) + 1))
        if self.starts is not None:
            start = min(part, max(spare, 0))
        piece = mels[start : start + frames]
        offset = int(rng.integers(max(-spare, 0) + 1))
        segment = piece
        mask = np.ones(frames, bool)
        if spare < 0:
            padded, mask = pad_segment(piece, frames, offset)
            segment = padded.astype(piece.dtype)
        if self.reference == "other":
            piece = self._other_speech(index, start, rng)
            piece = piece[np.arange(frames) % len(piece)]
        draws = np.r_[rng.uniform(-1, 1), rng.standard_normal(EQUALISER_TERMS)]
        return segment, mask, piece, draws

    def _at_hand(self, index: int) -> list[int]:
        """Return the recordings of this one's speaker. Of a stream, only those in its block."""
        if not (streamed := self.speech.streamed):
            return self.speech.voices[self._voice_of[index]]
        voice = self._in_block[self._voice_of[index], streamed.blocks[index]]
        return list(filter(streamed.is_usable, voice))

    def _other_speech(self, index: int, start: int, rng: np.random.Generator) -> np.ndarray:
        """Pick another recording of the speaker or, with none, another part of this one.

        A speaker encoder that gets the very segment being rebuilt learns to carry its words.
        """
        voice = self._at_hand(index)
        mels = self.speech[index].values
        if len(voice) > 1:
            other = voice[rng.integers(len(voice) - 1)]
            mels = self.speech[voice[-1] if other == index else other].values
        elif len(mels) >= 1.5 * self.frames:
            before = mels[:start]
            after = mels[start + self.frames :]
            odds = [len(side) if len(side) >= self.frames // 4 else 0 for side in (before, after)]
            mels = before if rng.random() * sum(odds) < odds[0] else after
        if len(mels) < self.frames:
            return np.roll(mels, rng.integers(len(mels)), axis=0)
        return mels[rng.integers(len(mels) - self.frames + 1) :][: self.frames]


def widened(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Complete a batch of `Segments.load`, on whatever device it is by now."""
    names = batch.keys() - {"speaker"}
    wide = batch | {name: batch[name].to(torch.get_default_dtype()) for name in names}
    if "reference" not in wide:  # the segment's real frames, repeated
        mask = wide["mask"].long()
        places = torch.arange(mask.shape[1], device=mask.device) % mask.sum(1, keepdim=True)
        frames = mask.argmax(1, keepdim=True) + places
        wide["reference"] = wide["mels"].gather(1, frames[..., None].expand_as(wide["mels"]))
    return wide


def disguise(mels: Tensor, draws: Tensor, strength: float) -> Tensor:
    """Stretch the frequency axis, and change the tone and the level, as another voice might.

    The content encoder gets this while the decoder must rebuild the original, so the code gains
    nothing from the voice. The idea is that of NANSY (Choi et al. 2021).
    """
    if not strength:
        return mels
    count = mels.shape[2]
    band = torch.arange(count, device=mels.device, dtype=mels.dtype)
    height = band / (count - 1)
    below_lowest = count / 27
    stretch = torch.exp(0.1 * strength * draws[:, :1] * (1 - height / 2))
    source = ((band + below_lowest) * stretch - below_lowest).clamp(0, count - 1)
    mels = mels @ (1 - (source[:, None, :] - band[:, None]).abs()).clamp(min=0)

    terms = torch.arange(EQUALISER_TERMS, device=mels.device, dtype=mels.dtype)[:, None]
    curves = torch.cos(torch.pi * terms * height) * (0.1 + 0.2 * (terms == 0))
    gain = (strength * draws[:, 1:] @ curves).unsqueeze(1)
    return (mels + gain * (mels - SILENCE).clamp(0, 1)).clamp(min=SILENCE)
