"""A rare class is chosen sooner, and its probability stays what it is."""

import numpy as np
import pytest
from harness import CLASSIFIER, call, read, read_csv, train

from common import load_predictor


def save(path, count, shift, seed, several=False):
    """One series in fifty is of the rare class, whose level is higher by `shift`."""
    rng, is_rare = np.random.default_rng(seed), np.arange(count) % 50 == 0
    x = rng.normal(size=(count, 1)) + shift * is_rare[:, None] + rng.normal(0, 0.1, (count, 8))
    y = np.c_[is_rare, np.arange(count) % 2] if several else np.where(is_rare, "rare", "usual")
    np.savez(path, x=x, y=y)
    return path


@pytest.mark.exhaustive
@pytest.mark.parametrize("several", [False, True])
def test_it_is_found_more_often_and_no_probability_changes(tmp_path, several):
    known, new = (save(tmp_path / f"{n}.npz", n, 2.5, n, several) for n in (1000, 2000))
    flags = "--data", known, "--test-data", new, "--preset small --width 4 --steps 150"
    favoured = train(CLASSIFIER, tmp_path / "favoured", *flags, "--val-fraction 0")
    plain = train(CLASSIFIER, tmp_path / "plain", *flags, "--val-fraction 0 --no-favour-rare")
    ours, theirs = read(favoured, "results.json"), read(plain, "results.json")
    more, fewer = (read_csv(run / "samples/test/classes.csv")[0] for run in (favoured, plain))
    assert float(more["recall"]) > 1.05 * float(fewer["recall"]) > 0
    for name in ("test/brier", "test/calibration_error"):
        assert ours[name] == theirs[name]
    assert call(CLASSIFIER, "predict", favoured, "--data", new, "--output", tmp_path / "p.csv") == 0
    written = [row["label"] for row in read_csv(tmp_path / "p.csv")]
    assert written == load_predictor(favoured).predict(new) != load_predictor(plain).predict(new)


def test_a_class_that_cannot_be_learned_is_not_invented_and_is_named(tmp_path, run, capsys):
    known, new = (save(tmp_path / f"{n}.npz", 300, 0, n) for n in (0, 1))
    train(CLASSIFIER, run, "--data", known, "--test-data", new, "--network rocket")
    assert read(run, "results.json")["test/accuracy"] > 0.97
    assert "The model nearly never finds rare (0 of 6)." in capsys.readouterr().err
