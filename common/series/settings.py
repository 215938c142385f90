"""The settings that say how series are read and encoded."""

from typing import Annotated, Literal, Self

from pydantic import PositiveInt, model_validator

from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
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
    """Cut recordings into examples of this many rows, or normal sounds into so many seconds."""
    stride: PositiveInt | None = None
    """Rows from one window's start to the next. By default --window."""

    def series_options(self, reading: Reading) -> ReaderOptions:
        """Return how these settings ask for series to be read."""
        return ReaderOptions(
            reading,
            input_key=self.input_key,
            channel_axis=self.channel_axis,
            rows=self.rows,
            id_column=self.id_column,
            time_column=self.time_column,
            window=self.window,
            stride=self.stride,
            resamples=self.resample,
        )

    @model_validator(mode="after")
    def _stride_has_a_window(self) -> Self:
        if self.stride and not self.window:
            raise ValueError("--stride needs a --window")
        return self
