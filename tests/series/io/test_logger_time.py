"""Loggers' and phones' files: which column is the time, one grid, and sensors joined."""

import numpy as np
import pytest
from harness import CLASSIFIER, build, call, read_csv, train, write_table
from PIL import Image

from common import UserError, load_predictor
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.series.inputs import read_source_of_series

STEPS = np.arange(40)


def noise(*key, scale=1.0):
    return np.random.default_rng(key).normal(0, scale, 40).round(4)


def logged(folder, columns, name="{}.csv", count=8):
    """`columns(number)` gives a recording's columns by name."""
    for number in range(count):
        own = columns(number)
        path = folder / "ab"[number % 2] / name.format(number)
        write_table(path, own, *zip(*(list(cells) for cells in own.values()), strict=True))
    return folder


def read(source, **hints):
    parts, found = read_source_of_series(
        str(source), ReaderOptions(Reading(is_training=True), **hints)
    )
    return parts["train"], found.facts


@pytest.mark.parametrize("name", ["uptime_ms", "Zeit (s)", "k", "T"])
@pytest.mark.parametrize("jitter", [0, 2])
def test_a_clock_of_any_name_is_no_channel(tmp_path, name, jitter):
    def columns(n):
        return {name: 1e5 * n + 20 * STEPS + noise(n, 1, scale=jitter), "x": noise(n)}

    _, facts = read(logged(tmp_path, columns))
    assert (facts["channel_names"], facts["clock"]) == (["x"], name)
    assert facts["period"] == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("q", lambda n: STEPS * (1 + n % 2) + noise(n, 1, scale=0.05)),
        ("q", lambda n: 1 - np.exp(-STEPS / 90)),
        ("Charge (mAh)", lambda n: STEPS * (1.0 + n % 2)),
        ("T", lambda n: 20 + noise(n, 1)),
        ("t", lambda n: 20 + np.sqrt(STEPS)),
        ("Id", lambda n: noise(n, 1)),
        ("step", lambda n: noise(n, 1)),
    ],
)
def test_a_signal_stays_a_channel(tmp_path, name, values):
    data = logged(tmp_path, lambda n: {"time": STEPS / 10, name: values(n), "x": noise(n)})
    assert read(data)[1]["channel_names"] == [name, "x"]
    if name != "t":
        assert (
            read(logged(tmp_path, lambda n: {name: values(n), "x": noise(n)}))[1]["channels"] == 2
        )


def test_a_second_clock_goes_and_a_doubtful_one_is_asked_about(tmp_path):
    data = logged(tmp_path, lambda n: {"time": STEPS / 10, "n": 99 * n + STEPS, "x": noise(n)})
    assert read(data)[1]["channel_names"] == ["x"]
    with pytest.raises(UserError, match="--time-column k"):
        read(logged(tmp_path, lambda n: {"k": STEPS * (1 + n % 2), "x": noise(n)}))


@pytest.mark.parametrize(
    "stamps",
    [
        [f"{s // 3600 % 24:02}:{s // 60 % 60:02}:{s % 60:02}" for s in 86_380 + STEPS],
        (86_380 + STEPS) % 86_400,
        (65_000 + 20 * STEPS) % 65_536,
    ],
)
def test_time_goes_on_where_the_clock_starts_again(tmp_path, stamps):
    items, _ = read(logged(tmp_path, lambda n: {"time": stamps, "x": noise(n)}))
    assert items[0].values[:, 0].tolist() == noise(0).astype("f").tolist()


def test_short_gaps_are_filled_and_long_ones_split(tmp_path):
    kept = np.delete(STEPS, [5, 20, 21])
    items, _ = read(logged(tmp_path, lambda n: {"time": kept / 10, "x": kept**2 % 2 + kept * n}))
    assert [item.length for item in items] == [40] * 8
    times = STEPS + 1000 * (STEPS >= 25)
    items, _ = read(logged(tmp_path, lambda n: {"time": times, "x": noise(n)}))
    assert [item.title for item in items[:2]] == ["a/0.csv (0 to 24)", "a/0.csv (1025 to 1039)"]


