"""A trained converter in use: its predictor and its export."""

from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from common.audio.inputs import decode_sound, each_sound
from common.audio.speech.f0 import RATE
from common.data.reading import Reading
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
