"""The `lockstep` command, `lockstep verify`, and the shipped accelerate configs."""

import contextlib
import os
import re
import subprocess
import sys

import psutil
import pytest
from accelerate.commands.config import load_config_from_file
from harness import BIN, ROOT, TINY_VAE, TOY, VAE, call, finish, history, launch, read, tool, words

pytestmark = pytest.mark.slow

LOCKSTEP = BIN / "lockstep"


@pytest.mark.exhaustive
def test_verify_names_the_first_tensor_that_diverges(tmp_path, two_process_config):
    command = words(LOCKSTEP, "verify", TOY, "--exact --fault forward:unkeyed --fault-steps 4")
    status, output = finish(command, tmp_path, 400, HF_HOME=two_process_config)
    assert status == 1, output
    assert len(re.findall(r"first tensor to diverge: last.bias, by \S+ at step 4", output)) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--data nowhere", "nowhere does not exist"), ("--stesp 3", "Did you mean --steps?")],
)
def test_wrong_input_on_two_processes_is_said_once_with_status_2(
    tmp_path, two_process_config, flags, message
):
    status, output = finish(words(LOCKSTEP, "vae", flags), tmp_path, HF_HOME=two_process_config)
    assert status == 2
    assert output.count(message) == output.count("Error") == 1, output
    assert "Traceback" not in output
    assert not (tmp_path / "runs").exists()


def test_an_unknown_recipe_or_command_gets_a_suggestion(tmp_path, capsys):
    assert finish(words(LOCKSTEP, "vea"), tmp_path) == (
        2,
        "Error: There is no recipe vea. Did you mean vae?\n",
    )
    assert call("vae", "convrt") == 2
    assert "Did you mean convert?" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_bf16_on_two_processes_is_really_bf16_and_close_to_fp32(run, tmp_path):
    config = ROOT / "accelerate_configs/multi_cpu.yaml"
    flags = f"{TINY_VAE} --micro-batch-size 2 --val-fraction 0.03"
    command = words(BIN / "accelerate", "launch --config_file", config, "--mixed_precision bf16")
    status, output = finish(
        command + words(VAE, "--output", run, flags), tmp_path, ACCELERATE_USE_CPU=None
    )
    assert status == 0, output
    hardware = read(run, "run.json")["hardware"]
    assert (hardware["processes"], hardware["precision"]) == (2, "bf16")
    assert call(VAE, "--output", tmp_path / "fp32", flags) == 0
    half, full = (history(folder)[-1]["train/loss"] for folder in (run, tmp_path / "fp32"))
    assert 1e-6 < abs(half / full - 1) < 0.02


@pytest.mark.exhaustive
def test_with_no_config_the_launcher_does_not_leave_cores_idle(run, tmp_path):
    command = words(BIN / "accelerate", "launch --mixed_precision fp16", TOY, "--output", run)
    status, output = finish(command, tmp_path, OMP_NUM_THREADS=None)
    assert status == 0, output
    assert "no fp16 mode, so this run is in fp32" in output
    if len(os.sched_getaffinity(0)) > 1 and psutil.cpu_count(logical=False) > 1:
        assert read(run, "run.json")["hardware"]["threads"] > 1
    launch(1, TOY, run, "--steps 21", OMP_NUM_THREADS=1)
    assert read(run, "run.json")["hardware"]["threads"] == 1


def test_a_set_up_that_would_run_wrongly_is_refused_by_name(run, monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert call(TOY, "--output", run) == 2
    assert "DeepSpeed is not supported" in capsys.readouterr().err


def test_the_gpu_configs_are_what_their_names_say():
    single, multi = (
        load_config_from_file(str(ROOT / f"accelerate_configs/{n}_gpu.yaml"))
        for n in ("single", "multi")
    )
    assert (single.num_processes, single.use_cpu) == (1, False)
    assert (multi.distributed_type, multi.mixed_precision) == ("MULTI_GPU", "bf16")


@pytest.mark.exhaustive
def test_a_terminal_behind_the_launchers_pipe_gets_a_live_bar(run):
    ours, theirs = os.openpty()
    command = words(BIN / "accelerate", "launch", TOY, "--output", run)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert re.search(r"Training .*━.*20/20.* loss \d.*\d\d:\d\d", shown.decode())


def test_listing_the_recipes_does_not_import_torch():
    code = "import sys, common.tools.main as m; m.main(); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "vae" in done.stdout


@pytest.mark.slow
@pytest.mark.exhaustive
def test_verify_blames_no_recipe_for_a_device_that_does_not_repeat_its_bits(monkeypatch, capsys):
    monkeypatch.setattr("common.tools.verify.REPEAT_THEIR_BITS", ())
    monkeypatch.setattr("common.tools.verify.can_start_several", lambda: False)
    assert tool("verify", TOY, "--fault forward:last-bits --fault-steps 4 5 6") == 0
    output = capsys.readouterr().out
    assert "resumed (sgd): DIFFERENT" in output and "only by the kernels' rounding" in output
    assert "Several processes are not compared" in output
