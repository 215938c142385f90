"""Data as people really have it must give what the clean data gives, in every recipe."""

import json
import os
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from harness import (
    CLASSIFIER,
    build,
    call,
    read,
    read_csv,
    scored_on_itself,
    tool,
    train,
    write_table,
)
from PIL import Image

from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.run.trackers.wandb import _media
from common.series.inputs import read_series

CLASSES = ("Zoé (old)", "[b] two")
WRITERS = {
    ".png": lambda path, rng: Image.fromarray(rng.integers(256, size=(9, 7), dtype="B")).save(path),
    ".wav": lambda path, rng: soundfile.write(path, rng.normal(0, 0.1, 4000), 16_000),
    ".npz": lambda path, rng: np.savez(path, x=rng.normal(size=20)),
}
SUBJECTS = [
    ("vae", ".wav"),
    ("moco", ".png"),
    ("retrieval", ".png"),
    ("captioning", ".wav"),
    *(("classifier", suffix) for suffix in WRITERS),
]
every_subject = pytest.mark.parametrize(("recipe", "suffix"), SUBJECTS)


def make(folder, recipe, suffix, seed=0):
    """Two classes' folders of three files."""
    rng = np.random.default_rng(seed)
    names = [f"{name}/{word}{suffix}" for name in CLASSES for word in ("a", "test_b", "train c")]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        WRITERS[suffix](folder / name, rng)
    if recipe == "captioning":
        rows = ((name, f"sound {number}") for number, name in enumerate(names))
        write_table(folder / "metadata.csv", ("file_name", "caption"), *rows)
    return folder


def seen(recipe, data, *flags):
    """A digest of the training examples' content and labels, and the classes' names."""
    task = build(recipe, "--data", data, *flags)
    return task.fingerprint["training"], task.assets.get("classes")


@every_subject
def test_litter_wrapping_links_and_zips_change_nothing(tmp_path, recipe, suffix):
    expected = seen(recipe, make(tmp_path / "clean", recipe, suffix))
    inner = make(tmp_path / "messy/training data (2)", recipe, suffix)
    first, second = (inner / name for name in CLASSES)
    for folder in (first / ".ipynb_checkpoints", inner / "__MACOSX"):
        folder.mkdir()
        shutil.copy(first / f"a{suffix}", folder)
    for name in (".DS_Store", f"._a{suffix}", "Thumbs.db", "README.txt", "README.md"):
        (first / name).write_text("litter")
    (first / f"a{suffix}").rename(first / f"a{suffix.upper()}")
    first.rename(inner / unicodedata.normalize("NFD", first.name))
    with zipfile.ZipFile(tmp_path / "messy.zip", "w") as archive:
        for path in sorted((tmp_path / "messy").rglob("*"), reverse=True):
            archive.write(path, path.relative_to(tmp_path))
    second.rename(tmp_path / "elsewhere")
    second.symlink_to(tmp_path / "elsewhere")
    (second / "loop").symlink_to(inner)
    assert seen(recipe, tmp_path / "messy") == seen(recipe, tmp_path / "messy.zip") == expected


@pytest.mark.slow
@every_subject
@pytest.mark.parametrize("val", ["val", "Validation", "dev"])
def test_split_folders_are_splits_and_never_classes(tmp_path, recipe, suffix, val):
    for seed, split in enumerate(("train", val, "test")):
        make(tmp_path / "training set" / split, recipe, suffix, seed)
    task = build(recipe, "--data", tmp_path)
    assert (len(task.val), len(task.test)) == (6, 6)
    assert seen(recipe, tmp_path) == seen(
        recipe, tmp_path / "training set/train", "--val-fraction 0"
    )


