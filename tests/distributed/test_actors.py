"""Actors and rounds: the same data however it is made, and nothing left however it ends."""

import signal
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
from harness import MOCO, ROOT, Job, assert_identical, build, launch, train, words

from common import UserError
from common.core.errors import LockstepError

pytestmark = pytest.mark.slow

TINY = "--image-size 16 --width 8 --batch-size 8 --micro-batch-size 4 --queue-size 20 --steps 12"
WALKS = f"{TINY} --round-size 24 --passes 2 --walk-length 12 --frame-skip 2 --exact"
DOT = (
    f"{TINY} --env faulty_env:Dot-v0 --val-fraction 0 --actor-timeout-seconds 5 --exact "
    "--frame-skip 1 --walk-length 24 --round-size 48 --passes 1"
)


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tests/programs")
        yield train(MOCO, tmp_path_factory.mktemp("calm") / "run", DOT, "--actors 0")


@pytest.fixture
def fault(calm, monkeypatch, tmp_path):
    """Arms a fault, and afterwards checks that no process is left."""
    before = set(psutil.Process().children(recursive=True))

    def arm(kind, times):
        for name, value in (("FAULT", kind), ("FAULT_TIMES", times), ("FAULT_FOLDER", tmp_path)):
            monkeypatch.setenv(name, str(value))

    yield arm
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.exhaustive
def test_one_and_three_actors_give_the_same_bits_on_a_real_environment(tmp_path):
    flags = WALKS, "--env CartPole-v1"
    one, three = (train(MOCO, tmp_path / n, *flags, "--actors", n) for n in "13")
    assert_identical(three, one)
    assert (one / "samples/step-00000012/views.png").is_file()


@pytest.mark.exhaustive
def test_learner_processes_and_a_pause_in_mid_round_change_no_bit(calm, run):
    train(MOCO, run, DOT, "--actors 1 --stop-at 8")
    launch(2, MOCO, run, DOT, "--actors 2", PYTHONPATH=ROOT / "tests/programs")
    assert_identical(run, calm)


def test_actors_change_no_bit_on_images(pictures, tmp_path):
    flags = TINY, "--data", pictures, "--round-size 40 --blur 0.5"
    assert_identical(*(train(MOCO, tmp_path / n, *flags, "--actors", n) for n in "02"))


def test_each_pass_takes_every_slot_once_in_a_new_order(pictures):
    task = build(MOCO, TINY, "--data", pictures, "--round-size 20 --passes 2")
    passes = [[i for step in range(s, s + 3) for i in task.batches(step)] for s in (1, 4, 7)]
    assert Counter(passes[0]) == Counter(passes[1]) == Counter(range(24))
    assert passes[0] != passes[1]
    assert sorted(passes[2]) == list(range(24, 48))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "news"), [("kill", "killed by SIGKILL"), ("hang", "no progress")])
def test_a_lost_actor_is_replaced_and_changes_no_bit(calm, fault, run, capfd, kind, news):
    fault(kind, 2)
    assert_identical(train(MOCO, run, DOT, "--actors 2"), calm)
    assert capfd.readouterr().err.count(news) == 2


def test_an_actor_that_raises_ends_the_run_with_its_traceback(fault, run):
    fault("raise", 1)
    with pytest.raises(LockstepError, match=r"(?s)faulty_env.py.*the physics broke"):
        train(MOCO, run, DOT, "--actors 2")


def test_actors_are_replaced_only_a_few_times(fault, run):
    fault("kill", 99)
    with pytest.raises(LockstepError, match="after 2 replacements"):
        train(MOCO, run, DOT, "--actors 1 --max-actor-restarts 2")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_leaves_nothing_even_while_an_actor_hangs(run, number, status):
    flags = DOT, "--actors 2 --actor-timeout-seconds 500 --output", run
    faults = {"FAULT": "hang", "FAULT_TIMES": 1, "FAULT_FOLDER": run.parent}
    command, programs = [sys.executable, *words(MOCO, *flags)], ROOT / "tests/programs"
    with Job(command, run.parent / "log", PYTHONPATH=programs, **faults) as job:
        job.until(lambda: (run.parent / "struck-0").exists() and len(job.processes()) == 3)
        maps = [m.path for process in job.processes() for m in process.memory_maps()]
        job.process.send_signal(number)
        assert job.wait() == status, job.output
    assert not [path for path in maps if path.startswith("/dev/shm") and Path(path).exists()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env CartPol-v1", "Did you mean"),
        ("--env CartPole-v1 --env-options '{\"wheels\": 3}'", "do not suit"),
        ("--round-size 10000000000", "smaller --round-size"),
    ],
)
def test_what_cannot_work_is_said_before_training(flags, message):
    with pytest.raises(UserError, match=message):
        build(MOCO, TINY, flags)
