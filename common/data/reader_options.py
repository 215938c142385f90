"""What the user has said about how files become examples: their labels, series and windows."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from common.core.errors import UserError, first_few
from common.data.cells import column_key, find_column
from common.data.layout.segments import Segment, seconds_of, span_of
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.rows import Row, columns_of
from common.data.splits.names import default_group_column
from common.data.tables.corrections import VOTES, is_audit_table, read_correction
from common.data.tables.labels import LABEL_COLUMNS, Label, LabelColumns
from common.data.tables.votes import NOT_AVAILABLE

DEFAULT_SEPARATORS = ";|,"
OPTIONS = {"--label-key": "label_column", "--group-column": "group_column"}


@dataclass(frozen=True)
class ReaderOptions:
    """How files become examples: the keys of labels and series, and what a trained model knows."""

    reading: Reading = field(repr=False)
    input_key: str | None = None
    label_key: str | None = None
    preferred_label_keys: Sequence[str] = ()
    """Names that the labels are looked for under before the usual ones."""
    needs_labels: bool = True
    group_column: str | None = None
    separators: str = DEFAULT_SEPARATORS
    channel_axis: str = "auto"
    classes: Sequence[str] = ()
    """A trained model's classes, if it has any."""
    is_trained: bool = False
    """Whether this reads for a trained model. A file then need not have the keys above."""
    required: Sequence[str] = ()
    """The keys that a file must have even so, because the command names them."""
    length: int | None = None
    """The length of the series that a trained model has seen, if they all had one."""
    are_numbers: bool = False
    """Whether the labels are measurements, which may be negative."""
    are_several: bool = False
    """Whether the user says that an example may have several classes."""
    rows: str = "auto"
    """Whether a row of a table is a whole series or one time step of it."""
    id_column: str | None = None
    time_column: str | None = None
    window: float | None = None
    stride: float | None = None
    """In rows of a series, or seconds of a sound."""
    channels: int | None = None
    channel_names: Sequence[str] = ()
    period: float | None = None
    """The time between two rows. Like the channels, it is known once training data is read."""
    clock: str = ""
    """The training data's column of time."""
    offsets: Sequence[float] = ()
    """What is taken from each channel, where its level leaves float32 no room for its signal."""
    resamples: bool = True
    """Whether training data is brought to one period. A trained model's input always is."""
    columns: Mapping[str, Sequence[str]] | None = None
    """Where training's table had a row for each series: each channel's stem, and its columns."""
    keeps_order: bool = False
    """Whether the series come as one part, in the input's order, whatever splits it names."""
    keeps_recordings: bool = False
    """Whether each window holds on to the recording that it is cut from."""
    background: bool = False
    """Whether what lies between a recording's labelled segments is a class."""
    class_target: Target | None = field(default=None, repr=False)
    """Given where each example has at most one class, by its name, as in retrieval."""

    @property
    def about(self) -> dict[str, Any]:
        """All but the reading, as JSON values."""
        return {n: v for n, v in vars(self).items() if n not in ("reading", "class_target")}

    @property
    def is_gridded(self) -> bool:
        return self.resamples or self.is_trained

    @property
    def wanted_channels(self) -> Sequence[str]:
        """The channels that the model or the user names."""
        return self.channel_names or (self.input_key.split(",") if self.input_key else ())

    @property
    def certain_separators(self) -> str:
        """Those that always part names.

        The usual comma is left to `LabelScheme`, which sees all.
        """
        if self.are_numbers:
            return ""
        is_usual = self.separators == DEFAULT_SEPARATORS
        return self.separators.replace(",", "") if is_usual else self.separators

    @property
    def target(self) -> Target:
        return self.class_target or Target(
            usual=(*self.preferred_label_keys, *LABEL_COLUMNS),
            named=self.label_key,
            is_needed=self.needs_labels,
            may_be_number=True,
            are_several=self.are_several,
        )

    def label_columns(
        self,
        columns: Sequence[str],
        rows: Sequence[Mapping[str, Any]],
        default_keys: Sequence[str],
        where: str,
        is_whole: bool = True,
    ) -> LabelColumns:
        """Find the labels' columns. One of `usual` will do where nothing else is found.

        `is_whole` says that `rows` are all there are.
        """
        find = partial(
            LabelColumns,
            columns,
            separators=self.certain_separators,
            rows=rows,
            signed=self.are_numbers,
            skipped=NOT_AVAILABLE if self.reading.checks_labels else (),
        )
        labels = find(self.label_key)
        if not labels.used:
            labels = find(self.key("--label-key", self.label_key, columns, default_keys, where))
        self.reading.report.label_name = self.reading.report.label_name or labels.column or ""
        self.reading.report.has_labellers |= labels.are_votes
        if is_whole and "," not in self.certain_separators:
            labels.find_thousands(rows, where, self.reading)
        return labels

    def group(
        self,
        keys: Sequence[str],
        taken: Collection[str | None],
        values_of: Callable[[str], Iterable[Hashable]],
        where: str,
    ) -> str | None:
        """Return the key of the groups: the named one, else a usual one that is not `taken`."""
        if named := self.key("--group-column", self.group_column, keys, (), where):
            self.reading.report.group_name = named
            return named
        return default_group_column(
            self.reading, [key for key in keys if key not in taken], values_of
        )

    def key(
        self,
        flag: str,
        named: str | None,
        keys: Sequence[str],
        default_keys: Sequence[str],
        where: str,
    ) -> str | None:
        """Return the key that `flag` names, else the first of the usual ones."""
        if named and column_key(named) in keys:
            self.reading.report.used.add(OPTIONS.get(flag, ""))
            return column_key(named)
        if named and (named in self.required or not self.is_trained):
            flag = (
                "--label-column"
                if flag == "--label-key" and self.reading.options.label_column
                else flag
            )
            there = f"only {first_few(keys, 10)}" if keys else "and no names at all"
            raise UserError(f"{flag} cannot be {named}: {where} has nothing so named, {there}.")
        preferred = self.preferred_label_keys if flag == "--label-key" else ()
        return find_column(keys, [*preferred, *default_keys])


