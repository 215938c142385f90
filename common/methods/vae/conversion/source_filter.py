"""Converting through the source-filter vocoder, which keeps the source's timing and voicing.

The output's envelope is the model's for the target, corrected by a regression on all of the
target's frames, plus a share of the detail that the model cannot explain in the source.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, gaussian_filter1d
from torch import Tensor

from common.audio.spectrogram import LogMel
from common.audio.speech.f0 import RATE
from common.audio.speech.source_filter import Frames, log_level, synthesise
from common.core.errors import LockstepError
from common.methods.vae.conversion.envelopes import Encoded, Envelopes
from common.methods.vae.conversion.loudness import as_loud_as
from common.methods.vae.conversion.mels import WORD_SECONDS, Converter, Voice, in_chunks
from common.methods.vae.conversion.timbre import USUAL_GAIN, trust
from common.methods.vae.envelope.adaptation import Regression
from common.methods.vae.envelope.utterance import (
    FRAMES_PER_SECOND,
    PIECE_SECONDS,
    Utterance,
    cepstral_basis,
    describe,
    in_pairs,
    pieces_of,
    warp,
    weighted_mean,
    without_long_pauses,
)

OVERLAP_SECONDS = 2
FORMANTS_PER_PITCH = 0.2
"""A voice that is an octave higher has formants about this many octaves higher."""
PAUSE_FREEDOM = 0.5
"""A pause's level stays this near to the source's (4 dB), so a target's noise is not copied."""
PITCH_QUANTILES, MEDIAN = (0.03, 0.16, 0.5, 0.84, 0.97), 2
STRETCH_LIMITS = 0.4, 2.5
"""Without a limit, the wobble of a monotone source would become the target's whole range."""
PITCH_BINS = np.arange(5.0, 10.0, 1 / 96)


class Pitches(NamedTuple):
    """How often a speaker has each pitch."""

    counts: np.ndarray

    @classmethod
    def of(cls, speech: Utterance) -> "Pitches":
        weights = (speech.voiced * speech.is_speech).numpy()
        return cls(np.histogram(speech.octaves.numpy(), PITCH_BINS, weights=weights)[0])

    def quantiles(self) -> np.ndarray:
        """Return the `PITCH_QUANTILES`, in octaves."""
        shares = self.counts.cumsum() / self.counts.sum()
        return PITCH_BINS[1:][shares.searchsorted(PITCH_QUANTILES)]


class AdaptedVoice(NamedTuple):
    summary: Any
    correction: Regression
    pitches: Pitches
    cepstral_std: np.ndarray
    seconds: float
    """Of speech, without the pauses."""
    noise: Tensor
    """The usual share of noise in voiced sound: the voice's breathiness."""
    quick_std: np.ndarray
    """The deviation of the cepstra's quick changes."""


