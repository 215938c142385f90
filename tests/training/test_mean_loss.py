"""Losses that are means, and recipes that draw from the global generators."""

import pytest
from harness import TOY, assert_identical, call, distance, history, train, weights

QUIET = "--no-noisy --micro-batch-size 4"


def test_a_declared_mean_trains_like_the_sum(run, tmp_path):
    mean = train(TOY, run, QUIET, "--is-mean --reduction mean")
    total = train(TOY, tmp_path / "sum", QUIET)
    assert distance(weights(mean), weights(total)) < 1e-6
    assert history(mean) == [pytest.approx(row, rel=1e-4) for row in history(total)]


@pytest.mark.parametrize("noise", ["--no-noisy", "--noisy"])
def test_an_undeclared_mean_does_not_start(run, capsys, noise):
    assert call(TOY, noise, "--is-mean --reduction none --output", run) == 2
    assert 'reduction="mean"' in capsys.readouterr().err
    assert not run.exists()


def test_global_random_numbers_in_load_depend_on_no_worker_and_no_resume(run, tmp_path):
    train(TOY, run, "--global-noise --stop-at 7")
    train(TOY, run, "--global-noise --workers 2")
    assert_identical(run, train(TOY, tmp_path / "unbroken", "--global-noise"))
