"""`audit`'s table, given back unedited, changes nothing. Edited, it flatters nothing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from generated import write_blotches, write_waves
from harness import build, read, read_csv, tool, train, write_table

COUNT = 24
RNG = np.random.default_rng(0)
HALF = [number % 2 for number in range(COUNT)]
SIZES = RNG.uniform(1, 3, (COUNT, 2)).round(3).tolist()
# A kind -> its columns, each example's cells, and the flags that it needs.
KINDS = {
    "formulas": (["label"], [[("+ve", "-ve")[half]] for half in HALF], ""),
    "one number": (["label"], [size[:1] for size in SIZES], ""),
    "two numbers": (["high", "low"], [[a, -b] for a, b in SIZES], "--label-column high,low"),
    "distribution": (["p_a", "p_b"], [[0.25 + half / 2, 0.75 - half / 2] for half in HALF], ""),
    "one-hot": (["p_b", "p_a"], [[half, 1 - half] for half in HALF], ""),
    "several": (["label"], [[("a", "a;b", "[]")[n % 3]] for n in range(COUNT)], ""),
    "unknown cells": (
        ["x", "y"],
        [[n % 2, n // 2 % 2 if n < 12 else ""] for n in range(COUNT)],
        "--label-column x,y",
    ),
    "votes": (
        ["rater_1", "rater_2", "rater_3"],
        [["ab"[half], "ab"[half], "ab"[n % 3 == 0]] for n, half in enumerate(HALF)],
        "",
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def learned(*flags):
    """What a run would learn and be tested on."""
    task = build("classifier", *flags)
    test = task.test and task.test.fingerprint()
    return task.fingerprint, task.assets["classes"], task.assets["labels"], test


def edit(change):
    rows = [row | change(row) for row in read_csv(Path("audit/labels.csv"))]
    return write_table(Path("fixed.csv"), list(rows[0]), *(row.values() for row in rows))


@pytest.mark.parametrize("kind", KINDS)
def test_labels_of_series_come_back_exactly(kind):
    columns, cells, flags = KINDS[kind]
    flags = f"--data {write_waves(Path('d.csv'), cells, header=columns)} --network rocket {flags}"
    assert tool("classifier audit --output audit", flags) == 0
    assert learned(flags, "--table audit/labels.csv") == learned(flags)


@pytest.mark.parametrize("kind", KINDS)
def test_labels_of_files_come_back_exactly_without_their_first_table(kind, tiny_model):
    columns, cells, flags = KINDS[kind]
    names = sorted(path.name for path in write_blotches(Path("d"), COUNT, ".").iterdir())
    rows = ([name, *row] for name, row in zip(names, cells, strict=True))
    write_table(Path("elsewhere/first.csv"), ["file", *columns], *rows)
    flags = f"--data d --backbone {tiny_model('dinov2')} --head ridge --freeze-backbone {flags}"
    assert tool("classifier audit --output audit --table elsewhere/first.csv", flags) == 0
    first = learned(flags, "--table elsewhere/first.csv")
    assert learned(flags, "--table audit/labels.csv") == first


def test_test_series_of_the_same_names_keep_their_labels():
    write_waves(Path("d.csv"), ["ab"[half] for half in HALF])
    write_waves(Path("t.csv"), ["ba"[half] for half in HALF], seed=1)
    flags = "--data d.csv --test-data t.csv --network rocket"
    assert tool("classifier audit --output audit", flags) == 0
    assert learned(flags, "--table audit/labels.csv") == learned(flags)


def test_test_files_of_the_same_names_keep_their_labels(tiny_model):
    write_blotches(Path("d"), COUNT)
    shutil.move(write_blotches(Path("t"), COUNT, seed=1), "held")
    flags = f"--data d --test-data held --backbone {tiny_model('dinov2')} --head ridge"
    assert tool("classifier audit --output audit", flags) == 0
    assert learned(flags, "--table audit/labels.csv") == learned(flags)


def test_an_edit_of_one_answer_leaves_the_unknown_cells_unknown():
    columns, cells, flags = KINDS["unknown cells"]
    flags = f"--data {write_waves(Path('d.csv'), cells, header=columns)} --network rocket {flags}"
    assert tool("classifier audit --output audit", flags) == 0
    table = edit(lambda row: {"label": "x"} if row["name"] in ("2", "20") else {})
    labels = {item.name: item.label for item in build("classifier", flags, "--table", table).val}
    assert (labels["2"], labels["20"]) == ({"x": 1, "y": 0}, {"x": 1})


@pytest.fixture
def chancy():
    """Series whose pattern leads to its label four times in five, and their audit."""
    labels = ["ab"[(number % 2) ^ (number % 10 < 2)] for number in range(100)]
    flags = f"--data {write_waves(Path('d.csv'), labels)} --network rocket"
    assert tool("classifier audit --output audit", flags) == 0
    return flags


def test_accepted_suggestions_are_scored_against_the_first_labels(chancy):
    table = edit(lambda row: {"label": row["suggested"]} if row["is_flagged"] == "1" else {})
    results = read(train("classifier", Path("run"), chancy, "--table", table), "results.json")
    assert results["val/accuracy"] == pytest.approx(0.8, abs=0.03)
    assert results["val/corrected_accuracy"] > 0.95

    assert tool("classifier audit --output again --table", table, chancy) == 0
    again = train("classifier", Path("second"), chancy, "--table again/labels.csv")
    assert read(again, "results.json")["val/accuracy"] == results["val/accuracy"]


def test_flagged_examples_that_are_left_out_still_count(chancy):
    table = edit(lambda row: {"label": ""} if row["is_flagged"] == "1" else {})
    run = train("classifier", Path("run"), chancy, "--table", table)
    assert read(run, "model/model.json")["examples"] < 85
    assert read(run, "results.json")["val/accuracy"] == pytest.approx(0.8, abs=0.03)


def test_doubted_labels_leave_the_probabilities_true(chancy):
    run = train("classifier", Path("run"), chancy)
    assert tool("classifier predict run --data d.csv --output p.csv") == 0
    confidence = np.mean([float(row["confidence"]) for row in read_csv(Path("p.csv"))])
    assert confidence == pytest.approx(0.8, abs=0.06)
    assert read(run, "results.json")["val/calibration_error"] < 0.08


@pytest.mark.parametrize(
    ("cells", "labels", "first"),
    [
        (
            [[a, round(a + 0.2, 3)] for a, _ in SIZES],
            "regression",
            {f"{SIZES[0][0] + 0.1:.12g}": 1},
        ),
        ([[10 * n, 10 * n + 3] for n in range(COUNT)], "regression", {"1.5": 1}),
        ([["a;b", "a"], ["c", "c"]] * (COUNT // 2), "multi", {"a": 1, "b": 0.5}),
        ([["[0.2, 0.8]", "[0.4, 0.6]"]] * COUNT, "soft", {"0": 0.3, "1": 0.7}),
    ],
)
def test_raters_give_every_kind_of_label(cells, labels, first):
    table = write_waves(Path("d.csv"), cells, header=["rater_1", "rater_2"])
    task = build("classifier", "--data", table, "--network rocket")
    assert task.assets["labels"] == labels
    assert next(item.label for item in task.val if item.name == "0") == pytest.approx(first)
