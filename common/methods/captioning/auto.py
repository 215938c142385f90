"""What the captioning recipe's `auto` preset chooses."""

from collections.abc import Collection

from common.audio import auto as audio
from common.methods.captioning.evaluation.meaning import SENTENCE_MODEL
from common.methods.captioning.settings import CaptionerSettings
from common.settings.config import Choice

OF_THE_SMALL_ENCODER = ("width", "distortion", "init_from")


def choose(config: CaptionerSettings, given: Collection[str]) -> Choice:
    named = config.encoder if "encoder" in given else None
    if "init_from" in given:
        return Choice.small("--init-from gives the network")
    if small := audio.small_if_asked(named, given, OF_THE_SMALL_ENCODER):
        return small
    settings = {
        "encoder": named or audio.ENCODER,
        "encoder_layers": "several",
        "length_pool": 1 if config.stream else 16,
        "mixup": 0.4,
        "sentence_model": SENTENCE_MODEL,
    }
    return Choice(
        settings, f"the {config.decoder} decoder reads several layers of {settings['encoder']}."
    )
