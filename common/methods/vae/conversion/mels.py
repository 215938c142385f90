"""Converting a recording of any length, in windows like those that the model was trained on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common.audio.spectrogram import SILENCE, LogMel, is_silent
from common.audio.speech.griffin_lim import Vocoder
from common.audio.speech.pitch_steps import PITCHES, STEPS_PER_OCTAVE, median_pitch, pitch_histogram
from common.core.errors import WrongInput
from common.methods.vae.conversion.levels import Timbre, as_loud_as, match_timbre, trust
from common.methods.vae.conversion.pitch import PitchControl
from common.models.network import Network

# Bringing a short clip of log-mels to the length that the networks were trained on.


def pad_segment(mels: np.ndarray, frames: int, offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Put a short clip at `offset` in silence, and return it with the mask of its own frames.

    Against silence, instance norm keeps the clip's average spectrum, which is much of a word.
    """
    segment = np.full((frames, mels.shape[1]), SILENCE, np.float32)
    mask = np.zeros(frames, bool)
    segment[offset : offset + len(mels)] = mels
    mask[offset : offset + len(mels)] = True
    return segment, mask


def repeat_to_length(mels: np.ndarray, frames: int) -> np.ndarray:
    """Repeat a short clip, which leaves its time average as it is."""
    return mels[np.arange(frames) % len(mels)].astype(np.float32)


# Converting a recording of any length, in windows like those that the model was trained on.

WINDOW_BATCH_SIZE = 64
WORD_SECONDS = 2.0
"""A shorter recording is a word or two. Between two such, loudness counts as part of the voice."""


class MelVoice(NamedTuple):
    """A target voice, as the model on log-mels needs it."""

    summary: np.ndarray
    pitch: float
    """In steps. It is not a number for a model that takes no pitch."""
    timbre: Timbre


