"""From what `--data` names to rows: a file each, with whatever is known about it."""

import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import column_key, find_column
from common.data.layout.assembly import lay_out, lay_out_dataset
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import Kind, Row, Splits, columns_of, files_of_kind
from common.data.sources.opening import open_source
from common.data.tables.labels import LABEL_COLUMNS
from common.data.tables.spellings import tidy_names
from common.settings.config import Config

Part = TypeVar("Part")


def read_source(source: str, kind: Kind, reading: Reading, target: Target | None = None) -> Splits:
    """Return the rows of each split. Data without splits is all `train`."""
    target = target or Target()

    def read() -> Splits:
        opened = open_source(source, kind, reading)
        if opened.dataset:
            return lay_out_dataset(opened.dataset, source, target, reading)
        wanted = files_of_kind(opened.path, opened.files, kind, reading)
        return lay_out(opened, wanted, target, reading)

    return reading.once(("rows", source, kind.name, repr(target)), read)


def read_splits(
    config: Config, read: Callable[[str], Mapping[str, Part]], demo: Callable[[], Part]
) -> dict[str, Part]:
    """Find `train`, and any `val` and `test`. A flag goes before a split found in --data."""
    found = _read_training(config, read) if config.data else {"train": demo()}
    parts = {"train": choose_split(found, "train", config.data or "")}
    for split, source in (("val", config.val_data), ("test", config.test_data)):
        if split == "val" and config.fold is not None:
            if source:
                raise UserError("A fold is validated on a part of --data. Leave out --val-data.")
            if split in found and len(found) > 1:
                notice(
                    "The data's own validation split is left out. The folds part its train split."
                )
        elif source:
            parts[split] = choose_split(read(source), split, source)
        elif split in found and len(found) > 1 and (split == "test" or config.val_fraction != 0):
            parts[split] = found[split]
    return parts


def _read_training(config: Config, read: Callable[[str], Mapping[str, Part]]) -> Mapping[str, Part]:
    """Read every `--data`, and join their splits. An example's name then starts with its source."""
    sources = each_source(config.data_sources)
    if len(sources) == 1:
        return read(sources[0][0])
    joined: dict[str, Any] = {}
    for source, prefix in sources:
        splits: Mapping[str, Any] = read(source)
        for name, part in splits.items():
            split = name if len(splits) > 1 else "train"
            if not isinstance(part, np.ndarray):
                prefixed = (_with_prefix(example, prefix) for example in part)
                joined[split] = type(part)([*joined.get(split, ()), *prefixed])
            elif (earlier := joined.get(split, part[:0])).shape[1:] == part.shape[1:]:
                joined[split] = np.concatenate([earlier, part])
            else:
                raise UserError(f"{source} must have {earlier.shape[1]} columns, as the first.")
    return joined


def _with_prefix(example: Any, prefix: str) -> Any:
    if isinstance(example, Row):
        return replace(example, file=_with_prefix(example.file, prefix))
    return example if isinstance(example, str) else replace(example, name=prefix + example.name)


def training_rows(config: Config, kind: Kind, reading: Reading, target: Target) -> list[Row]:
    """Return the rows that `--data` gives for training, for a look at them."""
    splits = _read_training(config, lambda source: read_source(source, kind, reading, target))
    return choose_split(splits, "train", config.data or "")


def row_names(
    rows: Sequence[Row],
    named: str | None,
    reading: Reading,
    default_columns: Sequence[str] = LABEL_COLUMNS,
    flag: str = "--label-column",
) -> list[str]:
    """Return each row's class or speaker: from the named or a usual column, or from its folder."""
    choose_column(columns_of(rows), flag, named, ())
    wanted = [column_key(named)] if named else default_columns
    cells = (row.columns.get(find_column(row.columns, wanted) or " ", row.folder) for row in rows)
    return tidy_names([sys.intern(unicodedata.normalize("NFC", str(c))) for c in cells], reading)


def all_rows(splits: Splits) -> list[Row]:
    """Join the rows of every split, in the order of the data's own table where it has one."""
    return [row for rows in splits.values() for row in sorted(rows, key=lambda row: row.place)]


def choose_column(
    columns: Sequence[str], flag: str, named: str | None, default_columns: Sequence[str]
) -> str | None:
    """Return the column that `flag` names, which must exist, else the first of the usual ones."""
    if named and column_key(named) not in columns:
        there = f"It has {first_few(columns, 10)}." if columns else "No table names its files."
        raise UserError(f"{flag} cannot be {named}: the data has no such column. {there}")
    return column_key(named) if named else find_column(columns, default_columns)


def choose_split(splits: Mapping[str, Part], wanted: str, source: str) -> Part:
    """Return the split of that name, or the only one."""
    if wanted in splits:
        return splits[wanted]
    if len(splits) == 1:
        return next(iter(splits.values()))
    raise UserError(
        f"{source} has no {wanted} split, only {first_few(list(splits))}. Point to one."
    )


def each_source(sources: str | Sequence[str]) -> list[tuple[str, str]]:
    """Pair each value of a flag that may be repeated with what goes before its examples' names."""
    names = [sources] if isinstance(sources, str) else list(dict.fromkeys(sources))
    return [(name, f"{name}: " if len(names) > 1 else "") for name in names]
