"""The promise where DDP carries the gradients, in the cases that DDP alone does not survive."""

import sys

import pytest
from harness import (
    ROOT,
    TOY,
    assert_identical,
    distance,
    finish,
    launch_many,
    launcher,
    train,
    weights,
)

from common.core.environment import usable_cores

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

AWKWARD = ROOT / "tests/programs/awkward.py"
QUIET = "--no-noisy --fault-rank 1 --fits 2"
FAULTS = {
    "backward": "--fault backward:memory",
    "coupled-backward": "--loss coupled --fault backward:memory",
    "exact-backward": "--exact --fault backward:memory",
    "optimizer": "--fault optimizer:memory",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    jobs = [(TOY, name, f"{QUIET} {flags}") for name, flags in FAULTS.items()]
    jobs += [
        (AWKWARD, "whole", ""),
        (AWKWARD, "resumed", "--stop-at 3"),
        (AWKWARD, "resumed", ""),
        (AWKWARD, "reentrant", "--kind reentrant"),
        (AWKWARD, "layer-drop", "--kind layer-drop"),
        (AWKWARD, "sparse", "--kind sparse"),
    ]
    output = launch_many(3, [(file, folder / n, flags, False) for file, n, flags in jobs], folder)
    return folder, output


@pytest.mark.parametrize("name", FAULTS)
def test_one_process_out_of_memory_in_mid_step_changes_no_weight(runs, name, run):
    folder, output = runs
    assert output.count("Process 1 ran out of memory") == len(FAULTS)
    train(TOY, run, QUIET, FAULTS[name].partition("--fault ")[0])
    assert distance(weights(folder / name), weights(run)) <= 1e-5


def test_three_processes_resume_to_the_bit(runs):
    assert_identical(runs[0] / "resumed", runs[0] / "whole")


@pytest.mark.parametrize("name", ["whole", "reentrant", "sparse"])
def test_layers_that_are_shared_or_unused_by_turns_train_as_on_one_process(runs, name, run):
    assert distance(weights(runs[0] / name), weights(train(AWKWARD, run))) <= 1e-6


def test_layer_drop_with_reentrant_checkpoints_trains_as_on_one_process(runs, run):
    alone = train(AWKWARD, run, "--kind layer-drop")
    assert distance(weights(runs[0] / "layer-drop"), weights(alone)) <= 1e-6


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's scheduler.")
def test_a_late_thread_of_gloo_does_not_abort_the_exit(tmp_path):
    status, output = finish([*launcher(2), str(ROOT / "tests/programs/late_threads.py")], tmp_path)
    assert output.count("One of 2 processes.") == 2
    assert status == 0, output


def test_work_done_once_gets_all_cores_unless_the_threads_are_fixed(tmp_path):
    command = [*launcher(2), str(ROOT / "tests/programs/lent_cores.py")]
    status, output = finish(command, tmp_path, OMP_NUM_THREADS=None, MKL_NUM_THREADS=None)
    cores = usable_cores()
    assert output.count(f"Of 2 processes: {[cores, max(1, cores // 2), 1, 1, 1]}") == 2, output
    assert status == 0
