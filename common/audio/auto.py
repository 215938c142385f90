"""The pretrained encoder that the `auto` preset takes for sounds."""

from collections.abc import Collection

from common.audio.encoders import HubAudioEncoder
from common.core.console import flag
from common.models.pretrained import require
from common.settings.config import Choice

ENCODER, BEST_ENCODER = "openai/whisper-base", "MIT/ast-finetuned-audioset-10-10-0.4593"


def encoder_for(effort: str) -> str:
    return BEST_ENCODER if effort == "best" else ENCODER


def small_if_asked(
    encoder: str | None, given: Collection[str], own: Collection[str], effort: str
) -> Choice | None:
    """Return the choice of `small` where it is asked for.

    `encoder` is the one that the user named, and `own` the settings of the small network alone.
    """
    if encoder:
        return Choice.small("the encoder is small") if encoder == "small" else None
    if names := [name for name in own if name in given]:
        return Choice.small(f"{flag(names[0])} is given")
    require(lambda: HubAudioEncoder.load(encoder_for(effort)))
    return None
