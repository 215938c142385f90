"""An untidy table of numbers gives the clean table's series, and what was left out is named."""

import numpy as np
import pytest
from harness import CLASSIFIER, build, exported, train, write_table

from common import load_predictor
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.tables import dialect
from common.series.inputs import read_series

VALUES = np.random.default_rng(0).normal(size=(12, 8)).round(3)
HEADER = ["label", *(f"t{n}" for n in range(8))]
ROWS = [[("low", "average")[at % 2], *own] for at, own in enumerate(VALUES.tolist())]
TIME_CELLS = [[at / 10, *own[:3]] for at, own in enumerate(VALUES.tolist())]
NAMES, UNITS = ["Time", "Force", "Strain", "Voltage"], ["s", "N", "mm", "V"]
END = "***End_of_Header***"


def total(name, rows):
    return [name, *np.sum([row[1:] for row in rows], axis=0).round(3)]


def read(path, **hints):
    reading = Reading()
    items = read_series(str(path), ReaderOptions(reading, **hints))["train"]
    return [(item.label, item.values.tolist()) for item in items], set(
        reading.report.ignored.values()
    )


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(dialect, "LARGE_TABLE", 0)


@pytest.mark.parametrize(
    ("lines", "why"),
    [
        ([HEADER, *ROWS, total("Total", ROWS)], "rows of totals"),
        ([HEADER, *ROWS, total("", ROWS)], "rows of totals"),
        ([HEADER, *ROWS, total("Yhteensä", ROWS)], "rows of totals"),
        ([HEADER, *ROWS, ["Mean", *VALUES.mean(0)], ["Max", *VALUES.max(0)]], "rows of totals"),
        ([HEADER, *ROWS[:5], total("Subtotal", ROWS[:5]), *ROWS[5:]], "rows of totals"),
        ([HEADER, *ROWS[:5], HEADER, *ROWS[5:]], "repeated headers"),
        ([HEADER, *ROWS[:5], ["\ufefflabel", *HEADER[1:]], *ROWS[5:]], "repeated headers"),
        ([HEADER, ["", *["mV"] * 8], *ROWS], "rows of units"),
        ([["Run 7"], ["Gain", 2], ["By", "someone"], HEADER, *ROWS], "lines above the data"),
    ],
)
def test_rows_of_series(tmp_path, any_size, lines, why):
    clean, ignored = read(write_table(tmp_path / "clean.csv", HEADER, *ROWS))
    assert len(clean) == 12 and not ignored  # the class `average` stays
    assert read(write_table(tmp_path / "untidy.csv", *lines)) == (clean, {why})


@pytest.mark.parametrize(
    "lines",
    [
        [NAMES, UNITS, *TIME_CELLS],
        [NAMES, [f"({unit})" for unit in UNITS], *TIME_CELLS],
        [NAMES, UNITS, *TIME_CELLS[:6], NAMES, UNITS, *TIME_CELLS[6:]],
        [["Rate", 10], ["Gain", 2, 2, 2], ["Unit", "V", "V", "V"], [END], NAMES, *TIME_CELLS],
        [NAMES, *TIME_CELLS, total("Total", TIME_CELLS)],
    ],
)
def test_rows_of_moments(tmp_path, any_size, lines):
    found, ignored = read(write_table(tmp_path / "a.csv", *lines))
    assert found == [({}, VALUES[:, :3].astype("f").tolist())] and ignored


def test_labview(tmp_path):
    top = [["LabVIEW Measurement"], ["Writer_Version", 2], ["Date", "2024/01/31"], [END], [""]]
    top += [["Channels", 3, "", ""], ["Samples", 12, 12, 12], ["Delta_X", 0.1, 0.1, 0.1], [END]]
    lines = [*top, ["X_Value", "a", "b", "c", "Comment"], *TIME_CELLS]
    (path := tmp_path / "a.lvm").write_text("\r\n".join("\t".join(map(str, r)) for r in lines))
    assert read(path, rows="moments")[0] == [({}, VALUES[:, :3].astype("f").tolist())]


def test_named_measurements_stay_beside_a_few_numbered_ones(tmp_path):
    header = ["label", "temp", "wind", "rain", "pm10", "pm25"]
    found, _ = read(write_table(tmp_path / "a.csv", header, *(row[:6] for row in ROWS)))
    assert [np.ravel(values).tolist() for _, values in found] == VALUES[:, :5].astype("f").tolist()


@pytest.mark.parametrize("written", ["{:,.1f}", "{:,.0f}"])
def test_a_channel_with_thousands(tmp_path, written):
    values = [500, 875, 1250, 3120, 640, 2000]
    rows = [(at, written.format(value), at % 2) for at, value in enumerate(values)]
    ((_, found),), _ = read(write_table(tmp_path / "a.csv", ("time", "load", "x"), *rows))
    assert [row[0] for row in found] == values


def test_a_large_offset_keeps_its_signal(tmp_path, run):
    time, rng = np.arange(32), np.random.default_rng(0)
    waves = [np.sin(time * (0.3, 0.9)[at % 2] + rng.uniform(0, 6)) for at in range(30)]
    values, header = 1e7 + 0.1 * np.array(waves), ["label", *(f"t{n}" for n in time)]
    rows = [("ab"[at % 2], *own) for at, own in enumerate(values.tolist())]
    data = write_table(tmp_path / "a.csv", header, *rows[:20])
    predictor = load_predictor(train(CLASSIFIER, run, "--data", data, "--network rocket --steps 2"))
    new = write_table(tmp_path / "b.csv", header, *rows[20:])
    assert predictor.predict(new) == predictor.predict(values[20:]) == ["a", "b"] * 5


def test_data_given_twice_is_one_set(tmp_path, run):
    whole = write_table(tmp_path / "whole.csv", HEADER, *ROWS)
    first = write_table(tmp_path / "a,1.csv", HEADER, *ROWS[:7])
    second = write_table(tmp_path / "b.csv", HEADER[::-1], *(row[::-1] for row in ROWS[7:]))
    flags = "--network rocket --steps 4"
    train(CLASSIFIER, run, "--data", first, "--data", second, flags, "--stop-at 2")
    train(CLASSIFIER, run)
    together = exported(train(CLASSIFIER, tmp_path / "together", "--data", whole, flags))
    assert all(tensor.equal(together[name]) for name, tensor in exported(run).items())


@pytest.mark.parametrize("recipe", ["moco", "retrieval", "classifier"])
def test_two_folders_are_one_set(recipe, pictures, tmp_path):
    (copy := tmp_path / "more/7").mkdir(parents=True)
    (tmp_path / "more/8").mkdir()
    for at, file in enumerate(sorted(pictures.glob("7/*"))[:4]):
        (copy.with_name("78"[at % 2]) / file.name).write_bytes(file.read_bytes())
    flags = "--preset small --val-fraction 0 --data", pictures, "--data", tmp_path / "more"
    assert build(recipe, *flags).train_size == 124
