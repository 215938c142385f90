"""The classifier's training, validation and test data."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from common.core.batches import shard
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.evaluation import MIN_TO_CHOOSE_BY
from common.core.storage import expand_home
from common.data.cells import is_number, label_key, to_number
from common.data.examples import Example, ExampleSet
from common.data.files.listing import local_file
from common.data.layout.segments import BACKGROUND
from common.data.load import DataSplits, load_splits
from common.data.reader_options import ReaderOptions
from common.data.reading import Listing, Reading
from common.data.sources.rows_by_split import read_splits
from common.data.splits.copies import first_alike, united
from common.data.splits.holding_out import default_val_fraction, hold_out, hold_out_groups
from common.data.splits.names import are_groups
from common.data.splits.related import near_copy_families
from common.data.tables.corrections import (
    SOURCE,
    SUGGEST_COLUMNS,
    VOTES,
    is_audit_table,
    read_correction,
)
from common.data.tables.formats import Table, read_any_table
from common.data.tables.labels import Label, NoWeight, are_measurements
from common.encoding.modality import Modality
from common.methods.classifier.class_names import read_classes
from common.methods.classifier.labels import (
    LabelScheme,
    are_mostly_different,
    lie_in_folders,
    tidied,
)
from common.methods.classifier.normal_labels import Normal
from common.methods.classifier.options import make_reader_options
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.targets import Regression, scheme_of
from common.models.exported import read_known_format
from common.series.demo import generated_traces
from common.settings.config import Config
from common.vision.backbones import run_model

# `audit`'s table as the labels of series, whose names are not those of files.


def take_corrections(reading: Reading) -> Table | None:
    """Return `--table` if `audit` or `suggest` wrote it, and keep it from the other readers."""

    def take() -> Table | None:
        path = expand_home(reading.options.table or "")
        if not path.is_file():
            return None
        table = read_any_table(local_file(path, path.name), reading.options, lambda _: False)
        columns = set(table.columns)
        if not (is_audit_table(columns) or columns >= set(SUGGEST_COLUMNS)):
            return None
        if "label" not in columns:
            raise UserError(f"{table.file.where} is from `audit`, but has lost its column label.")
        reading.report.has_corrections = True
        reading.report.used.add("table")
        return table

    return reading.once("corrections", take)


def corrected(
    parts: Mapping[str, ExampleSet], flagged: Collection[str], table: Table, options: ReaderOptions
) -> dict[str, ExampleSet]:
    """Give each example the label of its row. One without a row has no label.

    The splits in `flagged` have a flag of their own. They keep their labels if they have no rows.
    """
    reading = options.reading
    reading.note(f"Labels: the column label of {table.file.where}.")
    reading.report.has_labellers |= VOTES in table.columns
    if "group" in table.columns:
        reading.report.group_name = reading.report.group_name or "group"
    result = dict(parts)
    for split in flagged:
        if rows := [row for row in table.rows if row.get(SOURCE) == f"{split}-data"]:
            result |= _with_rows({split: parts[split]}, rows, table.file.where)
    rows = [row for row in table.rows if not row.get(SOURCE)]
    from_data = {split: examples for split, examples in parts.items() if split not in flagged}
    return result | _with_rows(from_data, rows, table.file.where)


def _with_rows(
    parts: Mapping[str, ExampleSet], rows: Sequence[Mapping[str, str]], where: str
) -> dict[str, ExampleSet]:
    names_splits = all(row.get("split") in parts for row in rows)

    def place(split: str, name: str, start: str) -> tuple[str, str, str]:
        """Spell a number in one way, since a spreadsheet saves 1.50 as 1.5 or 1,5."""
        if start and is_number(start):
            start = f"{to_number(start, name):.15g}"
        return name, start, split if names_splits else ""

    def place_of(split: str, example: Example) -> tuple[str, str, str]:
        return place(split, example.name, example.window.start if example.window else "")

    row_at = {place(r.get("split", ""), r.get("name", ""), r.get("start", "")): r for r in rows}
    places = [place_of(split, example) for split, examples in parts.items() for example in examples]
    if len(set(places)) < len(places) or len(row_at) < len(rows):
        raise UserError(f"Several examples, or rows of {where}, have one name. Give each its own.")
    if lost := [" from ".join(filter(None, key[:2])) for key in row_at.keys() - set(places)]:
        raise UserError(
            f"{where} names examples that the data does not have: "
            f"{first_few(sorted(lost))}. Give the data and the flags that `audit` had."
        )

    def relabelled(split: str, example: Example) -> Example:
        row = row_at.get(place_of(split, example), {})
        example = example.corrected(read_correction(row, example.label))
        return replace(example, group=example.group or row.get("group", ""))

    return {
        split: ExampleSet(relabelled(split, example) for example in examples)
        for split, examples in parts.items()
    }


# The classifier's training, validation and test data.

MIN_TO_LEAVE_OUT = 4
SEGMENTS = 20
WELL_LABELLED = 0.9


def read_labelled(
    config: InputSettings, modality: Modality, reading: Reading
) -> tuple[dict[str, ExampleSet], LabelScheme]:
    """Read the splits, and find out whether their labels are classes or numbers."""
    options = make_reader_options(config, reading)
    may_guess = config.labels == "auto"
    try:
        parts = read_parts(config, modality, options)
    except NoWeight:
        if not may_guess:
            raise
        parts = read_parts(config, modality, replace(options, are_numbers=True))
        if not are_measurements(example.label for example in parts["train"]):
            raise
    if config.background and not any(BACKGROUND in example.label for example in parts["train"]):
        raise UserError(
            "--background has no effect: no recording has unlabelled segments beside labelled "
            "ones. Leave it out."
        )
    if config.classes or config.teacher:
        parts["train"] = _without_other_folders(parts["train"], config, reading)
    parts = _with_groups_settled(parts, reading)
    if config.labels == "normal":
        source = config.data_sources[0] if config.data else ""
        normal = Normal.of(parts["train"], source, reading.report.label_name)
        return parts | {"train": normal.normal_ones(parts["train"])}, normal
    return parts, reading.once("label scheme", lambda: _scheme_for(config, parts["train"], reading))


def _with_groups_settled(parts: dict[str, ExampleSet], reading: Reading) -> dict[str, ExampleSet]:
    """Forget a usual column that holds no groups. Where it is empty, an example stands alone."""
    train = parts["train"]
    if not reading.report.group_name or reading.options.group_column or train[0].window:
        return parts
    is_kept = are_groups(reading, [i.group for i in train], [_main_classes(i.label) for i in train])
    settled = (replace(i, group=(i.group or i.digest) if is_kept else "") for i in train)
    return parts | {"train": ExampleSet(settled)}


def teacher_scheme(config: InputSettings) -> LabelScheme:
    """Return the classes of `--teacher`, which its student takes over."""
    folder = run_model(config.teacher or "", "--teacher")
    about = (
        read_known_format(folder / "model.json", f"--teacher {config.teacher}") if folder else {}
    )
    assets = about.get("assets", {})
    scheme = scheme_of(assets) if "classes" in assets else None
    if not scheme or scheme.mode in ("regression", "normal") or assets.get("modality") != "images":
        raise UserError(f"--teacher {config.teacher} must be a run that sorts images into classes.")
    return replace(scheme, are_votes=False)


def named_classes(config: InputSettings, reading: Reading) -> dict[str, str]:
    """Return the classes of `--teacher` or of `--classes`, with any descriptions."""
    if config.teacher:
        return dict.fromkeys(teacher_scheme(config).classes, "")
    return read_classes(config.classes, reading) if config.classes else {}


def _without_other_folders(
    train: ExampleSet, config: InputSettings, reading: Reading
) -> ExampleSet:
    """Take a pool's folders for no labels, if none of them is one of the named classes."""
    named = set(map(label_key, named_classes(config, reading)))
    found = sorted({name for example in train for name in example.label if name})
    if not found or named.intersection(map(label_key, found)):
        return train
    is_from_folders = all(example.label.keys() <= set(example.name.split("/")) for example in train)
    if not is_from_folders or len(found) == len(named):
        remedy = "Write each line as `label: description`"
        if config.teacher:
            remedy = "Give data of the teacher's classes"
        source = "--teacher" if config.teacher else "--classes"
        raise UserError(f"The labels {first_few(found, 3)} are no classes of {source}. {remedy}.")
    notice(f"The folders {first_few(found, 3)} are none of the classes, so they are no labels.")
    return ExampleSet(replace(example, label={}) for example in train)


