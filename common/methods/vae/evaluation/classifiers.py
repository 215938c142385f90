"""Measuring conversion with classifiers that were fitted on real recordings only."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import soxr

from common.audio.spectrogram import SILENCE, LogMel
from common.core.evaluation import Evaluator, Report
from common.core.headline import Headline, scores_of_share
from common.core.randomness import generator
from common.core.samples import Sample, Sound, Spectrograms
from common.methods.vae.conversion.converter import PLAIN, SYNTHETIC, Converter, Voice
from common.methods.vae.conversion.high_band import Levels
from common.methods.vae.conversion.source_filter import EnvelopeConverter
from common.methods.vae.data.demo import RATE, REFERENCE, SOURCE, VOICES, say
from common.methods.vae.data.speech import Recording, Speech

CLIP_SECONDS = 3.0
SAMPLE_SECONDS = 6.0
MAX_SPEAKERS = 50
MAX_CLIPS_A_SPEAKER = 100


@dataclass(frozen=True, eq=False)
class Clip:
    """A piece of a recording, as the judging classifiers take it."""

    mels: np.ndarray
    speaker: int
    words: str
    recording: Recording | None = None
    start: int = 0
    """Its first frame in that recording."""

    def wave(self, features: LogMel) -> np.ndarray:
        """Decode this piece's samples."""
        assert self.recording
        wave = self.recording.wave(features.sample_rate)
        start = min(self.start * features.hop_size, len(wave) - 1)
        return wave[start:][: len(self.mels) * features.hop_size]


class Pair(NamedTuple):
    """A source and a target, for one conversion."""

    source: Clip
    target: Clip


