"""Nothing that is scored has a copy, a near-copy or a member of its group in training."""

import io
import json
import zipfile

import numpy as np
import pytest
from harness import CAPTIONING, CLASSIFIER, MOCO, VAE, build, call, read, train, words, write_table
from PIL import Image, ImageEnhance

from common.cli.catalogue import load_recipe
from common.data.splits import copies
from common.data.splits.copies import find_families, sketches_of
from common.data.splits.holding_out import folding

FAST = "--network rocket --steps 2"
COLUMNS = [f"t{at}" for at in range(32)]


def noise(count, seed, takes=1, jitter=0.0):
    """Rows of (source, label, values...). The labels are arbitrary, so 0.5 is honest."""
    rng = np.random.default_rng(seed)
    sources = rng.normal(size=(count, 32))
    return [
        (f"{seed}-{at}", "ab"[at % 2], *(x + jitter * rng.normal(size=32)).round(4))
        for at, x in enumerate(sources)
        for _ in range(takes)
    ]


def table(path, rows, first="note"):
    return write_table(path, (first, "label", *COLUMNS), *rows)


def families(examples, labels=()):
    return find_families(list(map(str, range(len(examples)))), sketches_of(examples), labels)


@pytest.mark.parametrize(("takes", "jitter"), [(2, 0.01), (3, 0.1), (10, 0.05)])
def test_near_copies_of_series_are_found(takes, jitter):
    series = [np.array(row[2:])[:, None] for row in noise(30, 0, takes, jitter)]
    series[1] = 3 * series[1] + 10
    assert families(series).tolist() == [at - at % takes for at in range(30 * takes)]


def test_many_examples_are_compared_in_parts(monkeypatch):
    monkeypatch.setattr(copies, "COMPARISON_BATCH_SIZE", 100)
    series = [np.array(row[2:])[:, None] for row in noise(300, 0, 2, 0.01)]
    found = families(series)
    assert np.mean(found[::2] == found[1::2]) > 0.97 and len(set(found)) >= 300


def test_examples_that_are_all_alike_or_alike_by_class_are_no_copies():
    rng, labels = np.random.default_rng(0), np.arange(40) % 8
    spectra = 100 * rng.normal(size=(1, 64, 1)) + rng.normal(size=(40, 64, 1))
    templates = rng.normal(size=(8, 64, 1))[labels] + 0.02 * rng.normal(size=(40, 64, 1))
    assert len(set(families(spectra))) == 40
    assert len(set(families(templates, [(label,) for label in labels]))) == 40


def test_a_photograph_saved_again_is_a_near_copy(real_data):
    with zipfile.ZipFile(real_data / "cifar10/test.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")][::10]
        photos = [Image.open(io.BytesIO(archive.read(name))) for name in names]
    again = []
    for photo in photos[:20]:
        ImageEnhance.Brightness(photo.resize((48, 48))).enhance(0.85).save(
            file := io.BytesIO(), "JPEG"
        )
        again.append(Image.open(file).resize((32, 32)))
    found = families([np.asarray(photo) for photo in [*photos, *again]])
    assert found.tolist() == [*range(len(photos)), *range(20)]


def test_noise_scores_chance_when_one_example_is_left_out(tmp_path):
    scores = []
    for seed in range(3):
        data = table(tmp_path / f"{seed}.csv", noise(40, seed))
        scores.append(
            read(train(CLASSIFIER, tmp_path / str(seed), FAST, "--data", data), "results.json")
        )
    assert np.mean([own["val/accuracy"] for own in scores]) == pytest.approx(0.5, abs=0.15)
    assert np.mean([own["val/auroc"] for own in scores]) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(
    ("first", "jitter"), [("note", 0.02), ("Patient ID", 0.6), ("session", 0.6)]
)
def test_relatives_are_left_out_together(tmp_path, run, first, jitter, capsys):
    data = table(tmp_path / "a.csv", noise(30, 0, 4, jitter), first)
    assert read(train(CLASSIFIER, run, FAST, "--data", data), "results.json")["val/accuracy"] < 0.72
    assert ("Groups: 30, by" in capsys.readouterr().err) == (first != "note")
    flattered = train(CLASSIFIER, tmp_path / "other", FAST, "--no-group-related --data", data)
    assert read(flattered, "results.json")["val/accuracy"] > 0.8