def lacks_labels(config: InputSettings, labels: Sequence[Label], reading: Reading) -> bool:
    """Whether the names of `--classes` must stand in for labels.

    They must where most pictures have no label, and many classes have fewer than two.
    """
    if not config.classes or config.teacher:
        return False
    sizes = Counter(label_key(name) for label in labels for name in label)
    named = set(map(label_key, named_classes(config, reading)))
    if named.isdisjoint(sizes):
        return True
    is_pool = 2 * sum(map(bool, labels)) < len(labels) and all(len(label) < 2 for label in labels)
    return is_pool and sum(sizes[key] > 1 for key in named) < WELL_LABELLED * len(named)


def _scheme_for(config: InputSettings, train: ExampleSet, reading: Reading) -> LabelScheme:
    """Find the classes in the labels, and add those of `--classes` that have no example."""
    if config.teacher:
        return teacher_scheme(config)
    named = named_classes(config, reading)
    if lacks_labels(config, [example.label for example in train], reading):
        scheme = LabelScheme(list(named), "hard")
        return replace(scheme, classes=[*named, *scheme.unseen(scheme.spelled(train))])
    scheme = _scheme_of_labels(config, train, reading)
    if named and scheme.mode == "regression":
        raise UserError("--classes has no effect, since these labels are numbers. Leave it out.")
    found = set(map(label_key, scheme.classes))
    if absent := [name for name in named if label_key(name) not in found]:
        notice(f"These classes have no example, and are known by name alone: {first_few(absent)}.")
    return replace(scheme, classes=[*scheme.classes, *absent]) if absent else scheme


