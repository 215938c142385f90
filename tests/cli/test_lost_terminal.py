"""A terminal or pipe that goes away, and what the user sees under `accelerate launch`."""

import os
import signal
import subprocess
import sys

import pytest
from harness import BIN, TOY, Job, checkpoints, finish, launcher, process_counts, read, words

pytestmark = pytest.mark.slow

ENDLESS = "--steps 1000000 --schedule constant"


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [0, 1, 2])
def test_a_hang_up_saves_like_sigterm(run, processes):
    first = launcher(processes) if processes else [sys.executable]
    with Job(first + words(TOY, ENDLESS, "--output", run), run.parent / "log") as job:
        job.until_step(run, 8)
        os.killpg(job.process.pid, signal.SIGHUP)
        assert job.wait() in (129, -signal.SIGHUP), job.output
    assert f"at step {checkpoints(run)[-1]} of" in job.output
    assert process_counts(run) == [max(processes, 1)] and (run / "model/model.json").exists()


@pytest.mark.exhaustive
def test_under_nohup_a_hang_up_changes_nothing(run):
    command = ["nohup", sys.executable, *words(TOY, "--fault load:SIGHUP --output", run)]
    assert finish(command, run.parent)[0] == 0
    assert read(run, "results.json")["step"] == 20


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [0, 1])
def test_a_terminal_that_closes_after_disown_does_not_end_training(run, processes):
    ours, theirs = os.openpty()
    first = launcher(processes) if processes else [sys.executable]
    command = first + words(TOY, "--steps 400 --eval-every 400 --save-every 100 --output", run)
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        while b"Training" not in shown:
            shown += os.read(ours, 4096)
        os.close(ours)
        assert process.wait(120) == 0
    assert read(run, "results.json")["step"] == 400


def test_a_closed_standard_error_does_not_end_training(run):
    command = ["bash", "-c", 'exec "$@" 2>&-', "_", sys.executable, *words(TOY, "--output", run)]
    assert finish(command, run.parent) == (0, "")
    assert (run / "model/model.json").exists()


def test_inspect_into_a_closed_pipe_ends_quietly(tmp_path):
    script = 'set -o pipefail; "$@" | true'
    command = ["bash", "-c", script, "_", *words(BIN / "lockstep", "classifier inspect")]
    status, output = finish(command, tmp_path)
    assert status == 0 and "Error" not in output, output


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("flags", "message"),
    [("--stesp 3", "Did you mean --steps?"), ("--fault load:SIGUSR1", "To go on")],
)
def test_the_launcher_adds_no_traceback_to_our_message(run, processes, flags, message):
    status, output = finish(launcher(processes) + words(TOY, flags, "--output", run), run.parent)
    assert status and output.count(message) == 1 and "Traceback" not in output, output


def test_the_printed_resume_command_works_when_pasted(tmp_path):
    run = tmp_path / "音\u3000声 it's"
    _, output = finish([sys.executable, *words(TOY, "--stop-at 5 --output", run)], tmp_path)
    command = output.partition("To go on:\n")[2].splitlines()[0]
    status, output = finish(["bash", "-c", command], tmp_path)
    assert status == 0 and "from step 5" in output, output