@dataclass(frozen=True)
class Window:
    """Where in a longer recording an example lies."""

    recording: str
    places: range
    """Its rows or samples."""
    start: str
    end: str
    """As the user counts time."""
    source: Any = field(default=None, compare=False, repr=False)
    """The whole `LoggedSeries`, where the options ask to keep it."""

    def overlaps(self, other: "Window") -> bool:
        """Whether the two share a part of one recording."""
        first = max(self.places.start, other.places.start)
        stop = min(self.places.stop, other.places.stop)
        return self.recording == other.recording and first < stop


def title_of(name: str, window: Window | None) -> str:
    """Name an example or, with its start and end, a part of a recording."""
    return f"{name} ({window.start} to {window.end})" if window else name


def row_labels(rows: Sequence[Row], options: ReaderOptions) -> Callable[[Row], tuple[Label, str]]:
    """Return a function that gives a file's label and group, from its table or its folder."""
    columns = columns_of(rows)
    cells = [row.columns for row in rows]
    options.key("--group-column", options.group_column, columns, (), "the data")
    if is_audit_table(columns):
        options.reading.report.has_labellers |= VOTES in columns
        return lambda row: (_audited_label(row), row.group)
    labels = options.label_columns(columns, cells, (), "the data")

    def read(row: Row) -> tuple[Label, str]:
        label: Label = {row.folder: 1.0} if row.folder and len(labels.used) < 2 else {}
        if any(column in row.columns for column in labels.used):
            label = labels.read(row.columns, f"The row of {row.file.where}")
        return label, row.group

    return read


def _audited_label(row: Row) -> Label:
    if is_audit_table(row.columns):
        return read_correction(row.columns).label
    return {row.folder: 1.0} if row.folder else {}


def row_segments(rows: Sequence[Row], options: ReaderOptions) -> list[list[Segment]]:
    """Return the labelled segments of each file, which are none unless a table gives times."""
    every = [cells for row in rows for cells in (row.columns, *row.more_columns)]
    if not any(map(span_of, every)):
        return [[] for _ in rows]
    if is_audit_table(columns_of(rows)):
        return list(map(_audited_segments, rows))
    labels = options.label_columns(columns_of(rows), every, (), "the data")
    found = []
    for row in rows:
        merged: dict[tuple[str, str], dict[str, float]] = {}
        for cells in (row.columns, *row.more_columns):
            if span := span_of(cells):
                label = labels.read(cells, f"A row of {row.file.where}")
                merged.setdefault(span, {}).update(
                    label or ({row.folder: 1.0} if row.folder else {})
                )
        found.append([Segment(*span, label) for span, label in merged.items()])
    return found


def _audited_segments(row: Row) -> list[Segment]:
    segments = []
    for cells in (row.columns, *row.more_columns):
        if span := span_of(cells):
            correction = read_correction(cells)
            segments.append(Segment(*span, correction.label, correction))
    return sorted(segments, key=lambda segment: seconds_of(segment.start))
