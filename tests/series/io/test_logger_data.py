"""Series as loggers write them: a file for each recording, a long table, or one long recording."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from harness import CLASSIFIER, call, distance, exported, read_csv, train, words, write_table
from pyarrow import parquet

from common import UserError
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.methods.classifier import load
from common.series.inputs import read_series
from recipes import classifier

QUICK = "--network rocket --steps 4"
CHANNELS = ("x", "y", "z")
LABELS = ["run", "walk"] * 6
VALUES = np.random.default_rng(0).integers(-99, 99, (12, 30, 3))


def long_rows(values=VALUES, labels=LABELS):
    return [
        (number, moment / 50, *row, label, f"person {number // 4}")
        for number, (series, label) in enumerate(zip(values, labels, strict=True))
        for moment, row in enumerate(series.tolist())
    ]


def long_table(path, rows=None, channels=CHANNELS):
    header = ("id", "timestamp", *channels, "label", "subject")
    return write_table(path, header, *(rows or long_rows()))


def recording(path, values=VALUES, labels=LABELS, channels=CHANNELS):
    rows = [(at / 50, *row[2:-1]) for at, row in enumerate(long_rows(values, labels))]
    return write_table(path, ("time", *channels, "label"), *rows)


def found(source, **hints):
    items = read_series(str(source), ReaderOptions(Reading(), **hints))["train"]
    return sorted((*item.label, item.values.tolist()) for item in items)


EXPECTED = sorted(zip(LABELS, VALUES.tolist(), strict=True))
START = datetime(2024, 1, 31, 23, 59, 50)
WRITERS = {
    "named.csv": lambda path, x: write_table(path, CHANNELS, *x),
    "numbered.csv": lambda path, x: write_table(path, ("ch1", "ch2", "ch3"), *x),
    "pandas.csv": lambda path, x: write_table(path, ("", 0, 1, 2), *np.c_[range(30), x]),
    "dated.csv": lambda path, x: write_table(
        path,
        ("Time", *CHANNELS, "age", "note"),
        *((START + timedelta(seconds=at), *row, 31, "ok") for at, row in enumerate(x)),
    ),
    "bare.txt": np.savetxt,
    "timed.txt": lambda path, x: np.savetxt(path, np.c_[np.arange(30) / 50, x]),
    "last.npy": np.save,
    "first.npy": lambda path, x: np.save(path, x.T),
}


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("has_table", [False, True])
def test_a_file_for_each_recording(tmp_path, form, has_table):
    names = [f"{'' if has_table else label + '/'}{at}-{form}" for at, label in enumerate(LABELS)]
    for name, series in zip(names, VALUES, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        WRITERS[form](tmp_path / name, series)
    if has_table:
        write_table(tmp_path / "labels.csv", ("file", "label"), *zip(names, LABELS, strict=True))
    assert found(tmp_path) == EXPECTED


@pytest.mark.parametrize("header", ["value", "left,right", "x,y,z", "ch1,ch2,ch3", "5,7,2,4"])
def test_a_pool_of_recordings_needs_neither_a_clock_nor_a_label(tmp_path, header):
    channels = header.split(",")
    values = np.random.default_rng(0).integers(100, size=(5, 30, len(channels)))
    for number, rows in enumerate(values):
        write_table(tmp_path / f"{number}.csv", channels, *rows)
    assert (
        call(CLASSIFIER, "suggest --count 5 --data", tmp_path, "--output", tmp_path / "o/n.csv")
        == 0
    )
    named = [row["name"] for row in read_csv(tmp_path / "o/n.csv")]
    assert sorted(named) == [f"{number}.csv" for number in range(5)]


def test_a_long_table_in_any_order_and_as_parquet(tmp_path):
    rows = long_rows()
    np.random.default_rng(0).shuffle(rows)
    assert found(long_table(tmp_path / "a.csv", rows)) == EXPECTED
    names = ("id", "timestamp", *CHANNELS, "label", "subject")
    parquet.write_table(pa.table(list(zip(*rows, strict=True)), names), tmp_path / "a.parquet")
    assert found(tmp_path / "a.parquet") == EXPECTED


def test_ids_may_start_again_for_each_subject(tmp_path):
    rows = [(number % 4, *rest) for number, *rest in long_rows()]
    assert found(long_table(tmp_path / "a.csv", rows)) == EXPECTED


def test_a_column_that_numbers_the_classes_is_no_channel(tmp_path):
    rows = [(at, *row[2:-1], LABELS.index(row[-2])) for at, row in enumerate(long_rows())]
    data = write_table(tmp_path / "a.csv", ("t", *CHANNELS, "activity", "code"), *rows)
    assert found(data, window=30) == EXPECTED


def test_a_long_recording_without_a_window_is_refused(tmp_path):
    with pytest.raises(UserError, match="--window"):
        found(recording(tmp_path / "a.csv"))


def test_recordings_that_nothing_tells_apart_are_refused(tmp_path):
    rows = [(row[0], *row[1:-1]) for row in long_rows()]
    data = write_table(tmp_path / "a.csv", ("take", "time", *CHANNELS, "label"), *rows)
    with pytest.raises(UserError, match="--id-column"):
        found(data, window=10)
    assert found(data, id_column="take") == EXPECTED


def test_gaps_rates_and_short_channels_are_reported(tmp_path, capsys):
    rows = [list(row) for row in long_rows()]
    for row in rows[15:30]:
        row[1] += 5
    for row in rows[30:60]:
        row[1] *= 2
    for row in rows[80:90]:
        row[4] = ""
    data = long_table(tmp_path / "a.csv", rows)
    assert len(found(data)) == 13  # one is split at its gap
    notices = capsys.readouterr().err
    assert "recording 0 from 0.28 to 5.3" in notices
    assert sorted(len(own[-1]) for own in found(data)) == [15, 15] + [30] * 10 + [59]  # at one rate
    assert "recording 2, from 0.0 to 0.58 (z has 20 of 30)" in notices
    assert len(found(data, window=20)) == 12  # none spans the gap, and the slow one has two


@pytest.mark.parametrize("write", [long_table, recording])
def test_windows_that_share_a_row_or_a_subject_stay_on_one_side(tmp_path, write):
    flags = words("--data", write(tmp_path / "a.csv"), "--window 10 --stride 2 --val-fraction 0.3")
    data = load(classifier.recipe.parse(flags)).splits
    ours, theirs = (
        {(i.window.recording, row) for i in part for row in i.window.places}
        for part in (data.train, data.val)
    )
    assert ours and theirs and not ours & theirs
    assert not {item.group for item in data.train} & {item.group for item in data.val}
    if write is long_table:
        assert {item.group for item in data.val} < {f"person {n}" for n in range(3)}


def test_predict_matches_channels_by_name_and_writes_each_windows_times(tmp_path, run, capsys):
    train(CLASSIFIER, run, "--data", recording(tmp_path / "a.csv"), "--window 30", QUICK)
    turned = recording(tmp_path / "b.csv", VALUES[..., ::-1], channels=CHANNELS[::-1])
    tables = []
    for data in (tmp_path / "a.csv", turned):
        assert call(CLASSIFIER, "predict", run, "--data", data, "--output", tmp_path / "p.csv") == 0
        tables.append([list(row.values())[1:] for row in read_csv(tmp_path / "p.csv")])
    assert tables[0] == tables[1]
    assert [row[:3] for row in tables[0][:2]] == [["0.0", "0.58", "run"], ["0.6", "1.18", "walk"]]
    other = recording(tmp_path / "c.csv", channels=("x", "y", "w"))
    assert call(CLASSIFIER, "predict", run, "--data", other, "--output", tmp_path / "p.csv") == 2
    assert "has no column z" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["named.csv", "timed.txt", "first.npy"])
def test_one_new_recording_is_one_prediction(tmp_path, run, form):
    train(CLASSIFIER, run, "--data", long_table(tmp_path / "a.csv"), QUICK)
    WRITERS[form](tmp_path / form, VALUES[1])
    output = tmp_path / "p.csv"
    assert call(CLASSIFIER, "predict", run, "--data", tmp_path / form, "--output", output) == 0
    assert [(row["name"], row["label"]) for row in read_csv(output)] == [(form, "walk")]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_basic_motions_gives_the_same_weights_in_every_form(real_data, tmp_path):
    archive = real_data / "timeseries/BasicMotions/BasicMotions_TRAIN.ts"
    items = read_series(str(archive), ReaderOptions(Reading()))["train"]
    values, labels = np.stack([i.values for i in items]), [next(iter(i.label)) for i in items]
    names = ("ax", "ay", "az", "gx", "gy", "gz")
    for at, (series, label) in enumerate(zip(values, labels, strict=True)):
        write_table(tmp_path / "files" / label / f"{at}.csv", names, *series.tolist())
    rows = [row[:-1] for row in long_rows(values, labels)]  # a subject would change the folds
    np.random.default_rng(0).shuffle(rows)
    forms = [
        [tmp_path / "files"],
        [write_table(tmp_path / "long.csv", ("id", "timestamp", *names, "label"), *rows)],
        [recording(tmp_path / "one.csv", values, labels, names), "--window 100"],
    ]
    reference = exported(train(CLASSIFIER, tmp_path / "ts", "--data", archive))
    for number, flags in enumerate(forms):
        run = train(CLASSIFIER, tmp_path / str(number), "--data", *flags)
        assert distance(exported(run), reference) == 0
