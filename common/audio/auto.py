"""The pretrained encoder that the `auto` preset takes for sounds."""

from collections.abc import Collection

from common.audio.encoders import HubAudioEncoder
from common.core.console import flag
from common.models.pretrained import require
from common.settings.config import Choice

ENCODER = "openai/whisper-base"


def small_if_asked(
    encoder: str | None, given: Collection[str], own: Collection[str]
) -> Choice | None:
    """Return the choice of `small` where it is asked for.

    `encoder` is the one that the user named, and `own` the settings of the small network alone.
    """
    if encoder:
        return Choice.small("the encoder is small") if encoder == "small" else None
    if names := [name for name in own if name in given]:
        return Choice.small(f"{flag(names[0])} is given")
    require(lambda: HubAudioEncoder.load(ENCODER))
    return None
