"""A CSV of numbers, which the recipe of `lockstep new` trains on."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from common.core.cache_folder import digest_of
from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.files.listing import local_file, opened_if_gzipped
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading, training_reading
from common.data.sources.opening import existing_path
from common.data.sources.rows_by_split import read_splits
from common.data.splits.holding_out import hold_out
from common.data.tables.body import header_and_body
from common.data.tables.formats import lines_of
from common.data.tables.numbers import find_outliers, reader_for
from common.settings.config import Config


def read_numbers(source: str, reading: Reading) -> np.ndarray:
    """Read a table as (rows, columns), without its header, an index, and columns with nothing."""
    path = existing_path(source, reading)
    file = opened_if_gzipped(local_file(path, path.name, reading.results))
    header, lines = header_and_body(lines_of(file.content(), file.where, reading), source, reading)
    used = sorted({i for _, cells in lines for i, cell in enumerate(cells) if cell})
    if header:
        named = [i for i, name in enumerate(header) if name]
        if used and named and named[-1] not in used:
            raise UserError(
                f"{source} has nothing in its last column, {header[named[-1]]}, which is the "
                f"target. Fill it in, or remove it."
            )
        if len(used) > 2 and column_key(header[0]) in ("", "unnamed:_0", "index"):
            used = [i for i in used if i]
    places = [f"{source}, line {number}," for number, _ in lines]
    read = reader_for(zip(places, (cells for _, cells in lines), strict=True), reading)
    rows: list[list[float]] = []
    for (_, cells), where in zip(lines, places, strict=True):
        rows.append([read(cells[i], where) for i in used if i < len(cells)])
        if len(rows[-1]) != len(used) or not np.isfinite(rows[-1]).all():
            raise UserError(f"{where} must have {len(used)} finite numbers. Correct it.")
    if len(rows) < 2 or len(rows[0]) < 2:
        raise UserError(f"{source} must be a CSV with two or more rows and columns of numbers.")
    table = np.array(rows)
    if absurd := find_outliers(list(table[:, None]), places):
        raise UserError(f"{first_few(list(absurd.values()), 3)}. Correct or remove such rows.")
    return table


def load_table(config: Config, demo: Callable[[], np.ndarray]) -> DataSplits[Tensor]:
    """Return the training, validation and test rows that the settings ask for."""
    reading = training_reading(config)
    found = read_splits(config, lambda source: {"train": read_numbers(source, reading)}, demo)
    width = found["train"].shape[1]

    def to_tensor(rows: np.ndarray, split: str) -> Tensor:
        if rows.shape[1] != width:
            raise UserError(f"--{split}-data must have {width} columns, as the training data.")
        return torch.tensor(rows).float()

    return load_splits(
        config,
        found,
        reading,
        decode=to_tensor,
        hold_out=lambda rows: hold_out([0] * len(rows), config.val_fraction, config.seed_of_split),
        take=lambda rows, indices: rows[indices],
        describe=lambda rows, _: _listing(rows.numpy()),
    )


def _listing(rows: np.ndarray) -> Listing:
    names = [f"row {number}" for number in range(1, len(rows) + 1)]
    return Listing(f"{len(rows):,} rows", names, [digest_of(row.tobytes()) for row in rows])


def table_fingerprint(data: DataSplits[Tensor]) -> dict[str, str]:
    """Return the digests by which a resume on other rows is refused."""
    val = torch.empty(0) if data.val is None else data.val
    return {
        "training": digest_of(data.train.numpy().tobytes()),
        "validation": digest_of(val.numpy().tobytes()),
    }
