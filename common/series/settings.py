"""The settings that say how series are read and encoded."""

from typing import Annotated, Literal, Self

from pydantic import PositiveInt, model_validator

from common.series.encoders import Network
from common.settings.sections import ADJUSTABLE, INHERITED, SignalSettings

FIXED_NETWORKS = ("rocket", "fixed", "blend")


class SeriesSettings(SignalSettings):
    title = "Series"

    input_key: Annotated[str | None, ADJUSTABLE] = None
    """The array or columns that hold the series, where that is not plain."""
    channel_axis: Annotated[Literal["auto", "first", "last"], ADJUSTABLE] = "auto"
    """Where a series' array has its channels. By default, on the shorter axis."""
    standardise: Annotated[Literal["training", "series"], INHERITED] = "training"
    """Scale series by the training data's mean and spread, or each by its own."""
    network: Annotated[Literal[Network, "rocket", "fixed", "blend"], INHERITED] = "residual"
    """For series: a trained network, `rocket` or all `fixed` features, or a `blend` of both."""
    rows: Annotated[Literal["auto", "series", "moments"], ADJUSTABLE] = "auto"
    """Whether a row of a table is a whole series, or one time step of a recording."""
    id_column: Annotated[str | None, ADJUSTABLE] = None
    """The column, or columns A,B, that name a row's recording. By default a usual name."""
    time_column: Annotated[str | None, ADJUSTABLE] = None
    """The column that puts a recording's rows in order. By default a usual name."""
    resample: bool = True
    """Put training recordings on one grid: at one rate, short gaps filled, split at long ones."""
    window: PositiveInt | None = None
    """Cut recordings into examples of this many rows."""
    stride: PositiveInt | None = None
    """Rows from one window's start to the next. By default --window."""

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.stride and not self.window:
            raise ValueError("--stride needs a --window")
        return self
