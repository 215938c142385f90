"""Converting through the source-filter vocoder, which keeps the source's timing.

The output's envelope is the model's for the target, corrected by a regression on all of the
target's frames, plus detail that both miss in the target's nearest frames and in the source.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy

from common.audio.spectrogram import LogMel
from common.audio.speech.f0 import RATE
from common.audio.speech.source_filter import (
    Frames,
    band_hertz,
    interpolation,
    log_level,
    synthesise,
)
from common.methods.vae.conversion.envelopes import Encoded, Envelopes, Regression, joined
from common.methods.vae.conversion.levels import as_loud_as
from common.methods.vae.conversion.mels import WORD_SECONDS, MelConverter, MelVoice
from common.methods.vae.conversion.pitch import BINS, PitchControl, count_pitches, transposed
from common.methods.vae.conversion.speaker_statistics import (
    SpeakerStatistics,
    TargetFrames,
    sharpened,
    with_dynamics,
)
from common.methods.vae.conversion.utterance import (
    FRAMES_PER_SECOND,
    Utterance,
    describe,
    in_pairs,
    pieces_of,
    warp_origins,
    without_long_pauses,
)

FORMANTS_PER_PITCH = 0.2
"""A voice that is an octave higher has formants about this many octaves higher."""
PAUSE_FREEDOM = 0.5
"""How far a quiet frame's level may part from the source's: 4 dB."""
HIGH_NOTES = (400, 550)
"""In hertz: where a pitch begins to be high, and where it is wholly so."""
VOICED_AT_EDGES = np.array([1, 1, 0.7, 0.4, 0.2, 0, 0, 0])
"""At each of `NOISE_HERTZ`, how much of its voice a vowel has while it starts or fades."""


class AdaptedVoice(NamedTuple):
    """A target voice, with what was learned of the model's errors on it."""

    summary: np.ndarray
    correction: Regression
    frames: TargetFrames
    pitches: np.ndarray
    habits: SpeakerStatistics


