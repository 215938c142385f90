"""The promise where DDP carries the gradients, in the cases that DDP alone does not survive."""

import pytest
from harness import ROOT, TOY, assert_identical, distance, launch_many, train, weights

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("name", ["whole", "reentrant"])
def test_layers_that_are_shared_or_unused_by_turns_train_as_on_one_process(runs, name, run):
    assert distance(weights(runs[0] / name), weights(train(AWKWARD, run))) <= 1e-6
