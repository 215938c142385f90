"""Numbers as the classifier's targets."""

import json

import numpy as np
import pytest
from harness import CLASSIFIER, call, read, read_csv, scored_on_itself, train, write_table
from PIL import Image
from sklearn import metrics

from common.core.samples import Sound
from common.data.tables.labels import are_measurements


def tones(count, seed):
    """Series, and for each its pace and its offset."""
    rng = np.random.default_rng(seed)
    y = np.c_[rng.uniform(0.3, 1.2, count), rng.uniform(-300, 300, count)].astype("f")
    x = 100 * np.sin(y[:, :1] * np.arange(32) + rng.uniform(0, 7, (count, 1))) + y[:, 1:]
    return x, y


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([{f"{n / 7}": 1} for n in range(80)], True),
        ([{f"{n},5": 1} for n in range(20)], True),
        ([{"height": 1.7, "weight": 60 + n} for n in range(5)], True),
        ([{str(n % 40): 1} for n in range(80)], False),
        ([{str(n % 3 / 2): 1} for n in range(80)], False),
        ([{"cat": 0.2 * n, "dog": 0.9} for n in range(5)], False),
        ([{"cat": n + 0.5, "dog": 99.5 - n} for n in range(5)], False),
        ([{"cat": n, "dog": 7} for n in range(5)], False),
    ],
)
def test_measurements_are_told_from_classes_shares_and_votes(labels, expected):
    assert are_measurements(labels) == expected


@pytest.mark.parametrize("flags", ["--network rocket", "--width 8 --steps 150 --distortion 0"])
def test_one_number_is_recognised_and_scored_as_scikit_learn_does(tmp_path, run, capsys, flags):
    for name, seed in (("a", 0), ("b", 1)):
        x, y = tones(80, seed)
        np.savez(tmp_path / name, x=x, y=y[:, 0])
    new, output = tmp_path / "b.npz", tmp_path / "p.csv"
    train(CLASSIFIER, run, "--data", tmp_path / "a.npz", flags)
    assert call(CLASSIFIER, "predict", run, "--data", new, "--output", output) == 0
    predicted, true = [float(row["value"]) for row in read_csv(output)], y[:, 0]
    assert call(CLASSIFIER, "evaluate", run, "--data", new, "--samples", tmp_path) == 0
    found = json.loads(capsys.readouterr().out)
    expected = {
        "mae": metrics.mean_absolute_error(true, predicted),
        "rmse": metrics.root_mean_squared_error(true, predicted),
        "r2": metrics.r2_score(true, predicted),
    }
    assert found == pytest.approx(expected, abs=1e-5) and found["r2"] > 0.8
    assert (tmp_path / "predicted_against_true.png").is_file()


def test_several_numbers_of_either_sign_keep_their_names(tmp_path, run):
    header = ("Pace", "Offset", *(f"t{n}" for n in range(32)))
    known, new = (
        write_table(tmp_path / f"{seed}.csv", header, *np.hstack(tones(80, seed)[::-1]))
        for seed in range(2)
    )
    flags = "--label-column pace,offset --network rocket"
    results = read(
        train(CLASSIFIER, run, "--data", known, "--test-data", new, flags), "results.json"
    )
    assert min(results["test/r2_Pace"], results["test/r2_Offset"]) > 0.8
    assert call(CLASSIFIER, "predict", run, "--data", new, "--output", tmp_path / "p.csv") == 0
    assert list(read_csv(tmp_path / "p.csv")[0]) == [
        "name",
        "Pace",
        "Offset",
        "unknown",
        "anomaly_score",
    ]


def test_a_label_that_is_no_number_is_named(tmp_path, run, capsys):
    data = write_table(tmp_path / "a.csv", ("label", "t0", "t1"), (1.5, 1, 2), ("tall", 3, 4))
    assert call(CLASSIFIER, "--data", data, "--output", run, "--labels regression") == 2
    assert "has 'tall' where a number belongs" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".png", ".wav"])
def test_images_and_sounds_with_a_column_of_numbers(tmp_path, run, suffix):
    data, levels = tmp_path / "data", np.linspace(0.1, 0.9, 24).round(3)
    rows = [(f"{at}{suffix}", level) for at, level in enumerate(levels)]
    write_table(data / "metadata.csv", ("file_name", "level"), *rows)
    for name, level in rows:
        if suffix == ".png":
            Image.new("L", (16, 16), int(255 * level)).save(data / name)
        else:
            (data / name).write_bytes(Sound(np.sin(level * np.arange(4000)) / 2, 16000).render())
    flags = "--width 8 --steps 120 --batch-size 12 --jitter 0 --distortion 0"
    train(CLASSIFIER, run, *scored_on_itself(data), flags)
    assert read(run, "results.json")["test/r2"] > 0.8
