"""`find-lr` and `--fit-minutes`."""

import json
import time

import numpy as np
import pytest
import torch
import yaml
from harness import TOY, call, finish, history, launcher, read, words

from common import Config, Task, UserError, fit
from common.cli.flags import parse_settings
from common.training.rehearsal import RangeTest, range_test


def bowl(curvature):
    """Plain gradient descent on this diverges from a rate of 2 / curvature."""

    def build(config):
        model = torch.nn.Linear(1, 1, bias=False)
        return Task(
            model=model,
            train_size=8,
            load=lambda examples: torch.ones(len(examples.indices), 1),
            forward=lambda model, x, step: {"loss": curvature / 2 * (model(x) - 5).square().sum()},
        )

    return build


@pytest.mark.parametrize("curvature", [3, 300])
def test_the_suggested_rate_follows_the_curvature_and_not_the_given_rate(curvature):
    low, high = (range_test(Config(optimizer="sgd", lr=lr), bowl(curvature)) for lr in (1e-7, 1))
    assert low.suggestion == high.suggestion
    assert 0.05 / curvature < low.suggestion < 2 / curvature


@pytest.mark.parametrize("later", [[4, 1.5], [2.5, 1e12]], ids=["a deeper valley", "an explosion"])
def test_the_suggested_rate_lies_in_the_first_valley(later):
    exponents = np.linspace(-6, 2, 320)
    losses = np.interp(exponents, [-4, -2, -1, 1], [8, 2, *later])
    assert 0.004 < RangeTest(10**exponents, losses).suggestion < 0.01


def test_find_lr_prints_json_and_leaves_only_its_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert call(TOY, "find-lr --output mine") == 0
    assert 1e-3 < json.loads(capsys.readouterr().out)["lr"] < 10
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["runs", "toy-lr.png"]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_find_lr_gives_the_same_rate_on_two_processes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert call(TOY, "find-lr --micro-batch-size 6") == 0
    status, output = finish(launcher(2) + words(TOY, "find-lr --micro-batch-size 6"), tmp_path)
    assert status == 0, output
    assert output.count(capsys.readouterr().out) == 1


def test_fit_minutes_ends_a_whole_schedule_in_the_time_and_a_resume_keeps_its_steps(
    run, monkeypatch
):
    now = [0.0]  # a clock by which a step takes a second, and nothing else takes time
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def build(config):
        task = bowl(1)(config)

        def forward(model, x, step):
            now[0] += torch.is_grad_enabled() and len(x) == config.batch_size
            return task.forward(model, x, step)

        return Task(
            model=task.model, train_size=8, load=task.load, forward=forward, reduction="sum"
        )

    flags = {"fit_minutes": 2, "warmup_steps": 200, "output": str(run), "log_every": 1}
    fit(Config(**flags, stop_at=30), build)
    stored = yaml.safe_load((run / "config.yaml").read_text())
    fit(Config(**flags), build)
    assert 110 <= now[0] <= 120
    assert read(run, "results.json")["step"] == stored["steps"]
    assert stored["warmup_steps"] == pytest.approx(stored["steps"] / 5, abs=1)
    assert stored["fit_minutes"] is None
    assert history(run)[-1]["train/lr"] < 1e-6


def test_a_length_cannot_be_given_twice():
    with pytest.raises(UserError, match="either --steps or --fit-minutes"):
        parse_settings(Config, {"steps": 5, "fit_minutes": 1}, None)
