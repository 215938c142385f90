"""The same experiment on 1, 2 and 3 processes, for the toy and for every file in recipes/."""

import pytest
from harness import (
    LIGHTER,
    TOY,
    assert_identical,
    distance,
    history,
    launch_many,
    process_counts,
    weights,
)

from common.commands.catalogue import recipe_files

pytestmark = pytest.mark.slow

# 11 examples in micro-batches of 3, 3, 3, 2: uneven in size, and over 3 processes in number.
SGD = (
    "--steps 20 --batch-size 11 --micro-batch-size 3 --optimizer sgd --lr 0.01 --momentum 0.9 "
    "--warmup-steps 2 --clip-norm 5 --log-every 3 --eval-every 20 --val-fraction 0.03 --keep 9"
)
EXACT = f"{SGD} --exact --optimizer adam --lr 0.002 --ema 0.9 --micro-batch-size 2"

SUBJECTS = {
    "tokens": (TOY, ""),
    "coupled": (TOY, "--loss coupled"),
    # Two micro-batches leave a third process idle, as does a single validation example.
    "tokens-idle": (TOY, "--batch-size 4 --val-size 1"),
    "coupled-idle": (TOY, "--loss coupled --batch-size 4 --val-size 1"),
    **{name: (file, LIGHTER.get(name, "")) for name, file in recipe_files().items()},
    "vae": ("vae", "--lambda-adversary 1"),
    "vae-encoder": (
        "vae",
        "--encoder {whisper} --channels 8 --data {speech} --pairs 2 --val-fraction 0.2",
    ),
}
every_subject = pytest.mark.parametrize("subject", SUBJECTS)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model, recordings):
    """(subject, way, processes) -> run folder."""
    folder = tmp_path_factory.mktemp("promise")

    def path(subject, way, processes=""):
        return folder / f"{subject}-{way}{processes}"

    for processes, pause in ((1, "--stop-at 7"), (3, "--stop-at 14"), (2, "")):
        jobs = []
        for subject, (file, own) in SUBJECTS.items():
            own = own.format(whisper=tiny_model("whisper"), speech=recordings)
            jobs += [
                (file, path(subject, "fp32", processes), f"{SGD} {own}", False),
                (file, path(subject, "fp64", processes), f"{SGD} {own}", True),
                (file, path(subject, "exact", processes), f"{EXACT} {own}", False),
                (file, path(subject, "moved"), f"{SGD} {own} {pause}", False),
                (file, path(subject, "moved-exact"), f"{EXACT} {own} {pause}", False),
            ]
            if processes < 3:
                resumed = path(subject, "resumed", processes)
                jobs += [
                    (file, path(subject, "workers", processes), f"{SGD} {own} --workers 2", False),
                    (file, resumed, f"{SGD} {own} --stop-at 8", False),
                    (file, resumed, f"{SGD} {own}", False),
                ]
        launch_many(processes, jobs, folder)
    return path


@every_subject
@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp64", 1e-10)])
def test_process_count_changes_no_weight(runs, subject, processes, precision, tolerance):
    one, several = runs(subject, precision, 1), runs(subject, precision, processes)
    assert distance(weights(one), weights(several)) <= tolerance


@every_subject
def test_the_compared_runs_really_train(runs, subject):
    run = runs(subject, "moved")
    assert distance(weights(run, 14), weights(run, 20)) > 1e-4
    assert history(run)[-1]["train/skipped_steps"] == 0


@every_subject
@pytest.mark.parametrize("processes", [2, 3])
def test_process_count_changes_no_metric(runs, subject, processes):
    one, several = (history(runs(subject, "fp64", count)) for count in (1, processes))
    assert any(name.startswith("val/") for name in one[-1])
    assert several == [pytest.approx(row, abs=1e-9) for row in one]


@pytest.mark.parametrize(("subject", "count"), [("tokens", 7), ("tokens-idle", 1)])
@pytest.mark.parametrize("processes", [1, 2, 3])
def test_each_validation_example_counts_once(runs, subject, count, processes):
    assert history(runs(subject, "fp32", processes))[-1]["val/count"] == count


@every_subject
@pytest.mark.parametrize("processes", [2, 3])
def test_exact_is_bit_identical_over_process_counts_with_adam(runs, subject, processes):
    assert_identical(runs(subject, "exact", processes), runs(subject, "exact", 1))


@every_subject
@pytest.mark.parametrize("processes", [1, 2])
def test_loader_workers_change_no_bit(runs, subject, processes):
    assert_identical(runs(subject, "workers", processes), runs(subject, "fp32", processes))


@every_subject
@pytest.mark.parametrize("processes", [1, 2])
def test_a_pause_changes_no_bit(runs, subject, processes):
    resumed = runs(subject, "resumed", processes)
    assert process_counts(resumed) == [processes, processes]
    assert_identical(resumed, runs(subject, "fp32", processes))


@every_subject
def test_a_run_moved_from_1_to_3_to_2_processes_is_the_same_run(runs, subject):
    assert process_counts(runs(subject, "moved")) == [1, 3, 2]
    assert distance(weights(runs(subject, "moved")), weights(runs(subject, "fp32", 1))) <= 1e-5
    assert_identical(runs(subject, "moved-exact"), runs(subject, "exact", 1))
