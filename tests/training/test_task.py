"""A task's groups of fields, and what is refused when it is made."""

from dataclasses import replace

import pytest
import torch
from harness import TOY, call

from common import Config, Evaluation, Export, Objective, Task, UserError, fit

NEEDED = dict(
    model=torch.nn.Linear(1, 1),
    train_size=4,
    load=lambda examples: torch.ones(len(examples.indices), 1),
    forward=lambda model, batch, step: {"loss": model(batch).square().sum()},
)


def evaluate(model, evaluator, data):
    raise AssertionError("making a task evaluates nothing")


def test_a_field_may_be_given_in_its_group_or_directly():
    grouped = Task(**NEEDED, evaluation=Evaluation(evaluate=evaluate, val=[1], best_by="f1"))
    assert grouped == Task(**NEEDED, evaluate=evaluate, val=[1], best_by="f1")
    assert grouped.best_by == "f1"
    changed = replace(grouped, val=[2], weight=len)
    assert (changed.evaluation.val, changed.evaluation.best_by) == ([2], "f1")
    assert changed.objective == Objective(weight=len)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"val": [1]}, "`val` data and no `evaluate`"),
        ({"test": [1]}, "`test` data and no `evaluate`"),
        ({"model": "resnet"}, "Task.model must be a torch.nn.Module"),
        ({"load": None}, "Task.load must be a function"),
        ({"weight": 3}, "Task.weight must be a function"),
        ({"evaluate": "accuracy"}, "Task.evaluate must be a function"),
        ({"assets": {"mean": torch.ones(2)}}, "must hold JSON values"),
        ({"evaluation": Export()}, "must be a common.Evaluation"),
    ],
)
def test_a_faulty_task_is_refused_when_it_is_made(fault, message):
    with pytest.raises(UserError, match=message):
        Task(**NEEDED | fault)


def test_a_mistyped_field_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean evaluate"):
        Task(**NEEDED, evalute=evaluate)


def test_only_the_command_line_retunes_the_allocator(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("common.training.fit.keep_freed_memory", lambda: calls.append(1))
    fit(Config(steps=1, output=str(tmp_path / "library")), lambda config: Task(**NEEDED))
    assert not calls
    assert call(TOY, "--steps 1 --output", tmp_path / "command") == 0
    assert calls == [1]
