"""The settings that say how the classifier's examples are read and encoded."""

from typing import Annotated, Literal

from pydantic import Field

from common.core.config import ADJUSTABLE, INHERITED
from common.methods.classifier.series.encoders import Network
from common.vision.settings import FreezingSettings


class InputSettings(FreezingSettings):
    title = "Inputs"

    modality: Annotated[Literal["auto", "series", "images", "audio"], ADJUSTABLE] = "auto"
    """What the data holds. By default its files decide."""
    input_key: Annotated[str | None, ADJUSTABLE] = None
    """The array or columns that hold the series, where that is not plain."""
    label_key: Annotated[str | None, ADJUSTABLE] = None
    """The array or column of the labels; or A,B,C, a column for each class; or `first` or `last`.
    """
    label_separators: Annotated[str, ADJUSTABLE] = ";|,"
    """What parts several names in one cell. By default a comma does only where that is plain."""
    channel_axis: Annotated[Literal["auto", "first", "last"], ADJUSTABLE] = "auto"
    """Where a series' array has its channels. By default, on the shorter axis."""
    standardise: Annotated[Literal["training", "series"], INHERITED] = "training"
    """Scale series by the training data's mean and spread, or each by its own."""
    network: Annotated[Network, INHERITED] = "residual"
    """The network for series."""
    distortion: float = Field(1.0, ge=0, le=10)
    """How strongly series and sounds are augmented. 0 turns it off."""
    crop_seconds: float = Field(5.0, gt=0)
    """Training hears a random part of a longer clip. Prediction hears all of it."""
