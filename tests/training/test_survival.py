"""Real signals, kills and hangs under the real launcher. `Job.wait` checks that nothing is left."""

import os
import re
import signal
import sys
import time

import pytest
from accelerate.utils import compare_versions
from harness import (
    BIN,
    TOY,
    Job,
    assert_identical,
    call,
    checkpoints,
    distance,
    finish,
    history,
    launch,
    launch_many,
    launcher,
    process_counts,
    train,
    weights,
    words,
)

pytestmark = pytest.mark.slow

# With --exact, one reference serves every process count, and a resume can be made in this process.
SAME = "--exact --optimizer adam --lr 0.01 --momentum 0 --ema 0.9 --schedule constant"
ENDLESS = f"{SAME} --steps 1000000"


def start(processes, run, *flags):
    first = launcher(processes) if processes else [sys.executable]
    return Job(first + words(TOY, "--output", run, *flags), run.parent / "log")


def assert_resumes_identically(run, processes):
    """Go on a little beyond where the run was ended, and compare with an unbroken one."""
    assert process_counts(run) == [max(processes, 1)]
    flags, reference = f"{ENDLESS} --stop-at {checkpoints(run)[-1] + 12}", run.parent / "reference"
    train(TOY, run, flags)
    train(TOY, reference, flags, "--save-every 1000000")
    assert checkpoints(run)[-1] == checkpoints(reference)[-1]
    assert distance(weights(run), weights(reference)) == 0
    assert history(run) == history(reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("processes", "name"),
    [
        (1, "SIGTERM"),
        (1, "SIGUSR1"),
        (1, "SIGKILL"),
        (2, "SIGINT"),
        (2, "SIGTERM"),
        (2, "SIGKILL"),
    ],
)
def test_a_signal_to_the_launcher_saves_and_leaves_no_process(run, processes, name):
    with start(processes, run, ENDLESS, "--workers 1") as job:
        job.until_step(run, 8)
        job.process.send_signal(getattr(signal, name))
        assert job.wait() in (128 + getattr(signal, name), -getattr(signal, name))
    stopped = re.findall(r"Stopped by SIG\w+ at step (\d+)", job.output)
    assert stopped == [str(checkpoints(run)[-1])], job.output
    assert re.search(rf"To go on:\n  accelerate launch .*toy.py .*--output {run}\n", job.output)
    assert (run / "model/model.safetensors").exists()
    assert_resumes_identically(run, processes)