@dataclass(frozen=True)
class EnvelopeConverter:
    """Converts waves at 16 kHz."""

    model: torch.nn.Module
    envelopes: Envelopes
    features: LogMel
    for_words: Converter | None = None
    """What takes over where the reference is a word or two, too little for a regression."""
    revoice: Callable[[np.ndarray], np.ndarray] | None = None
    """Sends the output through another vocoder."""

    def sounding(self, wave: np.ndarray) -> np.ndarray:
        """Return what of a wave shows a voice."""
        return without_long_pauses(wave)

    @torch.no_grad()
    def encode(self, wave: np.ndarray) -> Encoded:
        return self.envelopes.encode(wave, describe(wave))

    @torch.no_grad()
    def voice(self, recordings: Iterable[np.ndarray]) -> AdaptedVoice | Voice:
        """Fit one voice to all frames of several recordings."""
        waves, first = iter(recordings), []
        if self.for_words:
            for wave in waves:
                first.append(wave)
                if sum(map(len, first)) >= WORD_SECONDS * RATE:
                    break
            else:
                return self.for_words.voice(map(self.for_words.sounding_or_all, first))
        pieces = [self.encode(piece) for wave in chain(first, waves) for piece in pieces_of(wave)]
        pieces = [piece for piece in pieces if piece.speech.voiced.mean() > 0.05] or pieces
        summary = self.envelopes.summarise(pieces)
        errors, keys = zip(*(self._errors(piece, summary) for piece in pieces), strict=True)
        correction = Regression.fit(
            self.envelopes.kernel,
            torch.cat(keys),
            in_pairs(torch.cat(errors)),
            self.envelopes.target_ridge,
        )
        whole = Utterance.unpack(torch.cat([piece.speech.pack() for piece in pieces]))
        cepstra, is_speech = whole.envelope.numpy() @ cepstral_basis(), whole.is_speech.numpy() > 0
        return AdaptedVoice(
            summary,
            correction,
            Pitches.of(whole),
            cepstra[is_speech].std(0),
            is_speech.sum() / FRAMES_PER_SECOND,
            _usual_noise(whole),
            _quick_changes(cepstra)[is_speech].std(0),
        )

    def stream(
        self, blocks: Iterable[np.ndarray], voice: AdaptedVoice | Voice
    ) -> Iterator[np.ndarray]:
        """Convert blocks of samples into as many samples, in bounded memory."""
        if isinstance(voice, Voice):
            assert self.for_words
            return self.for_words.stream(blocks, voice)
        heard = Pitches(np.zeros(len(PITCH_BINS) - 1))

        def convert(wave: np.ndarray) -> np.ndarray:
            if not wave.any():
                return wave
            source = self.encode(wave)
            np.add(heard.counts, Pitches.of(source.speech).counts, out=heard.counts)
            tries = self.envelopes.synthesis_tries
            output = synthesise(self._frames(source, heard, voice), len(wave), tries)
            if not np.isfinite(output).all():
                raise LockstepError("The model's output is not finite. Check the recordings.")
            return as_loud_as(self.revoice(output) if self.revoice else output, wave)

        return in_chunks(convert, blocks, PIECE_SECONDS * RATE, OVERLAP_SECONDS * RATE)

    def _errors(self, piece: Encoded, summary: Any) -> tuple[Tensor, Tensor]:
        envelope, keys = self.envelopes.predict(piece, summary)
        return piece.speech.envelope - envelope, keys

    @torch.no_grad()
    def _frames(self, source: Encoded, pitches: Pitches, voice: AdaptedVoice) -> Frames:
        envelopes, speech = self.envelopes, source.speech
        detail, keys = self._errors(source, envelopes.summarise([source]))
        own = Regression.fit(envelopes.kernel, keys, in_pairs(detail), envelopes.source_ridge)
        detail = detail - self._for_each_frame(own(keys))

        octaves, interval = _transposed(speech.octaves, pitches, voice)
        log_factor = detail.new_tensor([FORMANTS_PER_PITCH * interval * np.log(2)])
        moved = replace(source, speech=speech._replace(octaves=octaves))
        predicted, keys = envelopes.predict(moved, voice.summary)
        adapted = predicted + self._for_each_frame(voice.correction(keys))
        envelope = (adapted + envelopes.detail_share * warp(detail[None], log_factor)[0]).numpy()

        level = speech.level.numpy()
        speaking = gaussian_filter1d(speech.is_speech.numpy(), 2)
        freedom = np.interp(speaking, (0, 1), (PAUSE_FREEDOM, envelopes.level_freedom))
        wanted = log_level(envelope).clip(level - freedom, level + freedom)
        envelope = _sharpened(envelope, speech.is_speech.numpy() > 0, voice)
        envelope += (wanted - log_level(envelope))[:, None]
        noise = speech.noise - _usual_noise(speech) + voice.noise
        return Frames(envelope, octaves.numpy(), speech.voiced.numpy() > 0, noise.numpy())

    def _for_each_frame(self, pairs: Tensor) -> Tensor:
        frames = pairs.repeat_interleave(2, 0).numpy()
        return torch.from_numpy(gaussian_filter(frames, (self.envelopes.smoothing, 0)))


def _usual_noise(speech: Utterance) -> Tensor:
    return weighted_mean(speech.noise[None], (speech.voiced * speech.is_speech)[None])


def _transposed(octaves: Tensor, own: Pitches, voice: AdaptedVoice) -> tuple[Tensor, float]:
    """Move a melody to the target's median and towards its quantiles. Return the interval too."""
    if not (own.counts.any() and voice.pitches.counts.any()):
        return octaves, 0.0
    known, wanted = own.quantiles(), voice.pitches.quantiles()
    seconds = min(own.counts.sum() / FRAMES_PER_SECOND, voice.seconds)
    stretch = ((np.diff(wanted) + 0.01) / (np.diff(known) + 0.01)).clip(*STRETCH_LIMITS)
    moved = np.r_[0, np.cumsum(np.diff(known) * stretch ** (0.85 * trust(seconds)))]
    moved += wanted[MEDIAN] - moved[MEDIAN]
    shifts = octaves.new_tensor(np.interp(octaves.numpy(), known, moved - known))
    return (octaves + shifts).clamp(5.6, 9.6), wanted[MEDIAN] - known[MEDIAN]


def _quick_changes(cepstra: np.ndarray) -> np.ndarray:
    return cepstra - gaussian_filter1d(cepstra, 2, axis=0)


def _sharpened(envelope: np.ndarray, is_speech: np.ndarray, voice: AdaptedVoice) -> np.ndarray:
    """Give the cepstra the target's deviations, since a predicted envelope is too smooth."""
    cepstra = envelope @ cepstral_basis()
    share = trust(min(is_speech.sum() / FRAMES_PER_SECOND, voice.seconds))
    quick = _quick_changes(cepstra)
    quick_gain = ((voice.quick_std + 1e-3) / (quick[is_speech].std(0) + 1e-3)).clip(0.7, 2)
    cepstra[:, 2:] += (quick * (quick_gain ** (share / 2) - 1))[:, 2:]

    mean, std = cepstra[is_speech].mean(0), cepstra[is_speech].std(0)
    measured = gaussian_filter1d(np.log((voice.cepstral_std + 1e-3) / (std + 1e-3)), 1.5)
    gain = share * np.exp(measured.clip(-0.1, 0.6)) + (1 - share) * USUAL_GAIN
    gain[:2] = 1  # the level and the tilt belong to the words
    return (mean + (cepstra - mean) * gain) @ cepstral_basis().T


AnyConverter = Converter | EnvelopeConverter
