"""Pretrained judges of a conversion: are the words kept, and is the voice the target's?"""

import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import scipy
import soxr
import torch
from torch import nn
from torch.nn import functional as F

from common.audio.spectrogram import LogMel
from common.audio.speech.f0 import RATE
from common.core.console import notice
from common.core.errors import UserError, first_line
from common.core.evaluation import Evaluator
from common.core.randomness import generator
from common.methods.vae.conversion.converter import Converter
from common.methods.vae.data.speech import Speech
from common.methods.vae.evaluation.classifiers import convert_wave
from common.models import pretrained

# Pretrained judges that know nothing of the converter: one for the words, one for the voice.

X_VECTORS = "microsoft/wavlm-base-plus-sv"
RESEMBLYZER = "resemblyzer"

WordJudge = Callable[[np.ndarray], list[str]]
SpeakerJudge = Callable[[np.ndarray], np.ndarray]
"""A wave at 16 kHz -> an embedding of unit length."""


def load_word_judge(name: str, device: torch.device) -> WordJudge:
    """Load a Whisper, or a recogniser with a CTC head."""
    name = pretrained.locate(name, "--word-judge", ("off",))
    with pretrained.loading(name, "--word-judge") as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        generates = config.is_encoder_decoder
        kind = transformers.AutoModelForSpeechSeq2Seq if generates else transformers.AutoModelForCTC
        model = pretrained.load_model(kind, name, ("masked_spec_embed",)).eval().to(device)
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)

    @torch.no_grad()
    def words_of(wave: np.ndarray) -> list[str]:
        inputs = processor(_padded(wave), sampling_rate=RATE, return_tensors="pt")
        inputs = inputs.to(device=device, dtype=model.dtype)
        if generates:
            with pretrained.loading(name, "--word-judge"):
                tokens = model.generate(**inputs, max_new_tokens=20 + 10 * len(wave) // RATE)
            text = processor.batch_decode(tokens, skip_special_tokens=True)[0]
        else:
            text = processor.batch_decode(model(**inputs).logits.argmax(2).cpu())[0]
        return re.findall(r"[\u3040-\u30ff\u4e00-\u9fff]|[\w']+", text.lower())  # or characters

    return words_of


def default_speaker_judge() -> str:
    """Return the speaker judge: Resemblyzer where it is installed, and else an x-vector model."""
    return RESEMBLYZER if find_spec(RESEMBLYZER) else X_VECTORS


def load_speaker_judge(name: str, device: torch.device) -> SpeakerJudge:
    """Load Resemblyzer's encoder, or a model of transformers with an x-vector head."""
    if name == RESEMBLYZER:
        return Ge2eEncoder.of_resemblyzer().embed
    name = pretrained.locate(name, "--speaker-judge", (RESEMBLYZER, "off"))
    with pretrained.loading(name, "--speaker-judge") as transformers:
        kind = transformers.AutoModelForAudioXVector
        model = pretrained.load_model(kind, name, ("masked_spec_embed",)).eval().to(device)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)

    @torch.no_grad()
    def embed(wave: np.ndarray) -> np.ndarray:
        values = extractor(_padded(wave), sampling_rate=RATE, return_tensors="pt").input_values
        return F.normalize(model(values.to(device, model.dtype)).embeddings)[0].cpu().numpy()

    return embed


