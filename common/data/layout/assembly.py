"""From a data set's files to rows in splits, by its pattern, its tables and its folders.

For a file's label, `--pattern` goes before a table, and a table before the folders. For its split,
`--pattern` goes before a column, that before a list's name, and that before the folders.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.files.listing import File, normalise_path
from common.data.layout.annotations import add_sidecars, add_tracks, read_tables
from common.data.layout.folders import Folders, Pattern, Place, are_parts, folders_of, read_folders
from common.data.layout.label_files import check_unread_labels, read_tracks
from common.data.layout.table_labels import FileRecord, name_target, plural, read_splits_of
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import PATTERN_GROUP, Row, Source, Splits, file_columns
from common.data.splits.names import default_group_column, settle_dev, split_folders, split_of_name
from common.data.tables.corrections import is_audit_table

# Warning where a data set's folders could mean something else than they were taken for.


def warn_of_other_readings(
    places: Mapping[Folders, Place], homes: Mapping[str, Folders], target: Target, reading: Reading
) -> None:
    """Warn of deeper folders, of folds, and of classes that are named like splits."""
    field = "{speaker}" if target.noun == "speaker" else "{label}"
    nouns = plural(target.noun).lower()
    training = {f: place for f, place in places.items() if place.split in ("", "train", "dev")}
    classes = sorted({place.label for place in training.values()} - {""})

    if not classes:
        last = sorted({folders[-1] for folders in training if folders})
        if are_parts(last):
            reading.report.doubts.append(
                f"The folders {first_few(last, 3)} look like folds or shards, and not like "
                f"{nouns}. Name the table of labels with --table. If they are, say so:"
                + reading.advice("--pattern", f"{field}/*")
            )
        return
    if alike := sorted(split_folders(classes)):
        notice(
            f"Warning: the folders {first_few(alike)} are taken for {nouns}, though they are named "
            "like splits. If they are splits, say so:" + reading.advice("--pattern", "{split}/**")
        )
    labelled = {folders: place.depth for folders, place in training.items() if place.label}
    deeper = {folders[i : i + 2] for folders, i in labelled.items()}
    has_sub_folders = all(len(folders) > i + 1 for folders, i in labelled.items())
    if not has_sub_folders or len(deeper) == len(classes):
        return
    if all(
        path.rpartition("/")[2].startswith(places[folders].label)
        for path, folders in homes.items()
        if folders in labelled
    ):
        return  # the files' own names confirm it
    names = Counter(
        path.rpartition("/")[2] for path, folders in homes.items() if folders in labelled
    )
    if all(
        count == len(labelled) and not re.search(r"\d\.", name) for name, count in names.items()
    ):
        return  # each of those folders is one export of an app
    depths = {len(folders) - i - 2 for folders, i in labelled.items()}
    if len(depths) > 1:
        return
    rest = "*/" * depths.pop() + "*"
    notice(
        f"Warning: the {len(classes):,} {nouns} are the folders {first_few(classes, 3)}, but each "
        f"holds further folders. If those are the {nouns}, take the first line for "
        f"{len(deeper):,}, or the second for {len({pair[1] for pair in deeper}):,} by their own "
        f"names:"
        + reading.advice("--pattern", f"{field}/{field}/{rest}")
        + reading.advice("--pattern", f"*/{field}/{rest}")
    )


# From a data set's files to rows in splits, by its pattern, its tables and its folders.

MAIN_SPLITS = ("train", "val", "test")


def lay_out(source: Source, wanted: Sequence[File], target: Target, reading: Reading) -> Splits:
    """Return the rows of each split. `wanted` are those files of the source that are examples."""
    files = {normalise_path(file.name): file for file in wanted}
    homes = {path: folders_of(path) for path in files}
    counts = Counter(homes.values())

    def places_given(has_labels: bool) -> dict[Folders, Place]:
        return read_folders(
            counts,
            reading.report.known_classes,
            target.noun == "class" and target.is_needed,
            has_labels,
        )

    places = places_given(has_labels=False)
    classes = {place.label for place in places.values()} - {""}
    if target.noun == "caption" or len(classes) < 2:
        classes = set()
    tracks = read_tracks(source.files, files, target, reading) if target.takes_segments else {}
    taken = {file.where for track in tracks.values() for file in track.files}
    rest = replace(source, files=[file for file in source.files if file.where not in taken])
    entries, own_split = read_tables(rest, files, target, reading, classes)
    add_tracks(tracks, entries, target, reading)
    _check_unread_labels(rest, entries, bool(tracks), target, reading)
    add_sidecars(source, files, entries, target, reading, classes)
    has_labels = any(_has_target(entry.cells, target) for entry in entries.values())
    if has_labels:
        is_partial = 2 * len(entries) < len(homes) and not (tracks and reading.checks_labels)
        places = _beside_table(places_given(has_labels=True), homes, entries, target, is_partial)
    matches = _read_pattern(files, reading)
    if matches is None:
        _describe_folders(places, homes, entries, target, reading)
        if target.noun == "class" and target.is_needed:
            places = _without_underscored(places)

    rows: list[tuple[str, Row]] = []
    for path, file in files.items():
        entry = entries.get(path)
        place = places[homes[path]]
        fields = {} if matches is None else matches.get(path)
        if fields is None or (source.is_table and not entry):
            reading.report.ignored[file.where] = (
                "files that the pattern does not fit"
                if fields is None
                else "files that the table does not name"
            )
            continue
        split = (entry.split if entry else "") or place.split
        if "split" in fields:
            split = split_of_name(fields["split"]) or fields["split"]
        rows.append((split, _row(file, entry, place, fields, len(entries), target)))
    splits = _sort_into_splits(
        rows, own_split, is_listed=any(entry.split == "train" for entry in entries.values())
    )
    for split_rows in splits.values():
        bare = [row.file.name for row in split_rows if not row.columns]
        if has_labels and 0 < len(bare) < len(split_rows) and target.noun != "caption":
            notice(f"{len(bare):,} files have no row in a table: {first_few(bare)}.")
    return finish_splits(splits, target, reading)


def _check_unread_labels(
    source: Source,
    entries: Mapping[str, FileRecord],
    has_tracks: bool,
    target: Target,
    reading: Reading,
) -> None:
    options = reading.options
    if not (reading.checks_labels and reading.is_training and target.is_needed):
        return
    is_told = bool(options.table or (options.pattern and Pattern(options.pattern).gives("label")))
    has_labels = is_told or any(_has_target(entry.cells, target) for entry in entries.values())
    unread = [file for file in source.files if file.where in reading.report.ignored]
    if not reading.report.doubts:  # which name a table that lacks only a flag
        check_unread_labels(unread, target, reading, has_labels, has_tracks)


def _row(
    file: File,
    entry: FileRecord | None,
    place: Place,
    fields: Mapping[str, str],
    last: int,
    target: Target,
) -> Row:
    cells = dict(entry.cells) if entry else {}
    label = place.label
    first, second = ("speaker", "label") if target.noun == "speaker" else ("label", "speaker")
    if given := fields.get(first) or fields.get(second):
        label = given
        if target.noun != "caption" and not is_audit_table(cells):
            for column in target.columns_in(list(cells)):
                del cells[column]
    if "group" in fields:
        cells[PATTERN_GROUP] = fields["group"]
    if entry is None:
        return Row(file, cells, label, last)
    return Row(file, cells, label, entry.place, entry.name, entry.more_cells)


def _has_target(cells: Mapping[str, str], target: Target) -> bool:
    return any(cells[column] for column in target.columns_in(list(cells)))


def _beside_table(
    places: dict[Folders, Place],
    homes: Mapping[str, Folders],
    entries: Mapping[str, FileRecord],
    target: Target,
    is_partial: bool,
) -> dict[Folders, Place]:
    """Keep the folders as labels of files without a row, unless a whole table disagrees."""
    columns = target.columns_in(list(next(iter(entries.values())).cells))[:1]
    agreeing = sum(
        any(entry.cells.get(column) == places[homes[path]].label for column in columns)
        for path, entry in entries.items()
    )
    if 2 * agreeing >= len(entries) or is_partial:
        return places
    return {folders: Place(place.split) for folders, place in places.items()}


def _without_underscored(places: dict[Folders, Place]) -> dict[Folders, Place]:
    """Set aside a folder such as `_background_noise_`, whose name says that it is no class."""
    marked = {place.label for place in places.values() if re.fullmatch(r"_.+_", place.label)}
    if 2 * len(marked) >= len({place.label for place in places.values()}):
        return places
    return {
        f: Place(place.label) if place.label in marked else place for f, place in places.items()
    }


def _read_pattern(files: Mapping[str, File], reading: Reading) -> dict[str, dict[str, str]] | None:
    """Return the fields of each path that `--pattern` fits, or None where it does not apply."""
    if not reading.options.pattern:
        return None
    pattern = Pattern(reading.options.pattern)
    matches = {path: found for path in files if (found := pattern.read(path)) is not None}
    if "pattern" in reading.inherited:
        return matches if len(matches) == len(files) else None
    if not matches and "pattern" in reading.report.used:
        return None  # it is for the training data, and this is laid out otherwise
    if not matches:
        raise UserError(f"--pattern {pattern.text} fits no file, such as {next(iter(files))}.")
    reading.report.used.add("pattern")
    for name in dict.fromkeys(chain.from_iterable(matches.values())):
        values = list(dict.fromkeys(found[name] for found in matches.values()))
        reading.note(f"{name.capitalize()}s: by --pattern ({first_few(values, 3)}).")
    return matches


def _describe_folders(
    places: Mapping[Folders, Place],
    homes: Mapping[str, Folders],
    entries: Mapping[str, FileRecord],
    target: Target,
    reading: Reading,
) -> None:
    """Say what the folders gave, and warn where they could be read another way."""
    if any(place.split for place in places.values()):
        names = {
            part
            for f, place in places.items()
            if place.split
            for part in f[: place.depth if place.depth > 0 else None]
            if split_of_name(part)
        }
        reading.note(f"Splits: the folders {first_few(sorted(names))}.")
    from_table = any(_has_target(entry.cells, target) for entry in entries.values())
    if from_table or target.noun == "caption":
        return
    labelled = {folders: place for folders, place in places.items() if place.label}
    if classes := sorted({place.label for place in labelled.values()}):
        reading.note(f"{plural(target.noun)}: the folders {first_few(classes, 3)}.")
    if reading.is_training and (target.is_needed or target.noun == "speaker"):
        warn_of_other_readings(places, homes, target, reading)


def _sort_into_splits(rows: Sequence[tuple[str, Row]], own_split: str, is_listed: bool) -> Splits:
    """A file of no split is for training, unless others are said to be: then it is a side part."""
    names = {split for split, _ in rows}
    rest = own_split or "train"
    if "train" in names or (
        "dev" in names and settle_dev(names - {""}) == "train" and not own_split
    ):
        rest = "in no list" if is_listed else "outside the splits"
    dev = settle_dev({name or rest for name in names})
    splits: Splits = {}
    for split, row in rows:
        name = split or rest
        splits.setdefault(dev if name == "dev" else name, []).append(row)
    if not splits:
        raise UserError("The table names no file of the data. Check --table and --file-column.")
    return splits


def finish_splits(splits: Splits, target: Target, reading: Reading) -> Splits:
    """Note classes and groups. For training, leave out the parts that it has no use for."""
    splits = _with_groups(splits, target, reading)
    if not reading.is_training:
        return splits

    def is_labelled(row: Row) -> bool:
        return _has_target(row.columns, target) or (target.noun != "caption" and bool(row.folder))

    first = "train" if "train" in splits else next(iter(splits))
    if reading.report.doubts and not any(map(is_labelled, splits[first])):
        if target.is_needed:
            raise UserError(reading.report.doubts[0])
        notice(f"Warning: {reading.report.doubts[0]}")
    reading.report.doubts.clear()
    reading.report.known_classes |= {row.folder for row in splits[first]} - {""}
    kept = {}
    for name, rows in splits.items():
        names = first_few([row.file.name for row in rows], 2)
        if name != first and name not in MAIN_SPLITS:
            notice(
                f"Left out {len(rows):,} files that are no part of train, val or test ({name}): "
                f"{names}."
            )
        elif name != first and target.is_needed and not any(map(is_labelled, rows)):
            notice(
                f"Left out the {name} split, whose {len(rows):,} files have no {target.noun}: "
                f"{names}."
            )
        else:
            kept[name] = rows
    return kept


def _with_groups(splits: Splits, target: Target, reading: Reading) -> Splits:
    """Give each row its group: by `--group-column`, by `--pattern`, or by a usual column."""
    cells = [row.columns for rows in splits.values() for row in rows]
    columns = list(dict.fromkeys(chain.from_iterable(cells)))
    column: str | None = column_key(reading.options.group_column or PATTERN_GROUP)
    if column and column in columns:
        reading.report.used.add("group_column")
        reading.report.group_name = column
    else:
        free = set(columns) - set(target.columns_in(columns))
        column = default_group_column(
            reading, free, lambda name: (cell.get(name) for cell in cells)
        )
    if not column:
        return splits
    return {
        name: [replace(row, group=row.columns.get(column, "")) for row in rows]
        for name, rows in splits.items()
    }


def lay_out_dataset(splits: Splits, source: str, target: Target, reading: Reading) -> Splits:
    """Find the target and any column of splits in the rows of a Hugging Face dataset."""
    result: Splits = {}
    for name, rows in splits.items():
        cells = [dict(row.columns) for row in rows]
        name_target(cells, file_columns(reading), target, reading, (), source)
        row_splits = read_splits_of(cells, (), target, reading, source) if name == "train" else []
        for number, row in enumerate(rows):
            split = (row_splits[number] if row_splits else "") or name
            result.setdefault("val" if split == "dev" else split, []).append(
                replace(row, columns=cells[number])
            )
    if len(splits) > 1:
        reading.note(f"Splits: those of {source} ({first_few(list(splits))}).")
    return finish_splits(result, target, reading)
