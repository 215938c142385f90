"""Failures outside the step: the run is saved first, and the message names the phase."""

import shutil

import pytest
import torch
from harness import (
    LIGHTER,
    TINY_VAE,
    TOY,
    assert_identical,
    build,
    call,
    checkpoints,
    finish,
    launcher,
    process_counts,
    train,
    words,
)

from common import Evaluator, fit
from common.cli.catalogue import load_recipe
from common.core.evaluation import evaluating
from common.core.shipped import recipe_files


@pytest.mark.parametrize(
    ("fault", "phase", "step"), [("evaluate:raise", "Validation", 10), ("load:raise", "Loading", 6)]
)
def test_a_failure_saves_first_and_the_resume_is_the_same_run(run, tmp_path, fault, phase, step):
    flags = "--save-every 100"
    with pytest.raises(ValueError, match=rf"{phase}.* failed after step {step}. The run is saved"):
        train(TOY, run, flags, "--fault-steps 7 --fault", fault)
    assert checkpoints(run) == [step]
    assert_identical(train(TOY, run, flags), train(TOY, tmp_path / "unbroken", flags))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_failure_in_another_process_saves_too(run):
    flags = "--save-every 100 --fault evaluate:raise --fault-rank 1"
    status, output = finish(launcher(2) + words(TOY, flags, "--output", run), run.parent)
    assert status and "Validation failed after step 10" in output
    assert (process_counts(run), checkpoints(run)) == ([2], [10])


@pytest.mark.parametrize("name", recipe_files())
def test_validation_takes_smaller_batches_where_memory_runs_out(name):
    torch.manual_seed(0)  # or the weights follow whatever test came before
    task = build(name, LIGHTER.get(name, TINY_VAE), "--val-fraction 0.03")
    if name == "retrieval":  # whose untrained embeddings are so alike that rounding would rank them
        task.model.double()
    evaluator, refusals = Evaluator(torch.device("cpu"), 0), []

    def refuse_large_batches(module, inputs):
        if len(inputs[0]) > 3:
            refusals.append(len(inputs[0]))
            raise torch.OutOfMemoryError("out of memory")

    with evaluating(task.model):
        expected = task.evaluate(task.model, evaluator, task.val).metrics
        first = task.model.content if name == "vae" else task.model.encoder
        (first.stages if name == "retrieval" else first).register_forward_pre_hook(
            refuse_large_batches
        )
        found = task.evaluate(task.model, evaluator, task.val).metrics
    assert refusals
    for metrics in (found, expected):  # votes among an untrained model's near ties flip by rounding
        metrics.pop("positive_first", None)
    assert found == pytest.approx(expected, rel=1e-3, nan_ok=True)


def test_a_sample_whose_file_has_moved_does_not_end_the_run(sounds, run, tmp_path, capsys):
    data = shutil.copytree(sounds, tmp_path / "sounds")
    recipe, _ = load_recipe("captioning")

    def build_then_move(config):
        task = recipe.build(config)
        data.rename(tmp_path / "elsewhere")
        return task

    flags = words(LIGHTER["captioning"], "--steps 2 --val-fraction 0.3 --data", data)
    fit(recipe.parse([*flags, "--output", str(run)]), build_then_move)
    assert "the sample clip-1 could not be made" in capsys.readouterr().err
    assert (run / "results.json").exists() and list(run.glob("samples/*/captions.csv"))


def test_a_run_whose_validation_is_never_finite_is_no_success(run, capsys):
    assert call(TOY, "--fault evaluate:nan --output", run) == 1
    assert "val/loss is not finite" in capsys.readouterr().err
    assert checkpoints(run)[-1] == 20 and not (run / "results.json").exists()
