"""The settings that say where MoCo's views come from."""

import json
from contextlib import suppress
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from common.distributed.rounds import ActorConfig
from common.settings.defaults import EffortSettings
from common.settings.sections import INHERITED
from common.vision.settings import ImageSettings


class ViewSettings(ImageSettings, ActorConfig, EffortSettings):
    title = "Views"
    sources = ("data", "env")
    learns_labels = False

    env: str | None = None
    """A Gymnasium environment to take frames from, instead of --data: ID, or MODULE:ID."""
    env_options: str = "{}"
    """Arguments for the environment, as a JSON object."""
    frame_skip: PositiveInt = 4
    """Actions from one example to the next."""
    time_gap: int = Field(0, ge=0)
    """Actions from a query's frame to its key's. With --env, by default 1."""
    policy: str | None = None
    """MODULE:FUNCTION, from an observation to an action, in place of random actions."""
    walk_length: PositiveInt = 128
    """Frames in one walk, which starts from a reset."""
    view_scale: float = Field(0.75, ge=0.5, le=1)
    """A view's side as a fraction of --image-size. Crops are small anyway, and this is faster."""
    adapter: Annotated[bool, INHERITED] = False
    """Put an adapter on several layers of the backbone. Without a teacher, it alone learns."""
    teacher: str | None = None
    """Distil this run's encoder, or this pretrained model, into --backbone."""
    embedding_size: PositiveInt = 128
    """The length of a query or key."""
    temperature: float = Field(0.1, gt=0)
    """Similarities are divided by this."""

    @property
    def mode(self) -> Literal["contrast", "adapter", "student"]:
        """What learns: the whole encoder, an adapter on a frozen one, or a teacher's student."""
        if self.teacher:
            return "student"
        return "adapter" if self.adapter else "contrast"

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.env and self.data:
            raise ValueError("Give either --data or --env")
        if self.env and self.adapter:
            raise ValueError("--adapter and --teacher are for images. Give --data, and not --env")
        if (self.policy or self.time_gap) and not self.env:
            raise ValueError("--policy and --time-gap need an --env")
        if self.teacher and not self.adapter:
            raise ValueError("--teacher needs --adapter, by which the student answers it")
        if self.adapter and not (self.teacher or self.pretrained_part):
            raise ValueError("--adapter needs a pretrained --backbone, or a --teacher")
        with suppress(ValueError):
            if isinstance(json.loads(self.env_options), dict):
                return self
        raise ValueError("--env-options must be a JSON object, such as '{\"size\": 8}'")
