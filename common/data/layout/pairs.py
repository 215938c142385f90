"""Tables of pairs or of triplets. Files that matches connect are one class."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import Header, column_key, is_number, to_number
from common.data.files.listing import normalise_path
from common.data.layout.file_tables import ROWS_SAMPLED, FileIndex, FileTable
from common.data.layout.table_labels import FileRecord
from common.data.layout.targets import SPLIT_COLUMNS, Target
from common.data.reading import Reading
from common.data.tables.formats import Table

SAME = {"true", "yes", "y", "same", "match", "similar", "positive", "genuine"}
DIFFERENT = {"false", "no", "n", "different", "mismatch", "dissimilar", "negative", "impostor"}
ONES, ZEROS = {"1"}, {"0", "-1"}
SAYS_SAME = re.compile(r"(is_|are_)?(match(es|ing)?|same|similar|duplicate)(_[a-z]+)?")
SAYS_DIFFERENT = re.compile(
    r"(is_|are_)?(diff(ers?|erent)?|dissimilar|mismatch|not_same)(_[a-z]+)?"
)
SAYS_EITHER = ("label", "target", "y")
"""Hadsell et al. (2006) write 0 for a match, and most others 1."""
VOTE_WORDS = re.compile(r"vote|win|chosen|choice|prefer|select|match")


class Link(NamedTuple):
    """What one row says of two files."""

    first: str
    second: str
    is_match: bool
    row: str


def read_pairs(
    tables: Sequence[FileTable], index: FileIndex, target: Target, reading: Reading
) -> dict[str, FileRecord]:
    """Return each file's class by any tables of pairs or triplets. Other tables give nothing."""
    links: list[Link] = []
    records: dict[str, FileRecord] = {}
    for found in tables:
        table = found.table
        columns = _file_columns(table, index)
        if len(columns) not in (2, 3) or target.named or _has_classes(table, target):
            continue
        folder = normalise_path(table.file.name).rpartition("/")[0]
        paths = [
            [_path(row.get(c, ""), index, folder, found, number) for c in columns]
            for number, row in enumerate(table.rows)
        ]
        for path in chain.from_iterable(paths):
            records.setdefault(path, FileRecord(len(records), "", {}, found.where, [], found.split))
        read = _pair_links if len(columns) == 2 else _triplet_links
        links += read(table, columns, paths, reading)
        kind = "pairs" if len(columns) == 2 else "triplets"
        reading.note(
            f"Classes: the files that the {len(table.rows):,} {kind} of {found.where} connect."
        )
    classes = _connected(links, records)
    if link := _contradicted(links):
        raise UserError(
            f"{link.row} says that {link.first} and {link.second} differ, and yet matches connect "
            "them. Correct the table, or give each file a class."
        )
    for members in classes.subsets():
        name = f"like {min(members)}"
        for path in members:
            records[path].cells = {target.usual[0]: name}
    return records


def _connected(links: Sequence[Link], paths: Iterable[str]) -> Any:
    from scipy.cluster.hierarchy import DisjointSet  # which an export's readers do without

    classes = DisjointSet(paths)
    for link in links:
        if link.is_match:
            classes.merge(link.first, link.second)
    return classes


def _contradicted(links: Sequence[Link]) -> Link | None:
    """Return a pair that is said to differ, though matches connect it."""
    classes = _connected(links, (path for link in links for path in link[:2]))
    apart = (link for link in links if not link.is_match)
    return next((link for link in apart if classes.connected(link.first, link.second)), None)


def _pair_links(
    table: Table, files: Sequence[str], paths: Sequence[list[str]], reading: Reading
) -> list[Link]:
    """Without other columns, all pairs match."""
    others = _other_columns(table, files)
    rows = [table.row_name(number) for number in range(len(paths))]
    if not others:
        return [Link(a, b, True, row) for (a, b), row in zip(paths, rows, strict=True)]
    column = _verdict_column(table, others)
    cells = list(map(_verdict, table.values(column)))
    for cell, row in zip(cells, rows, strict=True):
        if cell not in SAME | DIFFERENT | ONES | ZEROS:
            raise UserError(
                f"{row} has {cell[:40]!r} in the column {Header.typed(column)}. Write 1 or 0 in a "
                "column `match`, to say whether the pair matches."
            )
    links = [
        Link(a, b, cell in SAME | ONES, row)
        for (a, b), cell, row in zip(paths, cells, rows, strict=True)
    ]
    opposite = [link._replace(is_match=not link.is_match) for link in links]
    if SAYS_DIFFERENT.fullmatch(column):
        return opposite
    is_open = not SAYS_SAME.fullmatch(column) and set(cells) <= ONES | {"0"}
    if not (is_open and reading.checks_labels):
        return links
    plausible = [way for way in (links, opposite) if _is_plausible(way)]
    if len(plausible) != 1:
        header = "" if table.has_header else "Add a header. "
        raise UserError(
            f"{table.file.where} does not show whether 1 or 0 means that a pair matches. {header}"
            f"Name the column {Header.typed(column)} `match` if 1 does, and `different` if 0 does."
        )
    value = 1 if plausible[0] is links else 0
    reading.note(f"Pairs: {value} means a match, since the other way contradicts the data.")
    return plausible[0]


def _is_plausible(links: Sequence[Link]) -> bool:
    """Whether some pairs match, none contradicts the others, and any folders do not either."""
    shares_folder = [
        link.first.rpartition("/")[0] == link.second.rpartition("/")[0] for link in links
    ]
    is_opposed = all(a != link.is_match for a, link in zip(shares_folder, links, strict=True))
    if is_opposed and len(set(shares_folder)) == 2:
        return False
    return any(link.is_match for link in links) and not _contradicted(links)


