"""A trained converter in use: its predictor, its export, and what `lockstep serve` offers."""

import io
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np

from common.audio.files import decode_audio
from common.audio.inputs import decode_sound, each_sound
from common.audio.playing import playable
from common.audio.speech.f0 import RATE
from common.core.errors import WrongInput
from common.data.files.listing import File
from common.data.reading import Reading
from common.data.service import Answer, Card, Field, Medium, Uploads, decoded
from common.methods.vae.architectures import architecture, open_converter
from common.methods.vae.conversion.converter import Voice, decode_voice, is_voice, target_pieces
from common.methods.vae.conversion.pitch import PitchControl
from common.methods.vae.data.demo import REFERENCE, SOURCE, VOICES, say
from common.methods.vae.evaluation.judges import judged_metrics
from common.methods.vae.layers import TimeConv
from common.methods.vae.settings import ConversionSettings, make_speech_reader
from common.models.exported import Exported
from common.models.portable import SOUND_PACKAGES, Portable, Script
from common.models.prediction import content_of, name_of, silently

# A trained voice converter, ready for use.


class VoicePredictor:
    """Says one recording's words in the voice of others."""

    def __init__(self, saved: Exported[ConversionSettings]) -> None:
        self.converter = open_converter(saved)
        self.model = saved.model

    def convert(
        self,
        source: Any,
        target: Any,
        *,
        pitch_shift: float = 0,
        keep_melody: bool = False,
        sample_rate: int | None = None,
    ) -> tuple[np.ndarray, int]:
        """Return `(wave, rate)`, by default at the source's rate.

        The source is a path, bytes or `(wave, rate)`. `target` is what `prepare` takes or returns.
        """
        control = PitchControl(pitch_shift, keep_melody)
        voice = self.prepare(target)
        convert = partial(
            self.converter.convert, voice=voice, control=control, sample_rate=sample_rate
        )
        with silently():
            return decode_sound(source, 0, lambda content: convert(content).whole())

    def prepare(self, target: Any) -> Voice:
        """Analyse one or several recordings of a speaker, or read a .voice file."""
        if isinstance(target, Voice):
            return target
        pieces = []
        recordings = each_sound(target)
        for index, recording in enumerate(recordings, start=1):
            content = content_of(recording)
            if len(recordings) == 1 and content and is_voice(content):
                return decode_voice(content, name_of(recording, index), self.converter.model)
            is_spent = hasattr(recording, "read")
            pieces += decode_sound(
                content if is_spent else recording, index, lambda c: list(target_pieces(c))
            )
        with silently():
            return self.converter.prepare(pieces)


# A converter as graphs, which the conversion's own code runs without torch.

USE = """It writes a WAV for each source.

```sh
pip install -r requirements.txt
python predict.py --source words.wav --target voice.wav --output new.wav
```

Use only voices whose owners agree.
"""
SCRIPT = Script("convert.py", (*SOUND_PACKAGES, "psutil>=6.0", "rich>=13.8", "scipy>=1.13"), USE)


def portable(saved: Exported[ConversionSettings], reading: Reading) -> Portable:
    """Describe a trained converter for `lockstep export`."""
    config = saved.config
    kind = architecture(saved.config)
    model = saved.model.cpu()
    for layer in model.modules():
        if isinstance(layer, TimeConv):
            layer.suits_winograd = False  # ONNX Runtime has convolutions of its own
    low = say(VOICES["baritone"], SOURCE)
    high = say(VOICES["alto"], REFERENCE)
    waves = [low, high[: RATE // 3], np.tile(np.r_[high, low], 2)]
    waves = [wave + np.random.default_rng(0).normal(0, 1e-3, len(wave)) for wave in waves]
    graphs = kind.graphs(model, [wave.astype(np.float32) for wave in waves])
    about = kind.about(model) | {"model": saved.digest, "graphs": [graph.name for graph in graphs]}

    def score(script: ModuleType, data: str) -> dict[str, float]:
        speech = make_speech_reader(config, reading).for_other_data(None, None).read(data)
        judges = config.word_judge, config.speaker_judge
        return judged_metrics(
            script.load_converter(), saved.evaluator, speech, config.pairs, *judges
        )

    return Portable(graphs, SCRIPT, about, score)


# A voice converter as `lockstep serve` offers it.


class VoiceService:
    """Serves each uploaded source in a target's voice."""

    about = "Says one recording's words in another voice. Use only voices whose owners agree."
    fields = (
        Field("file", "The source, whose words are said", is_sound=True),
        Field("target", "The target voice", is_sound=True),
    )

    def __init__(self, predictor: VoicePredictor) -> None:
        self.predictor = predictor

    def read(self, uploads: Uploads) -> list[tuple[str, bytes, Voice]]:
        sources, targets = _sources_and_targets(uploads)
        converter = self.predictor.converter
        recordings = [
            decoded(file, lambda content: list(target_pieces(content))) for file in targets
        ]
        voice = converter.prepare(chain.from_iterable(recordings))
        for file in sources:
            decoded(file, partial(decode_audio, sample_rate=converter.rate))
        return [(file.name, file.read(), voice) for file in sources]

    def answer(self, examples: Sequence[tuple[str, bytes, Voice]]) -> list[Answer]:
        answers = []
        for name, source, voice in examples:
            conversion = self.predictor.converter.convert(source, voice)
            file = io.BytesIO()
            conversion.write(file)
            wav = b64encode(file.getvalue()).decode()
            answers.append({"name": name, "sample_rate": conversion.rate, "wav": wav})
        return answers

    def show(self, uploads: Uploads) -> list[Card]:
        (sources, targets) = _sources_and_targets(uploads)
        cards = []
        for file, answer in zip(sources, self.answer(self.read(uploads)), strict=True):
            converted = Medium("audio/wav", b64decode(answer["wav"]), "Conversion", "converted.wav")
            media = [converted, playable(file, "Source"), playable(targets[0], "Target voice")]
            cards.append(Card(file.name, f"In the voice of {targets[0].name}", media=media))
        return cards


def _sources_and_targets(uploads: Uploads) -> tuple[Sequence[File], Sequence[File]]:
    if uploads.targets:
        return uploads.files, uploads.targets
    if len(uploads.files) < 2:
        raise WrongInput("The target voice is missing. Send it as `target`, or as a second `file`.")
    return uploads.files[:1], uploads.files[1:]