def phone(folder, take, shake):
    """As Sensor Logger writes a session."""
    for sensor, period, key in ("Accelerometer", 10, 0), ("Gyroscope", 20, 1):
        times = 1_600_000_000_000 + np.arange(0, 400, period)
        x = np.sin(shake * key * (times % 1000) / 20 + take) + noise(take, scale=0.1)[: len(times)]
        write_table(folder / f"{sensor}.csv", ("time", "x"), *zip(times, x, strict=True))
    (folder / "Annotation.csv").touch()
    write_table(folder / "Metadata.csv", ("version", "device name"), (3, "phone"))
    write_table(folder / "meta/time.csv", ("event", "system time"), ("START", 1.6e9))
    return folder


def test_a_sessions_sensors_are_one_example_in_training_and_later(tmp_path, run):
    for take in range(8):
        phone(tmp_path / "data" / "ab"[take % 2] / f"take{take}", take, 1 + take % 2)
    items, facts = read(tmp_path / "data")
    assert [item.values.shape for item in items] == [(40, 2)] * 8
    assert facts["channel_names"] == ["Accelerometer x", "Gyroscope x"]
    train(CLASSIFIER, run, "--data", tmp_path / "data", "--network rocket --steps 2")
    assert load_predictor(run).predict(phone(tmp_path / "new", 9, 2)) == ["b"]


def test_an_aborted_recording_decides_nothing(tmp_path):
    data = logged(tmp_path, lambda n: {"time": STEPS, "x": noise(n), "y": noise(n, 1)})
    write_table(data / "a/!.csv", ("time", "x", "y"), (0, 0.1, 0.2), (1, 0.3, 0.4))
    items, facts = read(data)
    assert (len(items), facts["channel_names"]) == (8, ["x", "y"])


def test_numbered_files_with_a_counter_are_all_series(tmp_path):
    assert len(read(logged(tmp_path, lambda n: {"step": STEPS, "x": noise(n)}))[0]) == 8


@pytest.mark.parametrize("folder", ["work/lab", "."])
def test_a_table_of_series_names_no_pictures(tmp_path, folder):
    (tmp_path / "holiday").mkdir()
    for n in range(40):
        Image.new("RGB", (8, 8), (n, 0, 0)).save(tmp_path / f"holiday/{n}.jpg")
    rows = [(n, "ab"[n % 2], *noise(n)[:12]) for n in range(40)]
    header = "id", "label", *(f"t{n}" for n in range(12))
    data = write_table(tmp_path / folder / "a.csv", header, *rows)
    assert build(CLASSIFIER, "--preset small --data", data).assets["modality"] == "series"


def test_a_mistaken_window_is_named_with_its_times(tmp_path, run):
    rows = [(at / 10, own, "ab"[at // 8 % 2]) for at, own in enumerate(np.r_[noise(0), noise(1)])]
    data = write_table(tmp_path / "a.csv", ("time", "x", "label"), *rows)
    train(CLASSIFIER, run, "--data", data, "--window 8 --network rocket --steps 1")
    write_table(data, ("time", "x", "label"), *((t, x, "c") for t, x, _ in rows[:8]))
    assert call(CLASSIFIER, "evaluate", run, "--data", data, "--samples", tmp_path / "s") == 0
    assert [row["name"] for row in read_csv(tmp_path / "s/mistakes.csv")] == ["a.csv (0.0 to 0.7)"]


def test_smooth_rows_without_a_clock_draw_a_question(tmp_path):
    rows = [(*np.sin(at / 9 + np.arange(3)), "ab"[at // 40]) for at in range(80)]
    data = write_table(tmp_path / "a.csv", ("x", "y1", "z", "label"), *rows)
    with pytest.raises(UserError, match=r"(?s)--window 64.*--rows series"):
        read(data)
    assert [len(read(data, **own)[0]) for own in ({"window": 8}, {"rows": "series"})] == [10, 80]


def test_classes_that_are_named_like_sensors_are_not_joined(tmp_path):
    for number, name in enumerate(["light", "pressure"] * 3):
        rows = zip(20 * STEPS, noise(number), [name] * 40, strict=True)
        write_table(tmp_path / f"{name}_{number // 2}.csv", ("Zeit (s)", "x", "label"), *rows)
    items, facts = read(tmp_path)
    assert (len(items), facts["channel_names"]) == (6, ["x"])


def test_a_column_that_numbers_the_rows_is_no_part_of_a_series(tmp_path):
    rows = [(at, *noise(at)[:3], "ab"[at // 10]) for at in range(20)]
    items, _ = read(write_table(tmp_path / "a.csv", ("nr", "u", "v", "w", "label"), *rows))
    assert [item.length for item in items] == [3] * 20
