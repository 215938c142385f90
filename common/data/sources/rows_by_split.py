"""From what `--data` names to rows: a file each, with whatever is known about it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import column_key, find_column
from common.data.layout.assembly import lay_out, lay_out_dataset
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import Kind, Row, Splits, files_of_kind
from common.data.sources.opening import open_source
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
    found = read(config.data) if config.data else {"train": demo()}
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


def all_rows(splits: Splits) -> list[Row]:
    """Join the rows of every split, in the order of the data's own table where it has one."""
    return [row for rows in splits.values() for row in sorted(rows, key=lambda row: row.place)]


def choose_column(
    columns: Sequence[str], flag: str, named: str | None, usual: Sequence[str]
) -> str | None:
    """Return the column that `flag` names, which must exist, else the first of the usual ones."""
    if named and column_key(named) not in columns:
        there = f"It has {first_few(columns, 10)}." if columns else "No table names its files."
        raise UserError(f"{flag} cannot be {named}: the data has no such column. {there}")
    return column_key(named) if named else find_column(columns, usual)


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
