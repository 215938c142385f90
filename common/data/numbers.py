"""A CSV of numbers, which the recipe of `lockstep new` trains on."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from common.config import Config
from common.data.cache import digest_of
from common.data.files import local_file
from common.data.sources import missing, read_splits
from common.data.splits import hold_out
from common.data.tables import decode_text, is_number, read_lines, to_number
from common.errors import UserError
from common.storage import expanded


def read_numbers(source: str) -> np.ndarray:
    """(rows, columns). Lines above the first that holds a number are a header."""
    if not (path := expanded(source)).exists():
        raise UserError(missing(source))
    text = decode_text(local_file(path, path.name).content(), source)
    last_line = text.rstrip().rpartition("\n")[2]
    delimiter = next((mark for mark in "\t;|" if mark in last_line), ",")
    rows: list[list[float]] = []
    for number, cells in read_lines(text, delimiter, source):
        if rows or any(cell and is_number(cell) for cell in cells):
            where = f"{source}, line {number},"
            rows.append([to_number(cell, where) for cell in cells])
            if len(rows[-1]) != len(rows[0]) or not np.isfinite(rows[-1]).all():
                raise UserError(f"{where} must have {len(rows[0])} finite numbers. Correct it.")
    if len(rows) < 2 or len(rows[0]) < 2:
        raise UserError(f"{source} must be a CSV with two or more rows and columns of numbers.")
    return np.array(rows)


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
