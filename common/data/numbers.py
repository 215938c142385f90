"""A CSV of numbers, which the recipe of `lockstep new` trains on."""

from collections.abc import Callable
from itertools import dropwhile

import numpy as np
import torch
from torch import Tensor

from common.core.config import Config
from common.core.errors import UserError
from common.core.storage import expanded
from common.data.cache import digest_of
from common.data.files import local_file
from common.data.sources import missing, read_splits
from common.data.splits import hold_out
from common.data.tables import decode_text, is_number, read_lines, to_number


def read_numbers(source: str) -> np.ndarray:
    """(rows, columns). Lines above the first that holds a number are a header.

    Columns that are empty throughout are left out.
    """
    if not (path := expanded(source)).exists():
        raise UserError(missing(source))
    text = decode_text(local_file(path, path.name).content(), source)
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
    return np.array(rows)


def _is_header(line: tuple[int, list[str]]) -> bool:
    number, cells = line
    pandas_names = [str(n) for n in range(len(cells))]
    is_numbered = number == 1 and len(cells) > 2 and cells == pandas_names
    return is_numbered or not any(cell and is_number(cell) for cell in cells)


def split_table(
    config: Config, demo: Callable[[], np.ndarray]
) -> tuple[Tensor, Tensor | None, Tensor | None, dict[str, str]]:
    """The training, validation and test rows that the settings ask for, and their fingerprint."""
    parts = read_splits(config, lambda source: {"train": read_numbers(source)}, demo)
    whole = parts["train"]
    for name, part in parts.items():
        if part.shape[1] != whole.shape[1]:
            raise UserError(
                f"--{name}-data must have {whole.shape[1]} columns, as the training data."
            )
    if "val" not in parts:
        sides = hold_out([0] * len(whole), config.val_fraction, config.seed)
        parts["train"], parts["val"] = (whole[list(side)] for side in sides)
    rows = {name: torch.tensor(part).float() for name, part in parts.items() if len(part)}
    marks = {"training": rows["train"], "validation": rows.get("val", torch.empty(0))}
    fingerprint = {name: digest_of(part.numpy().tobytes()) for name, part in marks.items()}
    return rows["train"], rows.get("val"), rows.get("test"), fingerprint