@every_subject
def test_bad_files_are_listed_together_or_skipped(tmp_path, capsys, recipe, suffix):
    data = make(tmp_path / "data", recipe, suffix)
    expected = seen(recipe, data)
    bad = [f"{CLASSES[0]}/0{suffix}", f"{CLASSES[1]}/z{suffix}"]
    for name in bad:
        (data / name).write_text("<html>")
    if recipe == "captioning":
        with (data / "metadata.csv").open("a", encoding="utf-8") as table:
            table.writelines(f"{name},a caption\n" for name in bad)
    assert call(recipe, "--preset small --data", data, "--output", tmp_path / "run") == 2
    message = capsys.readouterr().err
    assert all(words in message for words in (*bad, "2 files cannot be used", "--skip-bad-files"))
    assert not (tmp_path / "run").exists()
    assert seen(recipe, data, "--skip-bad-files") == expected
    skipped = build(recipe, "--data", data, "--skip-bad-files").reading.report.skipped
    assert set(skipped) == {str(data / name) for name in bad}


@pytest.mark.slow
@every_subject
def test_inspect_tells_what_would_be_trained_on(tmp_path, capsys, recipe, suffix):
    data = make(tmp_path / "data", recipe, suffix)
    first = data / CLASSES[0]
    shutil.copy(first / f"a{suffix}", first / f"test_b{suffix}")
    (data / "notes.pdf").touch()
    (data / ".DS_Store").touch()
    other = make(tmp_path / "other", recipe, suffix, seed=1)
    shutil.copy(first / f"a{suffix}", other / CLASSES[1] / f"train c{suffix}")
    flags = "--data", data, "--test-data", other, "--val-fraction 0 --output", tmp_path / "b.png"
    assert call(recipe, "inspect", *flags) == 0
    report = capsys.readouterr().out
    assert "test: 6 " in report
    assert f"Ignored hidden or system files (1):\n  {data / '.DS_Store'}" in report
    assert "notes.pdf" in report
    assert "metadata.csv" not in report
    assert f"trained on too (1):\n  {CLASSES[1]}/train c{suffix} = {CLASSES[0]}/a{suffix}" in report
    assert {".png": "width: 7 px", ".wav": "duration: 0.2", ".npz": "length: 20"}[suffix] in report
    if recipe == "captioning":
        assert "Ignored copies of a clip" in report
    else:
        assert "Duplicates in train (1)" in report
        assert f"        3        3  {CLASSES[1]}\n" in report
    assert np.asarray(Image.open(tmp_path / "b.png")).std() > 10


def test_training_prints_the_short_form(tmp_path, capsys):
    data = make(tmp_path / "data", "retrieval", ".png")
    (data / "notes.pdf").touch()
    build("retrieval", "--data", data, "--test-data", data)
    notices = capsys.readouterr().err
    assert "train: 6 images, 2 classes" in notices
    assert "Ignored files that are not image files (1)" in notices
    assert "Left out 6 of 6 test examples" in notices


@pytest.mark.parametrize(
    ("delimiter", "encoding", "end"),
    [(";", "utf-8-sig", "\r\n"), ("\t", "utf-16", "\r"), (";", "cp1252", "\n")],
)
def test_a_spreadsheets_table_is_the_clean_one(tmp_path, delimiter, encoding, end):
    data = make(tmp_path, "classifier", ".png")
    names = sorted(path.relative_to(data).as_posix() for path in data.glob("*/*"))
    rows = [(name, f"{n / 8}", f"{1 - n / 8}", 'a "b"; c\nd') for n, name in enumerate(names)]
    write_table(data / "metadata.csv", ("file_name", "p_é", "p_b", "note"), *rows)
    expected = seen("classifier", data)
    rows = [
        (n.replace("/", "\\"), a.replace(".", ","), b.replace(".", ","), '"a ""b""; c\nd"')
        for n, a, b, _ in rows
    ]
    lines = [
        "Votes of 2024",
        "",
        delimiter.join([" Picture ID ", "p_é", "p_b", "Note"]),
        delimiter * 3,
    ]
    (data / "metadata.csv").write_bytes(
        end.join([*lines, *map(delimiter.join, rows)]).encode(encoding)
    )
    assert seen("classifier", data, "--file-column 'picture id'") == expected


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("table", ["metadata.csv", "Labels.csv"])
def test_a_table_of_labels_goes_before_the_folders(tmp_path, suffix, table):
    data = make(tmp_path, "classifier", suffix)
    names = sorted(path.relative_to(data).as_posix() for path in data.glob("*/*"))[::-1]
    write_table(
        data / table, ("File", "Class", "who"), *zip(names, "xyzxyz", "aabbcc", strict=True)
    )
    task = build("classifier", *scored_on_itself(data), "--group-column who")
    assert [(item.name, *item.label) for item in task.test] == list(
        zip(names, "xyzxyz", strict=True)
    )