def test_ctrl_c_in_a_terminal_reaches_the_whole_group_and_counts_once(run):
    # Before Accelerate 1.16, its launcher dies of the signal, with a traceback of its own.
    is_launcher_quiet = compare_versions("accelerate", ">=", "1.16")
    with start(1, run, ENDLESS, "--workers 2") as job:
        job.until_step(run, 8)
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.wait() == (130 if is_launcher_quiet else -signal.SIGINT)
    assert f"at step {checkpoints(run)[-1]} of" in job.output
    assert job.output.count("Traceback") == (0 if is_launcher_quiet else 1)
    assert_resumes_identically(run, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_one_rank_stops_all_at_that_step(run, two_process_config, name):
    flags = f"{ENDLESS} --fault load:{name} --fault-rank 1 --micro-batch-size 6"
    command = words(BIN / "lockstep", TOY, "--output", run, flags)
    status, output = finish(command, run.parent, HF_HOME=two_process_config)
    assert status == 128 + getattr(signal, name), output
    assert process_counts(run) == [2]
    assert checkpoints(run)[-1] == 5
    assert output.count(f"Stopped by {name} at step 5") == 1
    assert "To go on:\n  lockstep " in output
    assert "Traceback" not in output


THREADS_AT_THE_EXIT = """
import atexit, pathlib, runpy

def name_threads():
    files = pathlib.Path("/proc/self/task").glob("*/comm")
    print("threads:", *(file.read_text().strip() for file in files))

atexit.register(name_threads)
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_of_the_process_group_outlives_the_interpreter(run, tmp_path):
    """Such a thread aborts the process, if it frees a tensor while Python shuts down."""
    script = tmp_path / "watched.py"
    script.write_text(THREADS_AT_THE_EXIT.format(script=str(TOY)))
    output = launch(2, script, run, "--steps 4 --exact")
    assert output.count("threads:") == 2
    assert "gloo_runloop" not in output
    assert "Warning" not in output


def test_a_signal_during_validation_leaves_that_validation_to_the_resume(run, tmp_path):
    with start(0, run, "--fault evaluate:SIGTERM") as job:
        assert job.wait() == 143
    assert checkpoints(run)[-1] == 10
    assert history(run)[-1]["step"] == 9
    assert_identical(train(TOY, run), train(TOY, tmp_path / "reference"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [0, 1, 2])
def test_a_second_ctrl_c_stops_at_once(run, processes):
    with start(processes, run, "--fault forward:hang --workers 1") as job:
        job.until((run / "hanging").exists)
        job.until_step(run, 4)  # which is saved in the background
        os.killpg(job.process.pid, signal.SIGINT)
        if processes == 1:
            # Its launcher may drop the message, and dies of a second Ctrl-C that comes at once.
            time.sleep(2)
        else:
            job.until(lambda: "Ctrl-C again" in job.output)
        os.killpg(job.process.pid, signal.SIGINT)
        assert job.wait(20) == 130  # the launcher of several would wait for 30 s
    assert checkpoints(run) == [4]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_sigkill_of_everything_while_saving_every_step(run, processes):
    with start(processes, run, ENDLESS, "--save-every 1") as job:
        job.until_step(run, 15)
    assert_resumes_identically(run, processes)
    assert not list(run.rglob("*.partial"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("forward:SIGKILL", r"Process 1 was killed by SIGKILL"),
        ("forward:raise", r"\[rank1\]: ValueError: a bug in the recipe"),
        ("forward:hang", r"process 1 \(pid \d+\) made no progress for 8 s, at:(.|\n)*time.sleep"),
        ("forward:SIGSTOP", r"process 1 \(pid \d+\) has not answered for 8 s"),
        ("load:SIGKILL --workers 2", r"Loader worker 0 \(pid \d+\) of process 1 died"),
        (
            "load:hang --workers 2",
            r"Loader worker 0 \(pid \d+\) of process 1 did not deliver step 5",
        ),
    ],
)
def test_a_process_that_dies_or_hangs_is_named(run, two_process_config, fault, expected):
    flags = f"--timeout-seconds 8 --save-every 1 --fault-rank 1 --fault {fault}"
    command = words(BIN / "lockstep", TOY, "--output", run, flags)
    status, output = finish(command, run.parent, seconds=100, HF_HOME=two_process_config)
    assert status == 1, output
    assert re.search(expected, output), output
    assert process_counts(run) == [2]


@pytest.mark.exhaustive
def test_a_live_run_refuses_a_second_command_and_a_dead_one_does_not(run, capsys):
    with start(0, run, "--fault forward:hang") as job:
        job.until((run / "hanging").exists)
        assert call(TOY, "--output", run) == 2
        assert f"in use by pid {job.process.pid} on " in capsys.readouterr().err
    assert call(TOY, "--output", run) == 0


@pytest.mark.exhaustive
def test_a_fault_in_one_process_is_handled_by_all(tmp_path):
    one, two = "--fault-rank 1 --fault-steps", "--micro-batch-size 6"
    jobs = {
        "nan": f"{two} --fault forward:nan {one} 5,6",
        "memory": f"{two} --fault forward:memory {one} 1",
        "coupled-memory": f"{two} --loss coupled --fault forward:memory {one} 1",
    }
    output = launch_many(2, [(TOY, tmp_path / n, f, False) for n, f in jobs.items()], tmp_path)
    assert (
        output.count("Process 1 ran out of memory on cpu. Redoing step 1 in micro-batches of 3")
        == 2
    )
    assert history(tmp_path / "nan")[-1]["train/skipped_steps"] == 2
    for name, flags in {
        "nan": f"{two} --fault forward:nan --fault-steps 5,6",
        "memory": "--micro-batch-size 3",
        "coupled-memory": "--micro-batch-size 3 --loss coupled",
    }.items():
        reference = train(TOY, tmp_path / f"{name}-reference", flags)
        assert distance(weights(tmp_path / name), weights(reference)) < 1e-5


@pytest.mark.exhaustive
def test_the_launchers_accumulation_setting_chooses_the_micro_batch(run, tmp_path):
    output = launch(2, TOY, run, ACCELERATE_GRADIENT_ACCUMULATION_STEPS=2)
    assert "micro-batches of 3," in output
    reference = train(TOY, tmp_path / "reference", "--micro-batch-size 3")
    assert distance(weights(run), weights(reference)) < 1e-5
