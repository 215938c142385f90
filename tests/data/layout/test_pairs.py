"""Tables of pairs and triplets as retrieval's labels."""

import shutil
from itertools import pairwise

import pytest
from harness import image_reader, write_table

from common import UserError

CLASSES = [[f"{colour}{take}.png" for take in range(3)] for colour in ("red", "blue", "gold")]
MATCHES = [pair for names in CLASSES for pair in pairwise(names)]
OTHERS = [(one[0], other[1]) for one, other in pairwise(CLASSES)]
TABLES = {
    "pairs": [("a", "b"), *MATCHES],
    "bare": MATCHES,
    "verdicts": [
        ("id", "image_1", "image_2", "Match"),
        *((at, *pair, int(pair in MATCHES)) for at, pair in enumerate(OTHERS + MATCHES)),
    ],
    "triplets": [
        ("negative", "anchor", "positive"),
        *((MATCHES[at - 2][0], *pair) for at, pair in enumerate(MATCHES)),
    ],
}


@pytest.fixture
def folder(photos, tmp_path):
    (tmp_path / "data").mkdir()
    for name in (name for names in CLASSES for name in names):
        shutil.copy(photos / name[:-5] / name[-5:], tmp_path / "data" / name)
    return tmp_path / "data"


def classes_in(source):
    images = image_reader(needs_classes=True).read_all(str(source))
    pairs = list(zip(images.names, images.labels, strict=True))
    return sorted(sorted(n for n, label in pairs if label == own) for own in images.classes)


@pytest.mark.parametrize("form", TABLES)
@pytest.mark.parametrize("is_named", [False, True])
def test_matches_join_files_into_classes(folder, form, is_named):
    table = write_table(folder / "labels.csv", *TABLES[form])
    assert classes_in(table if is_named else folder) == sorted(CLASSES)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*TABLES["verdicts"], (9, "red0.png", "red2.png", 0)], "red0.png and red2.png differ"),
        ([*TABLES["pairs"], ("red0.png", "red7.png")], "red7.png"),
        ([("a", "b", "score"), *((*pair, 0.3) for pair in MATCHES)], "score may say"),
    ],
)
def test_a_table_that_leaves_doubt_is_refused(folder, rows, message):
    write_table(folder / "labels.csv", *rows)
    with pytest.raises(UserError, match=message):
        classes_in(folder)


def with_verdicts(column, match, other, pairs=(MATCHES, OTHERS)):
    rows = [
        (*pair, cell) for some, cell in zip(pairs, (match, other), strict=True) for pair in some
    ]
    return [("a", "b", column), *rows]


@pytest.mark.parametrize(
    "rows",
    [
        with_verdicts("different", 0, 1),
        with_verdicts("match", "1.0e+00", "0,0"),
        with_verdicts("label", "same", "different"),
        with_verdicts("label", 1, -1),
        # Read the other way round, the third of these pairs would contradict the first two.
        with_verdicts(
            "label", 0, 1, (MATCHES, [("red0.png", "blue0.png"), ("red1.png", "blue0.png")])
        ),
        [
            ("reference", "left", "right", "left_vote", "right_vote"),
            *(
                (a, b, MATCHES[at - 2][0], 3, 1) if at % 2 else (a, MATCHES[at - 2][0], b, 0, 2)
                for at, (a, b) in enumerate(MATCHES)
            ),
        ],
        [
            ("left", "query", "right", "label"),
            *(
                (b, a, MATCHES[at - 2][0], "left")
                if at % 2
                else (MATCHES[at - 2][0], a, b, "Right")
                for at, (a, b) in enumerate(MATCHES)
            ),
        ],
    ],
)
def test_a_verdict_decides_which_files_match(folder, rows):
    write_table(folder / "labels.csv", *rows)
    assert classes_in(folder) == sorted(CLASSES)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_verdicts("label", 0, 1), "whether 1 or 0 means"),
        (with_verdicts("label", 0.9, 0.2), "line 2, has '0.9'"),
        ([*with_verdicts("match", 1, 0), ("red0.png", "gold0.png", "?")], "line 10, has '\\?'"),
        (
            [
                ("a", "b", "c", "answer"),
                *((*p, MATCHES[n - 2][0], n % 2) for n, p in enumerate(MATCHES)),
            ],
            "answer may say which file matches",
        ),
    ],
)
def test_a_verdict_that_cannot_be_read_stops_the_run(folder, rows, message):
    write_table(folder / "labels.csv", *rows)
    with pytest.raises(UserError, match=message):
        classes_in(folder)