def test_a_labels_table_about_something_else_is_passed_over(tmp_path):
    expected = seen("vae", make(tmp_path, "vae", ".wav"))
    write_table(tmp_path / "labels.csv", ("number", "meaning"), (0, "cat"))
    assert seen("vae", tmp_path) == expected


def test_a_zip_with_unflagged_utf8_names_keeps_its_accents(tmp_path):
    data = make(tmp_path / "data", "classifier", ".png")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in data.glob("*/*"):
            archive.write(path, path.relative_to(data).as_posix().replace("é", "%%"))
    content = (tmp_path / "a.zip").read_bytes().replace(b"Zo%%", "Zoé".encode())
    (tmp_path / "a.zip").write_bytes(content)
    assert seen("classifier", tmp_path / "a.zip") == seen("classifier", data)


def test_series_in_class_folders_are_not_split_by_their_names(tmp_path):
    for name in ("a/train_1", "a/test_2", "b/train_3"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(tmp_path / name, x=np.ones(5))
    assert {
        split: len(part)
        for split, part in read_series(str(tmp_path), ReaderOptions(Reading())).items()
    } == {"train": 3}


@pytest.mark.parametrize("recipe", ["vae", "classifier", "captioning"])
def test_silence_a_few_samples_and_mixed_rates_train(tmp_path, recipe):
    data = make(tmp_path / "data", recipe, ".wav")
    first, second = (data / name for name in CLASSES)
    soundfile.write(first / "a.wav", np.zeros(9000), 8000)
    soundfile.write(second / "a.wav", np.full((3, 2), 0.1), 44_100)
    flags = "--preset small --steps 3 --batch-size 6 --val-fraction 0 --max-skipped-steps 1"
    assert (train(recipe, tmp_path / "run", "--data", data, flags) / "results.json").is_file()


def test_names_stay_text_and_commands_skip_bad_files_too(tmp_path, capsys):
    data, output = make(tmp_path / "data", "classifier", ".png"), tmp_path / "p.csv"
    names = ["-1", "<b>$x^$", "=SUM(A1)", "[bold]\x1b[2J", "[bold]\x1b[2J", "-1"]
    files = sorted(os.path.relpath(path, data) for path in data.glob("*/*"))
    write_table(data / "metadata.csv", ("photo", "label"), *zip(files, names, strict=True))
    (data / files[-1]).write_text("<html>")
    flags = "--file-column photo --skip-bad-files --steps 1 --no-group-related --test-data", data
    run = train("classifier", tmp_path / "run", "--data", data, *flags)
    notices = capsys.readouterr().err
    assert "[bold]\\x1b[2J" in notices
    assert "\x1b" not in notices
    assert files[-1] in json.dumps(read(run, "run.json")["skipped_files"], ensure_ascii=False)
    classes = [row["class"] for row in read_csv(run / "samples/test/classes.csv")]
    assert classes == ["-1", "<b>$x^$", "'=SUM(A1)", "[bold]\x1b[2J"]
    table = _media({"classes": run / "samples/test/classes.csv"})["classes"]
    assert table.get_column("class") == names[:4]
    predict = "predict", run, "--data", data, "--output", output
    assert call("classifier", *predict) == 2
    assert call("classifier", *predict, "--skip-bad-files") == 0
    assert [row["name"] for row in read_csv(output)] == files[:-1]


def test_run_folders_and_our_pictures_are_never_data(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pictures, tmp_path / "here"))
    flags = "--data . --output runs/a --width 4 --steps 4 --eval-every 2 --val-fraction 0.2"
    assert call(CLASSIFIER, flags, "--stop-at 2") == 0
    assert call(CLASSIFIER, "inspect", flags) == tool("compare runs/a") == 0
    assert len(list(Path("runs").rglob("*.png"))) > 3
    assert call(CLASSIFIER, flags) == 0
    assert len(read(Path("runs/a"), "model/model.json")["assets"]["classes"]) == 10
