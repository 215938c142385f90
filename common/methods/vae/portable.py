"""A converter as graphs, which the conversion's own code runs without torch."""

from types import ModuleType

import numpy as np

from common.audio.speech.f0 import RATE
from common.data.reading import Reading
from common.methods.vae.architectures import architecture
from common.methods.vae.data.demo import VOICES
from common.methods.vae.data.demo_sentences import REFERENCE, SOURCE, say
from common.methods.vae.evaluation.judging import judged_metrics
from common.methods.vae.layers import TimeConv
from common.methods.vae.reader import make_speech_reader
from common.methods.vae.settings import ConversionSettings
from common.models.exported import Exported
from common.models.portable import SOUND_PACKAGES, Portable, Script

USE = """It writes a WAV for each source.

```sh
pip install -r requirements.txt
python predict.py --source words.wav --target voice.wav --output new.wav
```

Use only voices whose owners agree.
"""
SCRIPT = Script("convert.py", (*SOUND_PACKAGES, "psutil>=6.0", "rich>=13.8", "scipy>=1.13"), USE)


def portable(saved: Exported[ConversionSettings], reading: Reading) -> Portable:
    config, kind, model = saved.config, architecture(saved.config), saved.model.cpu()
    for layer in model.modules():
        if isinstance(layer, TimeConv):
            layer.suits_winograd = False  # ONNX Runtime has convolutions of its own
    low, high = say(VOICES["baritone"], SOURCE), say(VOICES["alto"], REFERENCE)
    waves = [low, high[: RATE // 3], np.tile(np.r_[high, low], 2)]
    waves = [wave + np.random.default_rng(0).normal(0, 1e-3, len(wave)) for wave in waves]
    graphs = kind.graphs(model, [wave.astype(np.float32) for wave in waves])
    about = kind.about(model) | {"model": saved.digest, "graphs": [own.name for own in graphs]}

    def score(script: ModuleType, data: str) -> dict[str, float]:
        speech = make_speech_reader(config, reading).for_other_data(None, None).read(data)
        judges = config.word_judge, config.speaker_judge
        return judged_metrics(
            script.load_converter(), saved.evaluator, speech, config.pairs, *judges
        )

    return Portable(graphs, SCRIPT, about, score)
