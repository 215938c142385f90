"""Workers and actors where processes are spawned, and where shared memory is short."""

import json
import sys

import pytest
import torch
from harness import (
    LIGHTER,
    ROOT,
    TINY_VAE,
    TOY,
    assert_identical,
    finish,
    read,
    tool,
    train,
    words,
)

from common import Config, Task, UserError, fit
from common.core.shipped import recipe_files
from common.distributed import child_processes as spawning
from common.training.loader import useful_workers

SHORT = "--steps 3 --batch-size 8 --val-fraction 0"


@pytest.mark.exhaustive
@pytest.mark.slow
def test_every_recipe_gives_the_same_bits_with_spawned_helpers_as_on_windows(
    tmp_path, photos, recordings, tiny_model
):
    assert tool("pack --data", recordings, "--output", tmp_path / "shards") == 0
    subjects = {name: (name, LIGHTER.get(name, TINY_VAE)) for name in recipe_files()}
    subjects |= {
        "own": (TOY, ""),
        "streamed": (
            "classifier",
            "--stream --encoder",
            tiny_model("whisper"),
            "--data",
            tmp_path / "shards",
        ),
        "unstored": ("classifier", "--width 4 --cache-gb 1e-9 --data", photos),
        "cached": ("classifier", "--data", photos, "--backbone", tiny_model("dinov2")),
        "speech": ("vae", "--data", recordings, "--encoder", tiny_model("whisper"), "--channels 8"),
    }
    jobs = [
        {
            "recipe": str(recipe),
            "flags": words(*flags, SHORT, "--workers 1 --output", f"{name}-spawned"),
            "double": False,
        }
        for name, (recipe, *flags) in subjects.items()
    ]
    (tmp_path / "plan.json").write_text(json.dumps(jobs))
    program = ROOT / "tests/programs/as_on_windows.py"
    status, output = finish([sys.executable, str(program), "plan.json"], tmp_path, 600)
    assert status == 0, output
    for name, (recipe, *flags) in subjects.items():
        assert_identical(
            tmp_path / f"{name}-spawned", train(recipe, tmp_path / name, *flags, SHORT)
        )


def task_with(load):
    def forward(model, x, step):
        return {"loss": model(x).square().sum()}

    return lambda _: Task(model=torch.nn.Linear(2, 1), train_size=8, load=load, forward=forward)


def test_a_task_that_cannot_be_sent_to_a_spawned_worker_is_told_so(run, monkeypatch):
    monkeypatch.setattr(spawning, "forks", lambda: False)
    rows = (torch.ones(2) for _ in range(99))

    def load(examples):
        return next(rows).expand(len(examples.indices), 2)

    with pytest.raises(UserError, match=r"can be pickled.*--workers 0"):
        fit(Config(output=str(run), workers=1), task_with(load))


def test_workers_go_on_when_shared_memory_is_full(run, monkeypatch):
    def full(*_, **__):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    config = Config(output=str(run), workers=2, steps=6, timeout_seconds=20)
    fit(config, task_with(lambda examples: torch.ones(len(examples.indices), 2)))
    assert read(run, "results.json")["step"] == 6


@pytest.mark.parametrize(
    ("loading", "working", "steps", "workers"),
    [(0.001, 0.1, 10**6, 0), (0.1, 0.01, 20, 0), (0.02, 0.01, 10**4, 3), (1, 0.01, 10**4, 7)],
)
def test_workers_follow_the_loading_time_and_the_cores(
    monkeypatch, loading, working, steps, workers
):
    monkeypatch.setattr("common.core.environment.usable_cores", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert useful_workers([(loading, working)] * 3, steps) == workers


def test_a_given_number_of_workers_is_kept():
    assert Config().auto_workers and not Config(workers=0).auto_workers
