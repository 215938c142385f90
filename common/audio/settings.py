"""The settings that say how sounds are encoded, and when `auto` takes no pretrained encoder."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field

from common.audio.encoders import HubAudioEncoder
from common.core.console import flag
from common.models.pretrained import require
from common.settings.config import Choice
from common.settings.sections import INHERITED, Section, SignalSettings


class PaddingSettings(Section):
    title = "Sounds"

    pad_seconds: Annotated[float, INHERITED] = Field(3.0, ge=0, le=30)
    """Whisper hears a shorter sound with silence after it, up to this length."""


class AudioSettings(SignalSettings, PaddingSettings):
    title = "Sounds"

    crop_seconds: float = Field(5.0, gt=0)
    """Training hears a random part of a longer clip. Prediction hears all of it."""
    match_length: bool = True
    """Split a sound that is longer than training's, and loop a shorter one, for Whisper."""
    slow_down: int | None = Field(None, ge=1, le=64)
    """Hear sounds this many times as slow, and so above 8 kHz. By default, where they need it."""
    encoder: Annotated[str, INHERITED] = "small"
    """For sounds: small, from nothing; or a Whisper's or AST's Hub id or folder."""

    @property
    def pretrained_part(self) -> str | None:
        return self.encoder if self.encoder != "small" else super().pretrained_part


def small_if_asked(
    encoder: str | None, given: Collection[str], small_settings: Collection[str], default: str
) -> Choice | None:
    """Return the choice of `small` where it is asked for. Else the `default` encoder must load.

    `encoder` is the one that the user named. `small_settings` are of the small network alone.
    """
    if encoder:
        return Choice.small("the encoder is small") if encoder == "small" else None
    if names := [name for name in small_settings if name in given]:
        return Choice.small(f"{flag(names[0])} is given")
    require(lambda: HubAudioEncoder.load(default))
    return None


def encoder_of_sounds(
    config: Any, given: Collection[str], small_settings: Collection[str]
) -> Choice | tuple[str, dict[str, Any]]:
    """Return the choice of `small`, or else the pretrained encoder and the defaults for sounds."""
    named = config.pretrained_part or ("small" if {"encoder", "backbone"} & set(given) else None)
    settings = config.defaults_for("sounds")
    if small := small_if_asked(named, given, small_settings, settings["encoder"]):
        return small
    encoder = named or settings["encoder"]
    if named:
        del settings["encoder"]
    return encoder, settings