def _verdict_column(table: Table, others: Sequence[str]) -> str:
    for column in others:
        is_named = SAYS_SAME.fullmatch(column) or SAYS_DIFFERENT.fullmatch(column)
        if is_named or column in SAYS_EITHER or (not table.has_header and len(others) == 1):
            return column
    raise UserError(
        f"{table.file.where} names pairs, and {first_few(others)} may say which of them match. "
        "Give it a column `match` with 1 or 0 in every row, or no columns but the files'."
    )


def _triplet_links(
    table: Table, files: Sequence[str], paths: Sequence[list[str]], reading: Reading
) -> list[Link]:
    """Without a verdict, the files are an anchor, a positive and a negative."""
    others = _other_columns(table, files) if reading.checks_labels else []
    if "neg" in files[-1]:  # so only a column of yes and no could overrule their names
        others = [column for column in others if _is_yes_or_no(table, column)]
    orders = _verdicts(table, files, others) if others else [(0, 1, 2)] * len(paths)
    links = []
    for number, (row, order) in enumerate(zip(paths, orders, strict=True)):
        if order:
            anchor, positive, negative = (row[index] for index in order)
            name = table.row_name(number)
            links += [Link(anchor, positive, True, name), Link(anchor, negative, False, name)]
    if ties := [table.row_name(n).rstrip(",") for n, order in enumerate(orders) if not order]:
        notice(f"Left out {len(ties):,} triplets whose votes are even, such as {ties[0]}.")
    return links


def _verdicts(table: Table, files: Sequence[str], others: Sequence[str]) -> list[tuple[int, ...]]:
    """Return where each row has its anchor, its positive and its negative. A tie has none.

    Two of the files have a column of votes each, or one column names the file that was chosen.
    """
    words = [set(column.split("_")) for column in files]
    own_words = [word - set().union(*words[:i], *words[i + 1 :]) for i, word in enumerate(words)]
    voted = {
        index: column
        for column in filter(VOTE_WORDS.search, others)
        for index in range(3)
        if own_words[index] & set(column.split("_"))
    }
    if len(voted) == 2:
        (anchor,) = {0, 1, 2} - voted.keys()
        (a, of_a), (b, of_b) = voted.items()
        orders: list[tuple[int, ...]] = []
        for number, row in enumerate(table.rows):
            lead = to_number(row[of_a], table.row_name(number)) - to_number(
                row[of_b], table.row_name(number)
            )
            orders.append((anchor, a, b) if lead > 0 else (anchor, b, a) if lead < 0 else ())
        return orders
    for column in (c for c in others if VOTE_WORDS.search(c) or c in (*SAYS_EITHER, "answer")):
        chosen = [
            [i for i in range(3) if column_key(cell) in (files[i], *own_words[i])]
            for cell in table.values(column)
        ]
        named = {index for found in chosen for index in found}
        if len(named) == 2 and table.has_header:
            for number, found in enumerate(chosen):
                if not found:
                    raise UserError(
                        f"{table.row_name(number)} names neither picture in the column "
                        f"{Header.typed(column)}. Correct that row."
                    )
            (anchor,) = {0, 1, 2} - named
            return [(anchor, found[0], *(named - {found[0]})) for found in chosen]
    raise UserError(
        f"{table.file.where} names triplets, and {first_few(others)} may say which file matches. "
        "Name the files' columns `anchor`, `positive` and `negative`, or `left` and `right` with "
        "`left_votes` and `right_votes`, and leave out the other columns."
    )


def _file_columns(table: Table, index: FileIndex) -> list[str]:
    """Return the columns that name files, with any negatives last."""

    def names_files(column: str) -> bool:
        cells = table.values(column)[:ROWS_SAMPLED]
        are_names = (not cell.isdecimal() and index.is_file_name(cell) for cell in cells)
        return 2 * sum(are_names) > len(cells)

    return sorted(filter(names_files, table.columns), key=lambda column: "neg" in column)


def _verdict(cell: str) -> str:
    """Spell a verdict in one way, since `1`, `1.0` and `1e+00` are the same."""
    number = to_number(cell, "") if is_number(cell) else math.nan
    return f"{number:g}" if math.isfinite(number) else cell.lower()


def _is_yes_or_no(table: Table, column: str) -> bool:
    return set(map(_verdict, table.values(column))) <= SAME | DIFFERENT | ONES | ZEROS


def _has_classes(table: Table, target: Target) -> bool:
    """Whether a column of labels holds classes, and neither a verdict nor a score."""
    for column in target.columns_in(table.columns):
        cells = Counter(cell.lower() for cell in table.values(column))
        is_score = all(map(is_number, cells)) and any(re.search(r"\.\d*[1-9]", c) for c in cells)
        in_two = sum(count for _, count in cells.most_common(2))
        if not (is_score or in_two > 0.9 * cells.total() or _is_yes_or_no(table, column)):
            return True
    return False


def _other_columns(table: Table, files: Sequence[str]) -> list[str]:
    return [c for c in table.columns if c not in (*files, *SPLIT_COLUMNS) and not _is_id(c)]


def _is_id(column: str) -> bool:
    return column in ("", "id", "index", "pair", "pair_id", "triplet_id") or column.startswith(
        "unnamed"
    )


def _path(name: str, index: FileIndex, folder: str, table: FileTable, row: int) -> str:
    found = index.candidates(name, folder, table.split) or index.candidates(name, folder)
    if len(found) != 1:
        problem = f"which may be {first_few(found, 3)}" if found else "and there is no such file"
        raise UserError(f"{table.table.row_name(row)} names {name!r}, {problem}. Correct that row.")
    return found[0]
