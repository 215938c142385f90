"""Converting a recording of any length, in windows like those that the model was trained on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.audio.spectrogram import SILENCE, LogMel, is_silent
from common.audio.speech.mel_pitch import median_pitch
from common.audio.speech.vocoders import Vocoder
from common.core.errors import LockstepError
from common.core.memory import Halving
from common.methods.vae.adain.model import AdainVC
from common.methods.vae.adain.segments import pad_segment, repeat_to_length
from common.methods.vae.conversion.loudness import as_loud_as
from common.methods.vae.conversion.timbre import Timbre, match_timbre, trust

WINDOWS_AT_ONCE = 64
CHUNK_FRAMES = 1024
OVERLAP_FRAMES = 64
WORD_SECONDS = 2.0
"""A shorter recording is a word or two. Between two such, loudness counts as part of the voice."""


class Voice(NamedTuple):
    summary: Tensor
    pitch: float | None
    timbre: Timbre


@dataclass(frozen=True)
class Converter:
    """Converts speech with a trained model and a vocoder."""

    model: AdainVC
    features: LogMel
    window_frames: int
    vocoder: Vocoder
    halving: Halving = field(default_factory=Halving, compare=False)

    def sounding(self, wave: np.ndarray) -> np.ndarray:
        """Return a wave's frames that are not silent, which are all that show a voice."""
        mels = self.features(wave)
        return np.maximum(mels[~is_silent(mels)], SILENCE)

    def sounding_or_all(self, wave: np.ndarray) -> np.ndarray:
        mels = self.sounding(wave)
        return mels if len(mels) else np.maximum(self.features(wave), SILENCE)

    @torch.no_grad()
    def voice(self, recordings: Iterable[np.ndarray]) -> Voice:
        """Pool all the frames of several recordings into one voice."""
        total, pitches, count = torch.zeros(()), torch.zeros(()), 0
        timbre = Timbre(np.zeros((3, self.features.mels)))
        for mels in recordings:
            timbre += Timbre.of(mels)
            size = self.window_frames
            windows = [
                repeat_to_length(mels[at : at + size], size) for at in self._starts(len(mels))
            ]
            for batch in self._tensor(np.stack(windows)).split(WINDOWS_AT_ONCE):
                total = total + self._in_parts(self.model.summarise, [batch]).sum(0)
                count += len(batch)
            pitches = pitches + self.model.pitch.histogram(self._tensor(mels))
        summary, pitch = total[None] / count, None
        if self.model.guided:
            pitch, measured = self.model.usual_pitch(summary).item(), median_pitch(pitches)
            if measured is not None:
                pitch += trust(timbre.frames / self.features.frames_per_second) * (measured - pitch)
        return Voice(summary, pitch, timbre)

    @torch.no_grad()
    def code(self, mels: np.ndarray) -> Tensor:
        """Return the content code of each window, (windows, codes, code_size)."""
        return self._in_parts(lambda batch: self.model.encode(batch)[0], self._windows(mels))

    @torch.no_grad()
    def mels(self, source: np.ndarray, voice: Voice) -> np.ndarray:
        """Convert (frames, mels) to `voice`, with the source's melody at the voice's pitch."""
        model = self.model
        own = median_pitch(model.pitch.histogram(self._tensor(source)))
        steps = 0 if own is None or voice.pitch is None else round(np.nan_to_num(voice.pitch) - own)

        def convert(batch: Tensor) -> Tensor:
            pitch, voiced = model.pitch(batch)
            harmonics = model.pitch.harmonics(pitch + steps, voiced)
            return model.decode(model.encode(batch)[0], voice.summary, harmonics)

        windows = model.space.to_mels(self._in_parts(convert, self._windows(source)))
        output = self._joined(windows, len(source))
        if model.guided:
            output = match_timbre(output, voice.timbre, self.features.frames_per_second)
        # Instance norm leaves nothing of a window of pure silence, so the model cannot know it.
        return np.where(is_silent(source)[:, None], source, output).astype(np.float32)

    @torch.no_grad()
    def smooth_mels(self, source: np.ndarray, summary: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return the converted frames without any harmonics, and each frame's content code."""

        def convert(batch: Tensor) -> Tensor:
            code = self.model.encode(batch)[0]
            output = self.model.decode(code, summary, torch.zeros_like(batch))
            each_frame = code.repeat_interleave(batch.shape[1] // code.shape[1], dim=1)
            return torch.cat([self.model.space.to_mels(output), each_frame], dim=2)

        frames = self._joined(self._in_parts(convert, self._windows(source)), len(source))
        return frames[:, : source.shape[1]], frames[:, source.shape[1] :]

    def stream(self, blocks: Iterable[np.ndarray], voice: Voice) -> Iterator[np.ndarray]:
        """Convert blocks of samples into as many samples, in bounded memory."""

        def convert(wave: np.ndarray) -> np.ndarray:
            source = np.maximum(self.features(wave), SILENCE)
            converted = self.mels(source, voice)
            if not np.isfinite(converted).all():
                raise LockstepError("The model's output is not finite. Check the recordings.")
            output = self.vocoder(converted)[: len(wave)]
            frames = max(len(source), voice.timbre.frames)
            are_words = frames < WORD_SECONDS * self.features.frames_per_second
            return output if are_words else as_loud_as(output, wave)

        hop = self.features.hop_size
        return in_chunks(convert, blocks, CHUNK_FRAMES * hop, OVERLAP_FRAMES * hop)

    def _joined(self, windows: Tensor, frames: int) -> np.ndarray:
        """Fade the results of `_windows` into each other."""
        size = self.window_frames
        fade = np.hanning(size + 2)[1:-1, None] ** 2
        total = np.zeros((max(frames, size), windows.shape[2]))
        weight = np.zeros((len(total), 1))
        for at, window in zip(self._starts(frames), windows.cpu().numpy(), strict=True):
            total[at : at + size] += fade * window
            weight[at : at + size] += fade
        return (total / weight)[(len(total) - frames) // 2 :][:frames]

    def _in_parts(self, function: Callable[[Tensor], Tensor], batches: Iterable[Tensor]) -> Tensor:
        return torch.cat(
            [part for batch in batches for part in self.halving.apply(function, batch)]
        )

    def _starts(self, frames: int) -> list[int]:
        last = max(frames - self.window_frames, 0)
        return [*range(0, last, max(1, self.window_frames // 2)), last]

    def _windows(self, mels: np.ndarray) -> tuple[Tensor, ...]:
        """Cut batches of windows that overlap by half. A short clip is centred in one."""
        size = self.window_frames
        offset = max(size - len(mels), 0) // 2
        windows = [
            pad_segment(mels[at : at + size], size, offset)[0] for at in self._starts(len(mels))
        ]
        return self._tensor(np.stack(windows)).split(WINDOWS_AT_ONCE)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array).to(self.model.space.mean)


def in_chunks(
    function: Callable[[np.ndarray], np.ndarray],
    blocks: Iterable[np.ndarray],
    size: int,
    overlap: int,
) -> Iterator[np.ndarray]:
    """Apply a length-keeping function to overlapping chunks, and join them in mid-overlap.

    The fade is short, since two chunks' phases differ and a long one would sound like a chorus.
    """
    fade = ((np.arange(overlap) / overlap - 0.5) * 32 + 0.5).clip(0, 1).astype(np.float32)
    waiting = np.zeros(0, np.float32)
    tail: np.ndarray | None = None

    def joined(chunk: np.ndarray) -> np.ndarray:
        if tail is None:
            return chunk
        return np.concatenate([tail * (1 - fade) + chunk[:overlap] * fade, chunk[overlap:]])

    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) > size:
            chunk = joined(function(waiting[:size]))
            tail, waiting = chunk[-overlap:], waiting[size - overlap :]
            yield chunk[:-overlap]
    yield joined(function(waiting))
