"""The table that a trained model of series takes, as the server's page describes it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from common.core.csv_output import to_csv
from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions
from common.series.io.grid import open_grid

COLUMNS_NAMED = 8


@dataclass(frozen=True)
class WantedTable:
    """Its columns, and whether a row is a whole series or one time step."""

    columns: list[str]
    has_series_in_rows: bool

    @classmethod
    def of(cls, assets: Mapping[str, Any]) -> "WantedTable":
        """Take them from what an export knows of the training data."""
        if by_channel := assets.get("columns"):
            return cls([column for run in by_channel.values() for column in run], True)
        if names := assets.get("channel_names"):
            return cls([*filter(None, [assets.get("clock")]), *names], False)
        if assets["channels"] == 1:
            return cls([f"t{step}" for step in range(assets["usual_length"])], True)
        return cls([f"channel_{number + 1}" for number in range(assets["channels"])], False)

    @property
    def description(self) -> str:
        row = "series" if self.has_series_in_rows else "time step"
        columns = first_few(self.columns, COLUMNS_NAMED)
        return f"a table (CSV or Excel) with a row for each {row}, and the columns {columns}"

    @property
    def example(self) -> str:
        return to_csv(self.columns, ())

    def misfit(self, file: File, options: ReaderOptions) -> str:
        """Name the columns that a file has and those that are wanted, if it lacks some."""
        with suppress(UserError):
            grid = open_grid(file, options)
            found = list(grid.header or ()) if grid else []
            if found and set(map(column_key, self.columns)) - set(map(column_key, found)):
                listed = first_few(found, COLUMNS_NAMED)
                return f"Its columns are {listed}. The model takes {self.description}."
        return ""
