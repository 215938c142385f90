"""The pretrained encoder that the `auto` preset takes for sounds."""

from collections.abc import Collection

from common.audio.encoders import HubAudioEncoder
from common.models.pretrained import why_unavailable
from common.settings.config import Choice
from common.settings.sections import flag

ENCODER = "openai/whisper-base"


def small_if_needed(
    encoder: str | None, given: Collection[str], own: Collection[str]
) -> Choice | None:
    """Return the choice of `small` where it is asked for, or all that can be had.

    `encoder` is the one that the user named, and `own` the settings of the small network alone.
    """
    if encoder:
        return Choice.small("the encoder is small") if encoder == "small" else None
    if names := [name for name in own if name in given]:
        return Choice.small(f"{flag(names[0])} is given")
    lack = why_unavailable(ENCODER, lambda: HubAudioEncoder.load(ENCODER))
    return Choice.small(f"{lack} as --encoder") if lack else None
