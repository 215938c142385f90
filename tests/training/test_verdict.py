"""A run ends with plain sentences, and runs are compared with their noise in mind."""

import re
import shutil

import numpy as np
import pytest
from harness import call, read, read_csv, tool, train, write_table


def series(path, gap, seed=0, classes=3):
    y = np.arange(120) % classes
    x = np.random.default_rng(seed).normal(size=(120, 30)) + gap * y[:, None]
    np.savez(path, x=x, y=y)
    return path


def ending(capsys):
    return capsys.readouterr().err.partition("Finished at step")[2].splitlines()[1:]


def test_the_verdict_comes_first_with_its_interval_and_chance(tmp_path, run, capsys):
    train("classifier", run, "--steps 2 --data", series(tmp_path / "x.npz", 0.4))
    lines = ending(capsys)
    accuracy = read(run, "results.json")["val/accuracy"]
    assert re.fullmatch(
        rf"On 120 validation examples, the accuracy is {accuracy:.3f} \(95 % interval 0\.\d+ to "
        r"0\.\d+\), against 0.333 for always answering the commonest class\.",
        lines[0],
    )
    assert "would most likely help" in lines[1]
    assert "Try next:" in lines


def test_a_model_of_noise_is_called_that_and_is_not_put_to_use(tmp_path, run, capsys):
    train("classifier", run, "--steps 2 --data", series(tmp_path / "x.npz", 0))
    lines = ending(capsys)
    assert "no better than chance" in lines[1]
    assert "Try next:" not in lines


def test_evaluate_says_what_is_left_for_a_person(tmp_path, run, capsys):
    train("classifier", run, "--steps 2 --data", series(tmp_path / "x.npz", 0.8))
    new = series(tmp_path / "new.npz", 0.8, seed=1)
    assert call("classifier", "evaluate", run, "--data", new) == 0
    threshold, left = re.search(
        r"confidence of ([\d.]+), 95 % .* leaves (\d+) of 120", capsys.readouterr().err
    ).groups()
    assert call("classifier", "predict", run, "--data", new, "--output", tmp_path / "p.csv") == 0
    rows = list(enumerate(read_csv(tmp_path / "p.csv")))
    sure = [
        row["label"] == str(i % 3)
        for i, row in rows
        if float(row["confidence"]) >= float(threshold)
    ]
    assert len(sure) == 120 - int(left) and np.mean(sure) >= 0.95


def test_runs_on_the_same_data_share_a_table_and_other_tasks_do_not(tmp_path, capsys):
    data = "--steps 2 --data", series(tmp_path / "x.npz", 0.4)
    train("classifier", tmp_path / "runs/a", *data)
    train("classifier", tmp_path / "runs/b", *data, "--network rocket")
    train("classifier", tmp_path / "runs/unvalidated", *data, "--val-fraction 0")
    train("classifier", tmp_path / "runs/numbers", *data, "--labels regression")
    capsys.readouterr()
    assert tool("compare", tmp_path / "runs", "--output", tmp_path / "curves.png") == 0
    classes, numbers = capsys.readouterr().out.split("\n\n")[2:]
    header, *rows, verdict = classes.splitlines()
    assert [row.split()[0] for row in rows] in (
        ["a", "b", "unvalidated"],
        ["b", "a", "unvalidated"],
    )
    assert {"MB", "ms"} <= set(header.split())
    assert re.search(r"0\.\d+ \(0\.\d+ to 0\.\d+\) +[\d.]+ +[\d.]+", rows[0])
    assert "within noise" in verdict and "same examples: unvalidated" in verdict
    assert "numbers, a run of classifier" in numbers and "other tasks" in numbers


def test_columns_of_several_labels_are_not_called_unused(photos, tmp_path, capsys):
    names = [f"{number}.png" for number in range(24)]
    (flat := tmp_path / "flat").mkdir()
    for name, file in zip(names, photos.rglob("*.png"), strict=True):
        shutil.copy(file, flat / name)
    rows = ([name, i % 2, int(i % 3 == 0), int(i % 5 == 0)] for i, name in enumerate(names))
    write_table(flat / "metadata.csv", ["file_name", "cat", "dog", "owl"], *rows)
    flags = "--preset small --data", flat, "--output", tmp_path / "seen.png"
    assert call("classifier", "inspect", *flags) == 0
    output = "".join(capsys.readouterr())
    assert "cat, dog, owl" in output and "Not used" not in output


@pytest.mark.parametrize("recipe", ["moco", "classifier"])
def test_an_error_follows_no_remark_on_what_is_not_there(recipe, toys, photos, tmp_path, capsys):
    data = series(tmp_path / "x.npz", 1) if recipe == "moco" else photos / "red"
    assert call(recipe, "--data", data, "--output", tmp_path / "run") == 2
    assert not re.search("0 pixels are too small|The labels are", capsys.readouterr().err)
