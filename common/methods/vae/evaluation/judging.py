"""What counts in a conversion, by pretrained judges: are the words kept, and is it the target?"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import soxr
import torch

from common.audio.speech.f0 import RATE
from common.core.console import notice
from common.core.errors import UserError, first_line
from common.core.evaluation import Evaluator
from common.core.randomness import generator
from common.methods.vae.conversion.converter import Converter
from common.methods.vae.data.speech import Speech
from common.methods.vae.evaluation import judges
from common.methods.vae.evaluation.classifiers import convert_wave

Judge = TypeVar("Judge")

MOST_TRIALS = 24
SOURCE_SECONDS, REFERENCE_SECONDS, MOST_RECORDINGS = 8, 20, 40
FAINT_NOISE = 0.03
"""30 dB below the speech. A listener hears the same words through it."""


class Trial(NamedTuple):
    source: int
    """A recording."""
    target: list[int]
    """The recordings of another speaker."""


def judged_metrics(
    converter: Converter,
    evaluator: Evaluator,
    speech: Speech,
    pairs: int,
    word_judge: str,
    speaker_judge: str | None,
) -> dict[str, float]:
    """Convert whole sentences, and judge them beside real speech. It needs two speakers."""
    trials = _trials(speech, min(pairs, MOST_TRIALS), evaluator.seed)
    if not trials:
        return {}
    if not speech[0].has_sound:
        notice("Words and voices are not judged, since the data has features and no sound.")
        return {}
    speaker_judge = speaker_judge or judges.usual_speaker_judge()
    words_of = _loaded("word", word_judge, judges.load_word_judge, evaluator.device)
    embed = _loaded("speaker", speaker_judge, judges.load_speaker_judge, evaluator.device)
    if not (words_of or embed):
        return {}

    def judge(trial: Trial) -> dict[str, float]:
        source = speech[trial.source].wave()[: SOURCE_SECONDS * RATE]
        given, withheld = _two_parts(speech, trial.target)
        rate = converter.features.sample_rate
        converted = convert_wave(
            converter, *(soxr.resample(w, RATE, rate) for w in (source, given))
        )
        converted, sums = soxr.resample(converted, rate, RATE), {}
        if words_of:
            said, noise = words_of(source), np.random.default_rng(0).standard_normal(len(source))
            noisy = (source + FAINT_NOISE * source.std() * noise).astype(np.float32)
            sums["words"] = float(len(said))
            for name, wave in (("word_errors", converted), ("real_word_errors", noisy)):
                sums[name] = judges.word_errors(said, words_of(wave))
        if embed:
            target = embed(withheld)
            waves = {"": converted, "real_": given[: SOURCE_SECONDS * RATE], "unconverted_": source}
            for prefix, wave in waves.items():
                sums[f"{prefix}speaker_similarity"] = float(embed(wave) @ target)
        return sums

    results = evaluator.map(judge, trials)
    totals = {name: sum(result[name] for result in results) for name in results[0]}
    if not (words := totals.pop("words", 0)):
        totals = {name: total for name, total in totals.items() if "word" not in name}
    return {n: total / (words if "word" in n else len(trials)) for n, total in totals.items()}


def _loaded(
    what: str, name: str, load: Callable[[str, torch.device], Judge], device: torch.device
) -> Judge | None:
    if name in ("off", "none"):
        return None
    try:
        judge = load(name, device)
    except UserError as error:
        advice = "; `pip install --no-deps resemblyzer` brings another" * (name == judges.X_VECTORS)
        notice(
            f"The {what} judge {name} could not be loaded, so its figures are left out: "
            f"{first_line(error.__context__ or error)}. See --{what}-judge{advice}."
        )
        return None
    notice(f"The {what} judge is {name}.")
    return judge


def _trials(speech: Speech, count: int, seed: int) -> list[Trial]:
    """Let the speakers take turns as the source, each time to another speaker."""
    rng, voices, trials = generator(seed, "judges"), speech.voices, []
    order = rng.permutation(len(voices))
    for turn in range(min(count, 4 * len(speech)) if len(voices) > 1 else 0):
        lap, place = divmod(turn, len(voices))
        target = voices[order[(place + 1 + lap % (len(voices) - 1)) % len(voices)]]
        source = int(rng.choice(voices[order[place]]))
        trials.append(Trial(source, rng.permutation(target)[:MOST_RECORDINGS].tolist()))
    return trials


def _two_parts(speech: Speech, recordings: list[int]) -> list[np.ndarray]:
    """Return speech to give the converter, and other speech of that speaker for the judge."""
    if len(recordings) == 1:
        return np.array_split(speech[recordings[0]].wave()[: 2 * REFERENCE_SECONDS * RATE], 2)
    parts = []
    for own in (recordings[::2], recordings[1::2]):
        wave = np.zeros(0, np.float32)
        while own and len(wave) < REFERENCE_SECONDS * RATE:
            wave = np.concatenate([wave, speech[own.pop()].wave()])
        parts.append(wave[: REFERENCE_SECONDS * RATE])
    return parts