def _scheme_of_labels(config: InputSettings, train: ExampleSet, reading: Reading) -> LabelScheme:
    labels = tidied([example.label for example in train], Reading(tidies_labels=config.tidy_labels))
    are_numbers = are_measurements(labels) or (
        config.tidy_labels and are_mostly_different(labels, reading) and not lie_in_folders(train)
    )
    if config.labels == "regression" or (
        config.labels == "auto" and are_numbers and not reading.report.has_labellers
    ):
        return Regression.of(train)
    return LabelScheme.choose(train, config.labels, reading, "," in config.label_separators)


def read_parts(config: Config, modality: Modality, options: ReaderOptions) -> dict[str, ExampleSet]:
    """Read `train`, and any `val` and `test` that the user has."""

    def read(source: str) -> dict[str, ExampleSet]:
        grouped = options if source in config.data_sources else replace(options, group_column=None)
        return modality.read(source, grouped)

    corrections = None if modality.names_are_files else take_corrections(options.reading)
    parts = read_splits(config, read, generated_traces)
    if corrections:
        flagged = [split for split in ("val", "test") if getattr(config, f"{split}_data")]
        parts = corrected(parts, flagged, corrections, options)
    return parts


def load_labelled(
    config: Config,
    modality: Modality,
    parts: dict[str, ExampleSet],
    scheme: LabelScheme,
    reading: Reading,
    may_leave_one_out: bool = False,
    keeps_pool: bool = False,
) -> DataSplits[ExampleSet]:
    """Keep the examples that have a label, and hold out some of each class where need be.

    With `may_leave_one_out`, nothing is held out unasked if the model can estimate its own error.
    With `keeps_pool`, none is, and the training examples need no label.
    """
    groups = [example.group for example in parts["train"]]
    is_named = bool(config.group_column or config.pattern)
    by_group = bool(parts["train"][0].window or config.group_column) or (
        any(groups) and (is_named or len(set(groups)) < len(groups))
    )

    has_groups = len(set(groups)) > 1 and bool(reading.report.group_name)

    def decode(examples: ExampleSet, name: str) -> ExampleSet:
        if keeps_pool and name == "train":
            return scheme.spelled(examples)
        usable = scheme.usable(examples, f"the {name} examples")
        return with_window_groups(usable) if name == "train" else usable

    def hold_out_examples(examples: ExampleSet) -> tuple[list[int], list[int]]:
        if keeps_pool:
            return list(range(len(examples))), []
        fraction = config.val_fraction
        is_cut = bool(examples[0].window)
        validates_itself = scheme.mode == "normal" or (
            may_leave_one_out and can_leave_one_out(examples, scheme)
        )
        if fraction is None and (validates_itself or has_one_of_each_class(examples, scheme)):
            fraction = 0.0
        elif fraction is None and is_cut and not _spans_groups(examples, scheme):
            notice("A class lies in one recording or segment alone, so nothing is held out.")
            fraction = 0.0
        elif fraction is None:
            fraction = default_val_fraction(len(examples), "examples", "test" in parts)
        kept, held = _split_indices(examples, scheme, fraction, config.seed_of_split, by_group)
        if by_group and fraction and not held:
            problem = "No group can be held out without taking a whole class from training."
            if config.val_fraction:
                raise UserError(f"{problem} Add groups, or use --val-fraction 0.")
            notice(f"{problem} So nothing is validated.")
        return without_overlaps(examples, kept, held) if is_cut else kept, held

    def describe(examples: ExampleSet, is_demo: bool) -> Listing:
        has_classes = scheme.mode != "regression"
        return Listing(
            summary=f"{len(examples):,} examples" + (" of generated traces" if is_demo else ""),
            names=[example.title for example in examples],
            digests=[example.digest for example in examples],
            classes=[_main_classes(example.label) for example in examples] if has_classes else (),
            sizes=partial(modality.sizes, examples),
            groups=[example.group for example in examples] if has_groups else (),
            values=None if examples[0].window else lambda i: examples[i].values,
        )

    data = load_splits(
        config,
        parts,
        reading,
        decode=decode,
        hold_out=hold_out_examples,
        take=ExampleSet.take,
        describe=describe,
        holds_out="groups" if by_group else "examples",
    )
    if data.test and scheme.mode == "regression":  # whose listing holds no labels
        data.reading.report.test_fingerprint = data.test.fingerprint()
    if data.val and len(data.val) < MIN_TO_CHOOSE_BY and not may_leave_one_out:
        notice("That is too few to choose a checkpoint by, so the last weights are exported.")
    return data


