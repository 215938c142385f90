"""Two machines, as two launchers on loopback; the SLURM script; FSDP2 on CPU processes."""

import json
import shutil
import signal
from contextlib import ExitStack

import pytest
from harness import (
    BIN,
    CAPTIONING,
    LIGHTER,
    ROOT,
    TOY,
    Job,
    assert_identical,
    call,
    checkpoints,
    distance,
    exported,
    free_port,
    history,
    launch_many,
    launcher,
    process_counts,
    read,
    train,
    weights,
    words,
)

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

EXACT = "--exact --optimizer adam --lr 0.01 --momentum 0 --schedule constant --loss coupled"

# SLURM's commands, as far as the script uses them. Both nodes are this machine.
SLURM = {
    "srun": 'echo "srun $1"; shift; '
    'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@"; status=$?; wait; exit $status',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi',
    "scancel": 'echo "scancel $*"',
}


def test_two_machines_under_slurm_are_requeued_and_match_one_process(run, tmp_path):
    (tmp_path / "bin").mkdir()
    for name, body in SLURM.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    shutil.copytree(ROOT / "accelerate_configs", tmp_path / "accelerate_configs")
    nodes = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "n[1-2]"}
    nodes["SLURM_CPUS_PER_TASK"] = 32
    nodes["PATH"] = f"{tmp_path / 'bin'}:{BIN}:/usr/bin:/bin"

    def job(*flags):
        script = "bash accelerate_configs/slurm.sh", run, "--mixed_precision no", TOY
        command = words(*script, EXACT, "--steps 1000000", *flags)
        return Job(command, tmp_path / "log", tmp_path, MASTER_PORT=free_port(), **nodes)

    with job() as first:
        first.until_step(run, 8)
        first.process.send_signal(signal.SIGUSR1)
        assert first.wait() == 0, first.output
    assert f"Stopped by SIGUSR1 at step {checkpoints(run)[-1]} " in first.output
    assert first.output.startswith("srun --cpus-per-task=32\n")
    assert first.output.endswith("scontrol requeue 7\n")
    pause = f"--stop-at {checkpoints(run)[-1] + 12}"
    with job(pause) as second:
        assert second.wait() == 0, second.output
    assert "requeue" not in second.output

    assert (process_counts(run), read(run, "run.json")["hardware"]["machines"]) == ([2, 2], 2)
    alone = train(TOY, tmp_path / "alone", EXACT, "--steps 1000000 --save-every 1000000", pause)
    assert distance(weights(run), weights(alone)) == 0
    assert history(run) == history(alone)


def test_an_output_that_a_machine_does_not_see_is_refused_on_both(tmp_path):
    port = free_port()
    with ExitStack() as stack:
        jobs = []
        for rank in (0, 1):
            (disk := tmp_path / f"disk{rank}").mkdir()
            start = launcher(
                2, "multi_node.yaml", "--machine_rank", rank, "--main_process_port", port
            )
            job = Job(start + words(TOY, "--output run"), tmp_path / f"{rank}.log", disk)
            jobs.append(stack.enter_context(job))
        assert all(job.wait(50) for job in jobs)
    assert all("Process 1 does not see the run of process 0" in job.output for job in jobs)
    assert not list(tmp_path.glob("disk*/*"))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, sounds, tiny_model):
    """(decoder, way) -> run folder. 3 micro-batches leave one of two processes with a filler."""
    folder = tmp_path_factory.mktemp("fsdp")
    same = "--steps 6 --batch-size 7 --micro-batch-size 3 --lr 0.002 --warmup-steps 0 --keep 9"
    same += (
        f" --log-every 1 --eval-every 3 --val-fraction 0.25 --data {sounds} --test-data {sounds}"
        " --no-group-related"
    )
    decoders = {
        "small": f"{LIGHTER['captioning']} --decoder-layers 2 --layer-decay 0.8",
        "tuned": f"--width 4 --decoder {tiny_model('llama')} --no-freeze-decoder",
        "frozen": f"--width 4 --decoder {tiny_model('gpt2')}",
    }

    def jobs(*ways):
        return [
            (CAPTIONING, folder / f"{name}-{way}", f"{same} {own} {flags}", True)
            for name, own in decoders.items()
            for way, flags in ways
        ]

    fsdp = "fsdp.yaml", "--mixed_precision no"
    two = ("two", ""), ("resumed", "--stop-at 4"), ("resumed", ""), ("moved", "--stop-at 2")
    assert "with FSDP2" in launch_many(2, jobs(*two), folder, *fsdp)
    launch_many(3, jobs(("moved", "--stop-at 4")), folder, *fsdp)
    launch_many(1, jobs(("one", ""), ("moved", "")), folder)
    return lambda name, way: folder / f"{name}-{way}"


every_decoder = pytest.mark.parametrize("decoder", ["small", "tuned", "frozen"])


@every_decoder
@pytest.mark.parametrize("way", ["two", "moved"])
def test_fsdp_is_the_same_experiment_also_when_moved_to_3_and_1_processes(sharded, decoder, way):
    run, one = sharded(decoder, way), sharded(decoder, "one")
    assert process_counts(run) == {"two": [2], "moved": [2, 3, 1]}[way]
    assert distance(weights(one, 3), weights(one, 6)) > 1e-4
    assert distance(weights(run), weights(one)) < 1e-7
    assert distance(exported(run), exported(one)) < 1e-7
    assert history(run) == [pytest.approx(row, abs=1e-6) for row in history(one)]
    assert read(run, "results.json") == pytest.approx(read(one, "results.json"), abs=1e-6)


@every_decoder
def test_a_pause_under_fsdp_changes_no_bit(sharded, decoder):
    assert_identical(sharded(decoder, "resumed"), sharded(decoder, "two"))


def test_fsdp_leaves_each_process_a_share_and_refuses_what_it_cannot_do(tmp_path):
    command = launcher(2, "fsdp.yaml") + words(ROOT / "tests/programs/shards.py", tmp_path)
    with Job(command, tmp_path / "log", tmp_path) as job:
        assert job.wait() == 0, job.output
    for rank in (0, 1):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["held"] == {"weights": 0.5, "gradients": 0.5, "moments": 0.5}
        assert found["refused"] == ["the vae recipe", "--exact", "--ema", "--optimizer adafactor"]


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron-LM"),
        ({"ACCELERATE_USE_PARALLELISM_CONFIG": "true"}, "Tensor or context parallelism"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "fp8"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "FSDP before fsdp_version 2"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(run, monkeypatch, capsys, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert call(TOY, "--output", run) == 2
    assert name in capsys.readouterr().err
    assert not run.exists()
