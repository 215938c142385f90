"""A CSV of numbers, which the recipe of `lockstep new` trains on."""

from collections.abc import Callable
from itertools import dropwhile

import numpy as np
import torch
from torch import Tensor

from common.core.config import Config
from common.core.errors import UserError, first_few
from common.core.storage import expand_home
from common.data.cache import digest_of
from common.data.files import local_file
from common.data.loading import DataSplits, load_splits, training_reading
from common.data.outliers import find_outliers
from common.data.reading import Reading
from common.data.sources import missing_path_message, read_splits
from common.data.splits import hold_out
from common.data.tables import decode_text, is_number, read_lines, to_number


def read_numbers(source: str, reading: Reading | None = None) -> np.ndarray:
    """Read a table as (rows, columns). Lines above the first with a number are a header.

    Columns that are empty throughout are left out.
    """
    if not (path := expand_home(source)).exists():
        raise UserError(missing_path_message(source))
    text = decode_text(local_file(path, path.name, reading).content(), source)
    last_line = text.rstrip().rpartition("\n")[2]
    delimiter = next((mark for mark in "\t;|" if mark in last_line), ",")
    lines = list(dropwhile(_is_header, read_lines(text, delimiter, source)))
    used = sorted({at for _, cells in lines for at, cell in enumerate(cells) if cell})
    rows: list[list[float]] = []
    for number, cells in lines:
        where = f"{source}, line {number},"
        rows.append([to_number(cells[at], where) for at in used if at < len(cells)])
        if len(rows[-1]) != len(used) or not np.isfinite(rows[-1]).all():
            raise UserError(f"{where} must have {len(used)} finite numbers. Correct it.")
    if len(rows) < 2 or len(rows[0]) < 2:
        raise UserError(f"{source} must be a CSV with two or more rows and columns of numbers.")
    table = np.array(rows)
    places = [f"{source}, line {number}," for number, _ in lines]
    if absurd := find_outliers(list(table[:, None]), places):
        raise UserError(f"{first_few(list(absurd.values()), 3)}. Correct or remove such rows.")
    return table


def _is_header(line: tuple[int, list[str]]) -> bool:
    number, cells = line
    pandas_names = [str(n) for n in range(len(cells))]
    is_numbered = number == 1 and len(cells) > 2 and cells == pandas_names
    return is_numbered or not any(cell and is_number(cell) for cell in cells)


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
        hold_out=lambda rows: hold_out([0] * len(rows), config.val_fraction, config.seed),
        take=lambda rows, indices: rows[indices],
    )


def table_fingerprint(data: DataSplits[Tensor]) -> dict[str, str]:
    """Return the digests by which a resume on other rows is refused."""
    val = torch.empty(0) if data.val is None else data.val
    return {
        "training": digest_of(data.train.numpy().tobytes()),
        "validation": digest_of(val.numpy().tobytes()),
    }