def with_window_groups(examples: ExampleSet) -> ExampleSet:
    """Give windows their subject or recording as a group, or a segment of the only recording."""
    windows = [example.window for example in examples if example.window]
    if len(windows) < len(examples):
        return examples
    if len({example.group for example in examples}) > 1:
        return examples
    if len({window.recording for window in windows}) > 1:
        return ExampleSet(replace(example, group=example.name) for example in examples)
    runs = [run for i in range(SEGMENTS) if (run := shard(len(examples), SEGMENTS, i))]
    return ExampleSet(
        replace(examples[i], group=f"{windows[run[0]].start} to {windows[run[-1]].end}")
        for run in runs
        for i in run
    )


def _is_one_recording(examples: ExampleSet) -> bool:
    return len({example.window.recording for example in examples if example.window}) == 1


def _spans_groups(examples: ExampleSet, scheme: LabelScheme) -> bool:
    """Whether every class is left when any one group is taken away."""
    strata = [0] * len(examples) if scheme.mode == "regression" else scheme.strata(examples)
    groups = Counter(
        stratum for stratum, _ in set(zip(strata, (i.group for i in examples), strict=True))
    )
    return min(groups.values()) > 1


def can_leave_one_out(examples: ExampleSet, scheme: LabelScheme) -> bool:
    """Whether leaving out each of `leave_out_folds` is a fair estimate for new data."""
    if (
        _is_one_recording(examples)
        or len({example.digest for example in examples}) < MIN_TO_LEAVE_OUT
    ):
        return False
    return not any(example.group for example in examples) or _spans_groups(examples, scheme)


