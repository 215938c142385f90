"""What the captioning recipe's `auto` preset chooses."""

from collections.abc import Collection

from common.audio.settings import small_if_asked
from common.methods.captioning.settings import CaptionerSettings
from common.settings.config import Choice

OF_THE_SMALL_ENCODER = ("width", "distortion", "init_from")


def choose(config: CaptionerSettings, given: Collection[str]) -> Choice:
    """Pick the rows of the recipe's defaults that suit the flags."""
    named = config.encoder if "encoder" in given else None
    if "init_from" in given:
        return Choice.small("--init-from gives the network")
    settings = config.defaults_for("sounds")
    if small := small_if_asked(named, given, OF_THE_SMALL_ENCODER, settings["encoder"]):
        return small
    settings["encoder"] = named or settings["encoder"]
    if config.stream:
        settings["length_pool"] = 1
    if config.effort == "best" and not {"decoder", "decoder_width", "decoder_layers"} & set(given):
        settings |= config.defaults_for("sounds at --effort best")
    decoder = settings.get("decoder", config.decoder)
    return Choice(settings, f"the {decoder} decoder reads several layers of {settings['encoder']}.")
