"""Input and flags that must never give a wrong result without a word."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import safetensors.torch
from harness import CLASSIFIER, MOCO, RETRIEVAL, build, call, exported, read, read_csv, train, words

from common.commands.catalogue import load_recipe
from common.core.console import progress
from common.core.errors import first_line
from common.core.samples import Spectrograms, Traces
from common.vision.sheets import Sheet, Tile

TINY = "--width 4 --steps 2 --batch-size 8"


def series(path, value=None):
    x = np.random.default_rng(0).normal(size=(12, 30))
    if value:
        x[5, 7] = value
    np.savez(path, x=x, y=np.arange(12) % 2)
    return path


def test_an_overload_reading_is_named_in_training_and_in_prediction(run, tmp_path, capsys):
    bad, output = series(tmp_path / "bad.npz", 9.9e37), tmp_path / "out.csv"
    assert call(CLASSIFIER, TINY, "--data", bad, "--output", run) == 2
    assert call(CLASSIFIER, TINY, "--skip-bad-files --data", bad, "--output", run) == 0
    assert call(CLASSIFIER, "predict", run, "--data", bad, "--output", output) == 2
    assert capsys.readouterr().err.count("bad.npz, row 5, has the value 9.9e+37") == 3
    assert not output.exists()


def test_a_suspicious_value_draws_a_warning(tmp_path, capsys):
    build(CLASSIFIER, TINY, "--data", series(tmp_path / "odd.npz", -99999))
    assert "row 5, has the value -1e+05" in capsys.readouterr().err


def test_predictions_that_are_not_finite_are_an_error(run, tmp_path, capsys):
    data = series(tmp_path / "data.npz")
    tensors = exported(train(CLASSIFIER, run, TINY, "--data", data))
    tensors["standardise.spread"] *= 1e-38
    safetensors.torch.save_file(tensors, run / "model/model.safetensors")
    assert call(CLASSIFIER, "predict", run, "--data", data, "--output", tmp_path / "out.csv") == 1
    assert call(CLASSIFIER, "evaluate", run, "--data", data) == 1
    assert capsys.readouterr().err.count("output is not finite for 0, 1") == 2


def test_every_gallery_is_searched_and_a_replaced_file_is_mentioned(
    run, pictures, tmp_path, capsys
):
    train(RETRIEVAL, run, TINY, "--val-fraction 0 --data", pictures)
    old, new, hits = tmp_path / "old.npz", tmp_path / "new.npz", tmp_path / "hits.csv"
    for folder, file in (("1", old), ("2", new), ("3", new)):
        assert call(RETRIEVAL, "embed", run, "--data", pictures / folder, "--output", file) == 0
    assert capsys.readouterr().err.count("in place of the file that was there") == 1
    flags = ("--query", next(pictures.glob("1/*")), "--top 99 --output", hits)
    assert call(RETRIEVAL, "search", run, "--gallery", old, "--gallery", new, *flags) == 0
    found = Counter(row["file_name"].partition(": ")[0] for row in read_csv(hits))
    sizes = [len(list(pictures.glob(f"{folder}/*"))) for folder in "13"]
    assert found == {str(old): sizes[0], str(new): sizes[1]}
    galleries = ("--gallery", pictures / "1", "--gallery", pictures / "3")
    assert call(RETRIEVAL, "search", run, *galleries, *flags, "--sheet", tmp_path / "s.png") == 0


def test_a_repeated_path_that_is_dropped_is_named(capsys):
    load_recipe("classifier")[0].parse(words("--data a --data b --lr 1 --lr 2"))
    assert (
        capsys.readouterr().err == "Warning: --data takes one value, so b is used and a is not.\n"
    )


def test_moco_reports_no_loss_from_one_image(run, pictures):
    flags = "--round-size 8 --val-fraction 0.001 --data"
    assert "val/loss" not in read(train(MOCO, run, TINY, flags, pictures), "results.json")


def test_an_error_that_starts_with_a_newline_is_still_quoted():
    assert first_line(ImportError("\n  It needs timm.\nInstall it.")) == "It needs timm"


def test_a_sheet_draws_accents_and_cyrillic_as_letters():
    tile = Tile(np.zeros((8, 8, 3), np.uint8))
    assert len({Sheet([[tile]], notes=[letter]).render() for letter in "éèжю"}) == 4


def test_the_end_of_a_long_title_is_drawn():
    titles = [f"1. {'Red-Grapefruit-Juice-' * 4}Large, taken for {guess}" for guess in "AB"]
    tile, values = Tile(np.zeros((8, 8, 3), np.uint8)), np.eye(4)
    assert len({Sheet([[tile]], notes=[title]).render() for title in titles}) == 2
    assert len({Traces({title: values}).render() for title in titles}) == 2
    assert len({Spectrograms({title: values}, 100).render() for title in titles}) == 2


def test_the_time_left_follows_the_recent_pace(monkeypatch, capsys):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("common.core.console.time", SimpleNamespace(monotonic=lambda: clock.now))
    with progress("Training", 1000) as show:
        for done in (1, 2, 3, 103, 203, 303, 400):
            clock.now += 10
            show(done, "")
    assert capsys.readouterr().err.splitlines()[-1].endswith("0:01:01 left")
