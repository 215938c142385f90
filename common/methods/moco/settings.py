"""The settings that say where MoCo's views come from."""

import json
from contextlib import suppress
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from common.distributed.rounds import ActorConfig
from common.settings.effort import EffortSettings
from common.vision.settings import ImageSettings


class ViewSettings(ImageSettings, ActorConfig, EffortSettings):
    title = "Views"
    sources = ("data", "env")

    env: str | None = None
    """A Gymnasium environment to take frames from, instead of --data: ID, or MODULE:ID."""
    env_options: str = "{}"
    """Arguments for the environment, as a JSON object."""
    frame_skip: PositiveInt = 4
    """Random actions from one frame to the next."""
    walk_length: PositiveInt = 128
    """Frames in one walk, which starts from a reset."""
    view_scale: float = Field(0.75, ge=0.5, le=1)
    """A view's side as a fraction of --image-size. Crops are small anyway, and this is faster."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.env and self.data:
            raise ValueError("Give either --data or --env")
        with suppress(ValueError):
            if isinstance(json.loads(self.env_options), dict):
                return self
        raise ValueError("--env-options must be a JSON object, such as '{\"size\": 8}'")