def convert_wave(converter: Converter, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Convert as the command does, at the converter's rate. A silent target changes nothing."""
    if not len(non_silent := converter.in_band.sounding(target)):
        return source
    voice = Voice(converter.in_band.voice([non_silent]), Levels.of_voice([]))
    return np.concatenate(list(converter.stream([source], converter.rate, voice)))


MEANINGS = {
    "source_speaker_accuracy": "are still taken for the source, so 0 is best",
    "words_accuracy": "still have their words",
    "word_errors": "of the words are changed",
    "real_word_errors": "the same for real speech with faint noise",
    "speaker_similarity": "how like the target's voice it is",
    "real_speaker_similarity": "the same for the target's own speech",
}


def _converted(converter: Converter, source: Clip, target: Clip) -> np.ndarray:
    model = converter.in_band
    if isinstance(model, EnvelopeConverter):
        return convert_wave(converter, source.wave(model.features), target.wave(model.features))
    return model.vocoder(model.mels(source.mels, model.voice_of_mels([target.mels]), PLAIN))


def _code(converter: Converter, clip: Clip) -> np.ndarray:
    """Return a clip's content code, (codes, code_size)."""
    model = converter.in_band
    if not isinstance(model, EnvelopeConverter):
        return model.code(clip.mels)
    if model.for_words:
        return model.for_words.code(clip.mels)
    wave = clip.wave(model.features)
    return model.encode(np.pad(wave, (0, max(0, 1000 - len(wave))))).content


def conversion_metrics(
    converter: Converter, evaluator: Evaluator, speech: Speech, pairs: int
) -> Report:
    """Convert `pairs` clips and classify the results. It needs two or more speakers."""
    rng = generator(evaluator.seed, "judging")
    known, tried = _clips(speech, int(CLIP_SECONDS * converter.features.frames_per_second), rng)
    speakers = [clip.speaker for clip in known]
    if len(set(speakers)) < 2 or not pairs:
        return Report()
    trials = _pairs(tried, pairs, rng)
    sources, targets = zip(*trials, strict=True)

    def converted_statistics(pair: Pair) -> np.ndarray:
        """The conversion as sound, so that the vocoder is judged too."""
        resynthesised = converter.features(_converted(converter, *pair).clip(-1, 1))
        return _statistics(np.maximum(resynthesised[: len(pair.source.mels)], SILENCE))

    def code_statistics(clip: Clip) -> np.ndarray:
        code = _code(converter, clip)
        return np.r_[
            code.mean(axis=0), code.std(axis=0), np.abs(np.diff(code, axis=0)).mean(axis=0)
        ]

    converted = evaluator.map(converted_statistics, trials)
    fitted, real = ([_statistics(clip.mels) for clip in clips] for clips in (known, sources))
    codes, source_codes = (evaluator.map(code_statistics, clips) for clips in (known, sources))
    speaker_judge = _Classifier(fitted, speakers, _VOICE)
    probe = _Classifier(codes, speakers)
    source_speakers = [clip.speaker for clip in sources]
    metrics = {
        "target_speaker_accuracy": speaker_judge.score(
            converted, [clip.speaker for clip in targets]
        ),
        "source_speaker_accuracy": speaker_judge.score(converted, source_speakers),
        "real_speaker_accuracy": speaker_judge.score(real, source_speakers),
        "content_speaker_accuracy": probe.score(source_codes, source_speakers),
        "chance_speaker_accuracy": 1 / len(set(speakers)),
    }
    words = [clip.words for clip in known]
    source_words = [clip.words for clip in sources]
    if all(words + source_words) and 1 < len(set(words)) <= len(words) / 2:
        words_judge = _Classifier(fitted, words)
        metrics["words_accuracy"] = words_judge.score(converted, source_words)
        metrics["real_words_accuracy"] = words_judge.score(real, source_words)
    headline = Headline(
        "target_speaker_accuracy",
        "the share that a speaker classifier takes for the target",
        scores_of_share(metrics["target_speaker_accuracy"], len(trials)),
        noun="conversions",
        chance=metrics["chance_speaker_accuracy"],
        beside=MEANINGS,
    )
    return Report(metrics, headline=headline)


def conversion_samples(converter: Converter, speech: Speech, seed: int) -> dict[str, Sample]:
    """Make a source, a target, the reconstruction and the conversion, of one fixed pair."""
    features = converter.features
    limit = int(SAMPLE_SECONDS * features.frames_per_second)
    clips = [
        Clip(speech[index].values[:limit], speaker, speech[index].words, speech[index])
        for speaker, voice in enumerate(speech.voices[:MAX_SPEAKERS])
        for index in voice[:MAX_CLIPS_A_SPEAKER]
    ]
    source, target = _pairs(clips, 1, generator(seed, "listening"))[0]
    waves = {
        name: clip.wave(features)
        if isinstance(converter.in_band, EnvelopeConverter)
        else converter.in_band.vocoder(clip.mels.astype(np.float32))
        for name, clip in (("source", source), ("target", target))
    }
    for name, voice in (("reconstruction", source), ("conversion", target)):
        waves[name] = _converted(converter, source, voice)
    return _as_samples(waves, features)


def demo_samples(converter: Converter) -> dict[str, Sample]:
    """Make the samples from whole generated sentences, in two of the demo's voices."""
    rate = converter.features.sample_rate
    source, same_voice, target = (
        soxr.resample(say(VOICES[voice], sentence), RATE, rate)
        for voice, sentence in (("baritone", SOURCE), ("baritone", REFERENCE), ("alto", REFERENCE))
    )
    waves = {"source": source, "target": target}
    for name, voice in (("reconstruction", same_voice), ("conversion", target)):
        waves[name] = convert_wave(converter, source, voice)
    return _as_samples(waves, converter.features)


def _as_samples(waves: dict[str, np.ndarray], features: LogMel) -> dict[str, Sample]:
    sounds = {name: Sound(wave, features.sample_rate) for name, wave in waves.items()}
    for name in ("reconstruction", "conversion"):
        sounds[name] = replace(sounds[name], comment=SYNTHETIC)
    mels = {name: np.maximum(features(wave), SILENCE) for name, wave in waves.items()}
    return {**sounds, "spectrograms": Spectrograms(mels, features.frames_per_second)}


def _clips(speech: Speech, frames: int, rng: np.random.Generator) -> tuple[list[Clip], list[Clip]]:
    """Return clips to fit the classifiers on, and clips to convert, which share no sound.

    They come from different recordings, or from the two halves of a speaker's only one.
    """
    known: list[Clip] = []
    tried: list[Clip] = []
    for speaker in rng.permutation(len(speech.voices))[:MAX_SPEAKERS]:
        recordings = [speech[index] for index in rng.permutation(speech.voices[speaker])]
        recordings.sort(key=lambda recording: recording.words)  # both sides get every word
        parts = [
            Clip(recording.values, int(speaker), recording.words, recording)
            for recording in recordings
        ]
        if len(parts) == 1 and len(parts[0].mels) > 1:
            parts = _split(parts[0], 2)
        if len(parts) < 2:
            continue
        for side, side_parts in ((known, parts[::2]), (tried, parts[1::2])):
            clips = [
                clip for part in side_parts for clip in _split(part, -(-len(part.mels) // frames))
            ]
            side += [clips[i] for i in rng.permutation(len(clips))[:MAX_CLIPS_A_SPEAKER]]
    return known, tried


def _split(clip: Clip, count: int) -> list[Clip]:
    """Cut a clip into equal parts, which do not say what the whole says."""
    parts = []
    start = clip.start
    for mels in np.array_split(clip.mels, count):
        words = clip.words if count == 1 else ""
        parts.append(Clip(mels, clip.speaker, words, clip.recording, start))
        start += len(mels)
    return parts


def _pairs(clips: list[Clip], count: int, rng: np.random.Generator) -> list[Pair]:
    """Pair each source with another speaker who, where words are known, says other words."""
    pairs = []
    for index in np.resize(rng.permutation(len(clips)), min(count, 5 * len(clips))):
        source = clips[index]
        others = [clip for clip in clips if clip.speaker != source.speaker] or clips
        others = [clip for clip in others if clip.words != source.words] or others
        pairs.append(Pair(source, others[rng.integers(len(others))]))
    return pairs


_CEPSTRA = 20
_VOICE = slice(2 * _CEPSTRA)


def _statistics(mels: np.ndarray) -> np.ndarray:
    """Return cepstral means and deviations, which tell the voice, and four quarters' means."""
    cepstra = scipy.fft.dct(mels.astype(np.float32), n=max(_CEPSTRA, mels.shape[1]), norm="ortho")[
        :, :_CEPSTRA
    ]
    quarters = np.array_split(cepstra.repeat(4, axis=0)[:, :13], 4)
    return np.concatenate([cepstra.mean(0), cepstra.std(0), *(part.mean(0) for part in quarters)])


class _Classifier:
    """Logistic regression on standardised `columns`."""

    def __init__(
        self, rows: Sequence[np.ndarray], labels: Sequence[Any], columns: slice = slice(None)
    ):
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        self.columns = columns
        self.model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            self.model.fit(self._table(rows), labels)

    def _table(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        return np.nan_to_num(np.stack(rows)[:, self.columns].astype(np.float64), posinf=0, neginf=0)

    def score(self, rows: Sequence[np.ndarray], labels: Sequence[Any]) -> float:
        return float(np.mean(self.model.predict(self._table(rows)) == np.array(labels)))