@dataclass(frozen=True)
class EnvelopeConverter:
    """Converts waves at 16 kHz."""

    envelopes: Envelopes
    features: LogMel
    for_words: MelConverter | None = None
    """What takes over where the reference is a word or two, too little for a regression."""
    revoice: Callable[[np.ndarray], np.ndarray] | None = None
    """Sends the output through another vocoder."""

    def sounding(self, wave: np.ndarray) -> np.ndarray:
        """Return what of a wave shows a voice."""
        return without_long_pauses(wave)

    def encode(self, wave: np.ndarray, is_song: bool = False) -> Encoded:
        """Analyse a wave, and return it with its content code."""
        return self.envelopes.encode(wave, describe(wave, is_song))

    def voice(self, waves: Iterable[np.ndarray]) -> AdaptedVoice | MelVoice:
        """Fit one voice to all frames of several recordings."""
        waves = iter(waves)
        first = []
        if self.for_words:
            for wave in waves:
                first.append(wave)
                if sum(map(len, first)) >= WORD_SECONDS * RATE:
                    break
            else:
                return self.for_words.voice(first)
        return self.fit([self.encode(p) for wave in chain(first, waves) for p in pieces_of(wave)])

    def fit(self, pieces: list[Encoded]) -> AdaptedVoice:
        """Adapt to a target voice from its encoded pieces."""
        pieces = [piece for piece in pieces if piece.speech.voiced.mean() > 0.05] or pieces
        summary = self.envelopes.summarise(pieces)
        errors, keys = zip(*(self._errors(piece, summary) for piece in pieces), strict=True)
        errors_by_step = in_pairs(np.concatenate(errors))
        kernel = self.envelopes.kernel
        ridge = self.envelopes.target_ridge
        correction = Regression.fit(kernel, np.concatenate(keys), errors_by_step, ridge)
        frames = TargetFrames.of(
            np.concatenate(list(map(self.envelopes.matching_keys, pieces, keys))),
            errors_by_step - np.concatenate([correction.predict(kernel, key) for key in keys]),
        )
        whole = joined(pieces)
        return AdaptedVoice(
            summary, correction, frames, count_pitches(whole), SpeakerStatistics.of(whole)
        )

    def speaker(
        self, voice: AdaptedVoice | MelVoice, control: PitchControl
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that converts each piece of one source."""
        if isinstance(voice, MelVoice):
            assert self.for_words
            return self.for_words.speaker(voice, control)
        heard = np.zeros(len(BINS) - 1)

        def convert(wave: np.ndarray) -> np.ndarray:
            if not wave.any():
                return wave
            source = self.encode(wave, control.keeps_melody)
            np.add(heard, count_pitches(source.speech), out=heard)
            frames = self.frames(source, heard, voice, control)
            output = synthesise(frames, len(wave), self.envelopes.synthesis_tries)
            return as_loud_as(self.revoice(output) if self.revoice else output, wave)

        return convert

    def _errors(self, piece: Encoded, summary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        envelope, keys = self.envelopes.predict(piece, summary)
        return piece.speech.envelope - envelope, keys

    def frames(
        self, source: Encoded, pitches: np.ndarray, voice: AdaptedVoice, control: PitchControl
    ) -> Frames:
        """Return what to synthesise. `pitches` are the counts of the source so far."""
        speech = source.speech
        statistics = SpeakerStatistics.of(source.speech)
        octaves, interval = transposed(speech.octaves, pitches, voice.pitches)
        level = (
            speech.level
            if control.keeps_melody
            else with_dynamics(speech, statistics, voice.habits)
        )
        moved = replace(source, speech=speech._replace(octaves=octaves, level=level))
        origins = warp_origins(band_hertz(), 2 ** (FORMANTS_PER_PITCH * interval))
        detail = self._unexplained(source) @ interpolation(band_hertz(), origins)
        envelope = self._in_voice(moved, voice) + self.envelopes.detail_share * detail

        speaking = scipy.ndimage.gaussian_filter1d(speech.is_speech, 2)
        freedom = np.interp(speaking, (0, 1), (PAUSE_FREEDOM, self.envelopes.level_freedom))
        wanted = log_level(envelope).clip(level - freedom, level + freedom)
        wanted += _of_phrases(speech.level) - _of_phrases(wanted)
        envelope = sharpened(envelope, speech.is_speech > 0, voice.habits)
        pitch = speech.octaves if control.keeps_melody else octaves
        envelope = _flat_below_high_notes(envelope, 2 ** (pitch + control.semitones / 12), speech)
        envelope = _with_quiet_pauses(envelope + (wanted - log_level(envelope))[:, None], speech)

        voiced = speech.voiced > 0
        breathiness = voice.habits.breathiness
        noise = np.where(voiced[:, None], speech.noise - statistics.breathiness, 0) + breathiness
        edges = _edges_of_vowels(envelope, voiced)
        noise = scipy.ndimage.gaussian_filter1d(noise, 1.5, axis=0)
        noise[edges] = breathiness * VOICED_AT_EDGES
        # The tracker's jitter is no part of the melody.
        octaves = scipy.ndimage.gaussian_filter1d(
            speech.octaves if control.keeps_melody else octaves, 0.8
        )
        return Frames(envelope, octaves + control.semitones / 12, voiced | edges, noise)

    def _in_voice(self, source: Encoded, voice: AdaptedVoice) -> np.ndarray:
        predicted, keys = self.envelopes.predict(source, voice.summary)
        detail = voice.frames.detail_for(self.envelopes.matching_keys(source, keys))
        adapted = predicted + self._for_each_frame(voice.correction, keys)
        return adapted + self.envelopes.match_share * detail

    def _unexplained(self, source: Encoded) -> np.ndarray:
        """Return what the model misses in the source, less what its voice accounts for."""
        envelopes = self.envelopes
        errors, keys = self._errors(source, envelopes.summarise([source]))
        regression = Regression.fit(
            envelopes.kernel, keys, in_pairs(errors), envelopes.source_ridge
        )
        return errors - self._for_each_frame(regression, keys)

    def _for_each_frame(self, regression: Regression, keys: np.ndarray) -> np.ndarray:
        frames = regression.predict(self.envelopes.kernel, keys).repeat(2, 0)
        return scipy.ndimage.gaussian_filter1d(frames, 1, axis=0)  # which hides the steps


def _of_phrases(level: np.ndarray) -> np.ndarray:
    """Return the level over a few seconds, which belongs to what is said and not to the voice."""
    return 0.5 * np.log(scipy.ndimage.gaussian_filter1d(np.exp(2 * level), FRAMES_PER_SECOND))


def _flat_below_high_notes(
    envelope: np.ndarray, hertz: np.ndarray, source: Utterance
) -> np.ndarray:
    """Keep what lies below a high note no louder than the note.

    A speaking voice has most of its power there. No harmonic would carry that, only noise.
    """
    bands = band_hertz()
    at_pitch = envelope[
        np.arange(len(envelope)), bands.searchsorted(hertz).clip(max=len(bands) - 1)
    ]
    excess = (envelope - at_pitch[:, None]).clip(min=0) * (bands < hertz[:, None])
    is_high = np.interp(hertz, HIGH_NOTES, (0, 1)) * scipy.ndimage.maximum_filter1d(
        source.voiced, 9
    )
    return envelope - is_high[:, None] * excess


def _with_quiet_pauses(envelope: np.ndarray, source: Utterance) -> np.ndarray:
    """Let no band of a pause be louder than the source's, whatever room the target was in."""
    is_pause = 1 - scipy.ndimage.gaussian_filter1d(
        scipy.ndimage.maximum_filter1d(source.is_speech, 5), 2
    )
    excess = envelope - scipy.ndimage.gaussian_filter1d(source.envelope, 2, axis=0)
    return envelope - is_pause[:, None] * excess.clip(min=0)


def _edges_of_vowels(envelope: np.ndarray, voiced: np.ndarray) -> np.ndarray:
    """Find loud, dark frames beside voiced ones, whose pitch is unclear. As noise they thump."""
    if not voiced.any():
        return voiced
    hertz = band_hertz()
    power = np.exp(2 * envelope)
    low = power[:, (hertz > 80) & (hertz < 900)].mean(1)
    high = power[:, hertz > 2000].mean(1)
    is_loud = low > np.median(low[voiced]) / 150
    return ~voiced & scipy.ndimage.maximum_filter1d(voiced, 9) & is_loud & (low > 7 * high)