@dataclass(frozen=True)
class MelConverter:
    """Converts speech with the networks of `adain/graphs.py` and a vocoder."""

    networks: Mapping[str, Network]
    features: LogMel
    window_frames: int
    vocoder: Vocoder

    @property
    def takes_pitch(self) -> bool:
        return "usual_pitch" in self.networks

    def sounding(self, wave: np.ndarray) -> np.ndarray:
        """Return a wave unless all of it is silent."""
        return wave[:0] if is_silent(self.features(wave)).all() else wave

    def voice(self, waves: Iterable[np.ndarray]) -> MelVoice:
        """Pool the frames that are not silent, of several recordings, into one voice."""
        recordings = (np.maximum(self.features(wave), SILENCE) for wave in waves)
        return self.voice_of_mels(
            mels if is_silent(mels).all() else mels[~is_silent(mels)] for mels in recordings
        )

    def voice_of_mels(self, recordings: Iterable[np.ndarray]) -> MelVoice:
        """Sum up a voice from its recordings' log-mels."""
        summaries = []
        pitches = np.zeros(PITCHES)
        size = self.window_frames
        time_steps = np.zeros((3, self.features.mels))
        for mels in recordings:
            time_steps += Timbre.of(mels).moments
            windows = [repeat_to_length(mels[i : i + size], size) for i in self._starts(mels)]
            summaries.append(self._run("speaker", np.stack(windows))[0])
            pitches += self._pitches(mels)
        summary = np.concatenate(summaries).mean(0)
        pitch = np.nan
        timbre = Timbre(time_steps)
        if self.takes_pitch:
            pitch = self.networks["usual_pitch"](summary[None])[0].item()
            if (measured := median_pitch(pitches)) is not None:
                pitch += trust(timbre.frames / self.features.frames_per_second) * (measured - pitch)
        return MelVoice(summary, pitch, timbre)

    def speaker(self, voice: MelVoice, control: PitchControl) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that converts each piece of one source."""
        if control != PitchControl() and not self.takes_pitch:
            raise WrongInput(
                "The pitch cannot be set for a model trained without --guided, as `paper` is."
            )

        def convert(wave: np.ndarray) -> np.ndarray:
            source = np.maximum(self.features(wave), SILENCE)
            output = self.vocoder(self.mels(source, voice, control))[: len(wave)]
            frames = max(len(source), voice.timbre.frames)
            are_words = frames < WORD_SECONDS * self.features.frames_per_second
            return output if are_words else as_loud_as(output, wave)

        return convert

    def code(self, mels: np.ndarray) -> np.ndarray:
        """Return the content code of all windows, (codes, code_size)."""
        return np.concatenate(list(self._run("content", self._windows(mels))[0]))

    def mels(self, source: np.ndarray, voice: MelVoice, control: PitchControl) -> np.ndarray:
        """Convert (frames, mels) to `voice`, with the source's melody at the voice's pitch."""
        steps = control.semitones * STEPS_PER_OCTAVE / 12
        source_pitch = median_pitch(self._pitches(source))
        if self.takes_pitch and source_pitch is not None and not control.keeps_melody:
            steps += np.nan_to_num(voice.pitch) - source_pitch
        windows = self._windows(source)
        pitch, voiced = self._run("pitch", windows)
        (codes,) = self._run("content", windows)
        output = self._decoded(codes, voice.summary, pitch + round(steps), voiced, source)
        if self.takes_pitch:
            output = match_timbre(output, voice.timbre, self.features.frames_per_second)
        # Instance norm leaves nothing of a window of pure silence, so the model cannot know it.
        return np.where(is_silent(source)[:, None], source, output).astype(np.float32)

    def smooth_mels(self, source: np.ndarray, summary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the converted frames without any harmonics, and each frame's content code."""
        (codes,) = self._run("content", self._windows(source))
        unvoiced = np.zeros((len(codes), self.window_frames), np.float32)
        mels = self._decoded(codes, summary, unvoiced.astype(np.int64), unvoiced, source)
        return mels, self._joined(codes.repeat(self.window_frames // codes.shape[1], 1), source)

    def _decoded(
        self,
        codes: np.ndarray,
        summary: np.ndarray,
        pitch: np.ndarray,
        voiced: np.ndarray,
        source: np.ndarray,
    ) -> np.ndarray:
        inputs = [codes, np.tile(summary, (len(codes), 1))]
        (windows,) = self._run("model", *inputs, *([pitch, voiced] if self.takes_pitch else []))
        return self._joined(windows, source)

    def _pitches(self, mels: np.ndarray) -> np.ndarray:
        return pitch_histogram(*self.networks["pitch"](mels[None].astype(np.float32)))

    def _run(self, name: str, *inputs: np.ndarray) -> list[np.ndarray]:
        starts = range(0, len(inputs[0]), WINDOW_BATCH_SIZE)
        batches = ([array[i : i + WINDOW_BATCH_SIZE] for array in inputs] for i in starts)
        parts = [self.networks[name](*batch) for batch in batches]
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]

    def _joined(self, windows: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Fade the results for the source's `_windows` into each other."""
        size = self.window_frames
        frames = len(source)
        fade = np.hanning(size + 2)[1:-1, None] ** 2
        total = np.zeros((max(frames, size), windows.shape[2]))
        weight = np.zeros((len(total), 1))
        for index, window in zip(self._starts(source), windows, strict=True):
            total[index : index + size] += fade * window
            weight[index : index + size] += fade
        return (total / weight)[(len(total) - frames) // 2 :][:frames]

    def _starts(self, mels: np.ndarray) -> list[int]:
        last = max(len(mels) - self.window_frames, 0)
        return [*range(0, last, max(1, self.window_frames // 2)), last]

    def _windows(self, mels: np.ndarray) -> np.ndarray:
        """Cut windows that overlap by half. A short clip is centred in one."""
        size = self.window_frames
        offset = max(size - len(mels), 0) // 2
        pieces = (mels[i : i + size] for i in self._starts(mels))
        return np.stack([pad_segment(piece, size, offset)[0] for piece in pieces])