def has_one_of_each_class(examples: ExampleSet, scheme: LabelScheme) -> bool:
    """Whether most examples are alone in their class, as in a catalogue."""
    if scheme.mode != "hard" or 4 * len(scheme.classes) < len(examples):
        return False
    distinct = set(
        zip(scheme.strata(examples), (example.digest for example in examples), strict=True)
    )
    sizes = Counter(stratum for stratum, _ in distinct)
    return 2 * sum(size == 1 for size in sizes.values()) > len(distinct)


def leave_out_folds(examples: ExampleSet, scheme: LabelScheme, config: Config | None) -> np.ndarray:
    """Number what is left out together: an example, its group, and all their near-copies.

    Without the run's `config`, near-copies are not looked for.
    """
    places = sorted((i.window.places.start, i.window.places.stop) for i in examples if i.window)
    overlap = any(later[0] < earlier[1] for earlier, later in pairwise(places))
    is_tied = overlap or not _is_one_recording(examples)
    digests = [example.digest for example in examples]
    families = first_alike(digests)
    if config and config.group_related and not places:
        labels = [] if scheme.mode == "regression" else [(i,) for i in scheme.strata(examples)]
        families = families_of_items(examples, labels, config)
    if not (
        is_tied and all(example.group for example in examples) and _spans_groups(examples, scheme)
    ):
        return families
    groups = first_alike(example.group for example in examples)
    is_blank = np.array([not np.ptp(example.values, axis=0).any() for example in examples])
    joined = united(groups, np.where(is_blank, groups, families))  # all groups may have blanks
    return joined if joined.any() else groups


def families_of_items(
    examples: Sequence[Example], labels: Sequence[Hashable], config: Config
) -> np.ndarray:
    """Return for each example the first of its copies and near-copies."""
    digests = [example.digest for example in examples]
    names = [example.name for example in examples]
    return near_copy_families(
        digests, lambda index: examples[index].values, labels, names, config.augmented_copies
    )


def without_overlaps(examples: ExampleSet, kept: list[int], held: list[int]) -> list[int]:
    """Drop the training windows that share a row with a held-out one."""
    rows: dict[str, set[int]] = defaultdict(set)
    for taken in filter(None, (examples[i].window for i in held)):
        rows[taken.recording].update(taken.places)
    return [
        i
        for i in kept
        if not (window := examples[i].window) or rows[window.recording].isdisjoint(window.places)
    ]


def _main_classes(label: Label) -> list[str]:
    limit = max(label.values(), default=0)
    return [name for name, weight in label.items() if 0 < weight == limit]


def _split_indices(
    whole: ExampleSet, scheme: LabelScheme, fraction: float, seed: int, by_group: bool
) -> tuple[list[int], list[int]]:
    labels = scheme.strata(whole)
    if by_group and scheme.mode == "regression":  # whose deciles need not all stay in training
        labels = [0] * len(whole)
    if not by_group:
        kept, held = hold_out(labels, fraction, seed)
        train_counts = Counter(labels[i] for i in kept)
        back = {labels[i]: i for i in held if not train_counts[labels[i]]}.values()
        return sorted([*kept, *back]), sorted(set(held) - set(back))
    if bare := [example.name for example in whole if not example.group]:
        raise UserError(
            f"--group-column is empty for {first_few(bare)}. Give every example a group."
        )
    return hold_out_groups(labels, [example.group for example in whole], fraction, seed)
