"""Losses that are means, and recipes that draw from the global generators."""

import re

import pytest
from harness import TOY, assert_identical, distance, history, tool, train, weights

QUIET = "--no-noisy --micro-batch-size 4"


def test_a_declared_mean_trains_like_the_sum(run, tmp_path):
    mean = train(TOY, run, QUIET, "--is-mean --reduction mean")
    total = train(TOY, tmp_path / "sum", QUIET)
    assert distance(weights(mean), weights(total)) < 1e-6
    assert history(mean) == [pytest.approx(row, rel=1e-4) for row in history(total)]


@pytest.mark.parametrize("is_mean", [False, True])
def test_an_undeclared_mean_is_noticed_without_changing_a_bit(run, tmp_path, capsys, is_mean):
    looked_at = train(TOY, run, f"--is-mean={is_mean} --reduction none")
    assert ('reduction="mean"' in capsys.readouterr().err) == is_mean
    assert_identical(looked_at, train(TOY, tmp_path / "declared", f"--is-mean={is_mean}"))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_verify_finds_a_mean_by_comparing_micro_batch_sizes(capsys):
    assert tool("verify", TOY, "--no-noisy --is-mean") == 1
    output = capsys.readouterr().out
    assert "Device: cpu" in output and "Micro-batches of 4 against 2: DIFFERENT" in output
    assert re.search(r"Likely cause: .* looks like a mean", output)


def test_global_random_numbers_in_load_depend_on_no_worker_and_no_resume(run, tmp_path):
    train(TOY, run, "--global-noise --stop-at 7")
    train(TOY, run, "--global-noise --workers 2")
    assert_identical(run, train(TOY, tmp_path / "unbroken", "--global-noise"))
