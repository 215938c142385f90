"""Values that no measurement gave, which must never give a wrong result without a word."""

import numpy as np
import safetensors.torch
from harness import CLASSIFIER, build, call, exported, train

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