@pytest.mark.parametrize("split", ["--val-fraction 0.3", "--folds 3 --fold 1"])
@pytest.mark.parametrize("form", ["near-copies", "array", "logger"])
def test_relatives_are_held_out_together(tmp_path, form, split, run):
    rows = noise(20, 0, 3, 0.02 if form == "near-copies" else 1.0)
    names = [f"{row[0]}/{at}" for at, row in enumerate(rows)]
    data = tmp_path / ("a.npz" if form == "array" else "a.csv")
    if form == "near-copies":
        table(data, [(name, *row[1:]) for name, row in zip(names, rows, strict=True)], "name")
    elif form == "array":
        owners, y, *x = zip(*rows, strict=True)
        np.savez(data, x=np.array(x).T, y=y, subjects=owners, names=names)
    else:
        moments = [
            (n, *r[:2], t, v) for n, r in zip(names, rows, strict=True) for t, v in enumerate(r[2:])
        ]
        write_table(data, ("id", "participant", "label", "time", "v"), *moments)
    with folding(load_recipe(str(CLASSIFIER))[0].parse(words(split))):
        task = build(CLASSIFIER, "--preset small --width 4 --data", data, split)
    trained = {task.data.name_of(at).split("/")[0] for at in range(task.train_size)}
    held = {item.name.split("/")[0] for item in task.evaluation.val}
    assert held and not held & trained and len(held | trained) == 20


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [(MOCO, "photos"), (CLASSIFIER, "photos"), (VAE, "recordings"), (CAPTIONING, "recordings")],
)
def test_a_usual_column_beside_files_is_a_group(recipe, kind, request, tmp_path):
    files = sorted(request.getfixturevalue(kind).glob("*/*"))
    rows = [(file, file.parent.name, "a sound", f"P{at % 3}") for at, file in enumerate(files)]
    data = write_table(tmp_path / "a.csv", ("file_name", "label", "caption", "patient"), *rows)
    task = build(recipe, "--preset small --val-fraction 0.33 --data", data)
    val = task.evaluation.val
    assert len(set(val.groups if recipe == MOCO else (own.group for own in val))) == 1
    assert len(val) == len(files) // 3


def test_a_column_that_only_names_the_classes_is_no_group(tmp_path, run):
    rows = [(f"arm {row[1]}", *row[1:]) for row in noise(20, 0)]
    train(CLASSIFIER, run, FAST, "--data", table(tmp_path / "a.csv", rows, "group"))
    assert "val/accuracy" in read(run, "results.json")


def test_test_examples_with_a_relative_in_training_are_left_out_and_counted(tmp_path, run, capsys):
    known, new = noise(30, 0, 2, 0.6), noise(20, 1)
    copied = [("x", *row[1:]) for row in known[:5]]
    rounded = [("y", row[1], *np.round(row[2:], 1)) for row in known[10:16:2]]
    same_patient = [(known[20][0], *row[1:]) for row in noise(2, 2)]
    data = table(tmp_path / "a.csv", known, "patient")
    test = table(tmp_path / "b.csv", [*copied, *rounded, *same_patient, *new], "patient")
    results = read(
        train(CLASSIFIER, run, FAST, "--data", data, "--test-data", test), "results.json"
    )
    assert results["test/left_out"] == 10

    capsys.readouterr()
    assert call(CLASSIFIER, "evaluate", run, "--data", table(tmp_path / "c.csv", copied + new)) == 0
    said = capsys.readouterr()
    assert json.loads(said.out)["log_loss"] == pytest.approx(results["test/log_loss"], rel=1e-4)
    assert "Left out 5 of 25" in said.err


def test_the_training_data_gives_no_test_figure(tmp_path, run):
    data = table(tmp_path / "a.csv", noise(10, 0))
    results = read(
        train(CLASSIFIER, run, FAST, "--data", data, "--test-data", data), "results.json"
    )
    assert [name for name in results if name.startswith("test/")] == ["test/left_out"]
