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
