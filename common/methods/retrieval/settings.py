"""The settings that retrieval's data and its `auto` preset read."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from common.encoding.freezing import Mode
from common.methods.retrieval.model import Pooling
from common.settings.config import Config
from common.settings.sections import INHERITED
from common.vision.settings import FrameSettings


class EmbeddingSettings(FrameSettings):
    title = "Embedding"
    usual_groups = ("camera", "cam", *Config.usual_groups)

    embedding_size: Annotated[PositiveInt, INHERITED] = 128
    """The length of an embedding."""
    attention: Annotated[bool, INHERITED] = False
    """Put a self-attention block before the pooling."""
    pooling: Annotated[Pooling, INHERITED] = "backbone"
    """`backbone` forgets where things are, `flatten` keeps it, `layers` whitens several layers."""
    per_class: int = Field(4, ge=2)
    """Images of each class in a batch."""

    @property
    def sweep_name(self) -> str:
        return f"{self.recipe}-pretrained" if self.pretrained_part else self.recipe

    @property
    def mode(self) -> Mode:
        if self.pooling != "layers":
            return "gradient"
        return "finetune" if self.trains_backbone else "probe"

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.batch_size < 4:
            raise ValueError("--batch-size must be at least 4: two images of two classes")
        if self.attention and self.pooling == "layers":
            raise ValueError("Give either --attention or --pooling layers")
        return self
