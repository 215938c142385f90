"""What the captioning recipe's `auto` preset chooses."""

from collections.abc import Collection

from common.audio import auto as audio
from common.methods.captioning.evaluation.meaning import SENTENCE_MODEL
from common.methods.captioning.settings import CaptionerSettings
from common.settings.config import Choice

OF_THE_SMALL_ENCODER = ("width", "distortion", "init_from")
BEST_DECODER = "openai-community/gpt2"


def choose(config: CaptionerSettings, given: Collection[str]) -> Choice:
    named = config.encoder if "encoder" in given else None
    if "init_from" in given:
        return Choice.small("--init-from gives the network")
    if small := audio.small_if_asked(named, given, OF_THE_SMALL_ENCODER, config.effort):
        return small
    settings = {
        "encoder": named or audio.encoder_for(config.effort),
        "encoder_layers": "several",
        "length_pool": 1 if config.stream else 16,
        "mixup": 0.4,
        "sentence_model": SENTENCE_MODEL,
    }
    if config.effort == "best" and not {"decoder", "decoder_width", "decoder_layers"} & set(given):
        settings |= {"decoder": BEST_DECODER, "freeze_decoder": False}
    decoder = settings.get("decoder", config.decoder)
    return Choice(settings, f"the {decoder} decoder reads several layers of {settings['encoder']}.")