def _padded(wave: np.ndarray) -> np.ndarray:
    return np.pad(wave, (0, max(0, RATE // 2 - len(wave))))


class Ge2eEncoder(nn.Module):
    """The speaker encoder of Wan et al. (2018), in the sizes of Resemblyzer's weights."""

    FEATURES = LogMel(RATE, 40, 400, 160, 400, 0, RATE / 2)
    WINDOW = 160
    STRIDE = 77

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(40, 256, 3, batch_first=True)
        self.linear = nn.Linear(256, 256)

    @classmethod
    def of_resemblyzer(cls) -> "Ge2eEncoder":
        """Read the package's weights. It is not imported, so its dependencies are not needed."""
        spec = find_spec(RESEMBLYZER)
        if not (spec and spec.origin):
            raise UserError("--speaker-judge resemblyzer needs: pip install --no-deps resemblyzer")
        file = Path(spec.origin).with_name("pretrained.pt")
        encoder = cls().float()
        weights = torch.load(file, "cpu", weights_only=True)["model_state"]
        encoder.load_state_dict({name: weights[name] for name in encoder.state_dict()})
        return encoder

    @torch.no_grad()
    def embed(self, wave: np.ndarray) -> np.ndarray:
        """Average over windows of 1.6 s of the speech, brought to -26 dB and without its pauses."""
        levelled = _padded(0.05 * wave / (wave.std() + 1e-9))
        mels = np.abs(self.FEATURES.stft(levelled)) ** 2 @ self.FEATURES.filters.T
        energy = mels.sum(1)
        is_speech = scipy.ndimage.maximum_filter1d(energy >= 0.003 * np.quantile(energy, 0.95), 19)
        power = torch.from_numpy(mels[is_speech]).float()
        power = F.pad(power, (0, 0, 0, max(0, self.WINDOW - len(power))))
        _, (hidden, _) = self.lstm(power.unfold(0, self.WINDOW, self.STRIDE).mT)
        return F.normalize(F.normalize(self.linear(hidden[-1]).relu()).mean(0), dim=0).numpy()


def word_errors(said: Sequence[str], heard: Sequence[str]) -> int:
    """Return the edit distance, but at most the words said, so that one loop does not decide."""
    distances = np.arange(len(heard) + 1)
    offsets = distances.copy()
    for word in said:
        replaced = distances[:-1] + np.array([word != other for other in heard], int)
        distances = np.r_[distances[0] + 1, np.minimum(distances[1:] + 1, replaced)]
        distances = np.minimum.accumulate(distances - offsets) + offsets  # insertions
    return min(int(distances[-1]), len(said))


# What counts in a conversion, by pretrained judges: are the words kept, and is it the target?

Judge = TypeVar("Judge")

MAX_TRIALS = 24
SOURCE_SECONDS = 8
REFERENCE_SECONDS = 20
MAX_RECORDINGS = 40
FAINT_NOISE = 0.03
"""30 dB below the speech. A listener hears the same words through it."""


class Trial(NamedTuple):
    """One conversion to judge."""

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
    trials = _trials(speech, min(pairs, MAX_TRIALS), evaluator.seed)
    if not trials:
        return {}
    if not speech[0].has_sound:
        notice("Words and voices are not judged, since the data has features and no sound.")
        return {}
    speaker_judge = speaker_judge or default_speaker_judge()
    words_of = _loaded("word", word_judge, load_word_judge, evaluator.device)
    embed = _loaded("speaker", speaker_judge, load_speaker_judge, evaluator.device)
    if not (words_of or embed):
        return {}

    def judge(trial: Trial) -> dict[str, float]:
        source = speech[trial.source].wave()[: SOURCE_SECONDS * RATE]
        given, withheld = _two_parts(speech, trial.target)
        rate = converter.features.sample_rate
        converted = convert_wave(
            converter, *(soxr.resample(w, RATE, rate) for w in (source, given))
        )
        converted = soxr.resample(converted, rate, RATE)
        sums = {}
        if words_of:
            said = words_of(source)
            noise = np.random.default_rng(0).standard_normal(len(source))
            noisy = (source + FAINT_NOISE * source.std() * noise).astype(np.float32)
            sums["words"] = float(len(said))
            for name, wave in (("word_errors", converted), ("real_word_errors", noisy)):
                sums[name] = word_errors(said, words_of(wave))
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
        advice = "; `pip install --no-deps resemblyzer` brings another" * (name == X_VECTORS)
        notice(
            f"The {what} judge {name} could not be loaded, so its figures are left out: "
            f"{first_line(error.__context__ or error)}. See --{what}-judge{advice}."
        )
        return None
    notice(f"The {what} judge is {name}.")
    return judge


def _trials(speech: Speech, count: int, seed: int) -> list[Trial]:
    """Let the speakers take turns as the source, each time to another speaker."""
    rng = generator(seed, "judges")
    voices = speech.voices
    trials = []
    order = rng.permutation(len(voices))
    for turn in range(min(count, 4 * len(speech)) if len(voices) > 1 else 0):
        lap, place = divmod(turn, len(voices))
        target = voices[order[(place + 1 + lap % (len(voices) - 1)) % len(voices)]]
        source = int(rng.choice(voices[order[place]]))
        trials.append(Trial(source, rng.permutation(target)[:MAX_RECORDINGS].tolist()))
    return trials


def _two_parts(speech: Speech, recordings: list[int]) -> list[np.ndarray]:
    """Return speech to give the converter, and other speech of that speaker for the judge."""
    if len(recordings) == 1:
        return np.array_split(speech[recordings[0]].wave()[: 2 * REFERENCE_SECONDS * RATE], 2)
    parts = []
    for half in (recordings[::2], recordings[1::2]):
        wave = np.zeros(0, np.float32)
        while half and len(wave) < REFERENCE_SECONDS * RATE:
            wave = np.concatenate([wave, speech[half.pop()].wave()])
        parts.append(wave[: REFERENCE_SECONDS * RATE])
    return parts
