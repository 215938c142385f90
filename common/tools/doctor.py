"""`lockstep doctor`: what an accelerate config will really do. It launches one to see."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from common.core.console import notice, printable
from common.core.errors import UserError
from common.tools.new import hides_a_module

SECONDS_TO_WAIT = 300
NO_KEY = "offline, for want of a key"

ConfigFile = Annotated[Path | None, Option(help="By default, that of `accelerate config`.")]


def doctor(config_file: ConfigFile = None) -> None:
    """Print the processes, devices, precision, threads and W&B mode that a run would get."""
    import torch
    from accelerate.commands.config import default_config_file

    from common.cli.launch import can_start_several, check_processes, on_this_machine, read_config

    config = read_config(config_file)
    machines = config.num_machines if config else 1
    if machines > 1 and config.num_processes % machines:
        raise UserError(f"{config.num_processes} processes do not divide over {machines} machines.")
    check_processes(config)
    alone = ["--num_processes=1"] if not can_start_several() else []
    found = _probe(config_file, on_this_machine(config) + alone)
    found["gpus"] = max(found["gpus"], torch.accelerator.device_count())  # gpu_ids hides some
    online = _wandb_mode()
    processes = str(found["processes"])
    precision = found["precision"]
    if machines > 1:
        processes += f" on each of {machines} machines"
    if found["device"] == "cuda":
        precision += " with TF32"
    facts = {
        "Config": str(config_file or default_config_file) if config else "none",
        "Processes": processes,
        "Devices": f"{found['device']} ({found['device_name']})",
        "Precision": precision,
        "Threads": f"{found['threads']} for each process, of {found['cores']} cores",
        "Compilation": found["compilation"],
        "Sharding": "FSDP2, for recipes that have blocks to shard" if found["sharded"] else "none",
        "W&B": online,
        "Stop signals": f"the launcher gives a step and a save {30 if found['elastic'] else 5} s",
    }
    print(printable("\n".join(f"{name:<14}{value}" for name, value in facts.items())))
    warnings = [*_about_config(config, found), *_about_surroundings(found)]
    if online == NO_KEY:
        warnings.append("A launched run cannot ask for a W&B key. Run `wandb login` first.")
    print(printable("\n" + ("\n".join(f"Warning: {text}" for text in warnings) or "No warnings.")))


def _probe(file: Path | None, flags: list[str]) -> dict[str, Any]:
    """Launch the config once and return what it got. Of several machines only this one starts."""
    notice("Launching the config once, to see what it gives.")
    command = [sys.executable, "-m", "accelerate.commands.launch"]
    command += ["--config_file", str(file)] if file else []
    command += flags
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        command += ["-m", "common.tools.probe", str(answer)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
            try:
                errors_text = launcher.communicate(timeout=SECONDS_TO_WAIT)[1]
            except subprocess.TimeoutExpired:
                launcher.terminate()
                errors_text = f"its processes did not meet in {SECONDS_TO_WAIT} s"
        if not answer.exists():
            errors = [line for line in errors_text.splitlines() if "Error: " in line]
            reason = (errors or errors_text.strip().splitlines()[-1:] or ["it said nothing"])[0]
            raise UserError(f"This config cannot start: {reason.removeprefix('Error: ')}")
        return json.loads(answer.read_bytes())


def _wandb_mode() -> str:
    from common.models.sharing import default_project, is_online

    os.environ.setdefault("WANDB_SILENT", "true")
    project = [
        os.environ.get(f"WANDB_{name.upper()}") or default_project().get(name)
        for name in ("entity", "project")
    ]
    if is_online():
        return f"online, to {'/'.join(filter(None, project))} (the key has not been tried)"
    if (mode := os.environ.get("WANDB_MODE")) in ("offline", "dryrun", "disabled"):
        return f"{mode}, by WANDB_MODE"
    return NO_KEY


def _about_config(config: Any, found: dict[str, Any]) -> Iterator[str]:
    if config is None:
        yield (
            "Without a config the launcher guesses the processes, and sets OMP_NUM_THREADS=1, "
            "which Lockstep overrules. `accelerate config` makes one."
        )
        return
    kind = config.distributed_type.value
    on_cpu = found["device"] == "cpu"
    is_counted = isinstance(config.num_processes, int)
    if is_counted and config.num_processes // config.num_machines > found["processes"]:
        why = "MULTI_CPU needs MPI" if kind == "MULTI_CPU" else "of its distributed_type or use_cpu"
        yield (
            f"The config asks for {config.num_processes} processes and gets {found['processes']} "
            f"here, because {why}. multi_cpu.yaml of `lockstep configs` starts several."
        )
    if on_cpu and kind not in ("NO", "MULTI_CPU") and "-1" not in str(config.gpu_ids):
        yield "The config is for GPUs, and none is in sight, so its processes run on the CPU."
    if on_cpu and config.mixed_precision == "fp16":
        yield "A CPU has no fp16 mode, so a run is in fp32."
    if on_cpu and found["precision"] == "bf16" and not found["has_fast_bf16"]:
        yield "This CPU has no instructions for bf16, which is then slower than fp32."
    if on_cpu and found["compilation"] != "none":
        yield "On most CPUs compiling is no faster. Time a few steps without."
    if kind == "FSDP" and not found["sharded"] and config.num_machines == 1:
        yield "FSDP has nothing to share out in one process."
    if kind == "FSDP" and on_cpu:
        yield "On a CPU, Accelerate's own FSDP silently becomes DDP. Lockstep does shard."
    if config.num_machines > 1:
        yield "--output must be on a disk that all machines share, and all need the same data."
        if not config.main_process_port:
            yield "Several machines need a fixed main_process_port to meet at."


def _about_surroundings(found: dict[str, Any]) -> Iterator[str]:
    used = found["threads"] * found["processes"]
    cores = found["cores"]
    if found["device"] == "cpu" and used > cores:
        yield f"{used} threads will fight over {cores} cores. Use fewer processes or threads."
    if found["device"] == "cpu" and 2 * used <= cores:
        yield f"Only {used} of {cores} cores will work. Unset OMP_NUM_THREADS to use all."
    if found["device"] == "cpu" and found["gpus"]:
        yield "This machine has a GPU, and the config leaves it idle."
    if found["device"] != "cpu" and (idle := found["gpus"] - found["processes"]) > 0:
        yield (
            f"{idle} of {found['gpus']} GPUs stay idle. multi_gpu.yaml of `lockstep configs` uses "
            "them all."
        )
    if found["bf16_advice"]:
        yield found["bf16_advice"]
    if (passes := found["accumulation"]) > 1:
        yield (
            f"ACCELERATE_GRADIENT_ACCUMULATION_STEPS is {passes}. That cuts --batch-size into "
            "smaller micro-batches, and does not make the batch larger."
        )
    if os.environ.get("HF_UPDATE_DOWNLOAD_COUNTS") != "0":
        yield "HF_UPDATE_DOWNLOAD_COUNTS is not 0, so reading local data calls the Hub."
    if os.environ.get("WANDB_RUN_ID"):
        yield "WANDB_RUN_ID is set, so every run will log into that one W&B run."
    for file in sorted(Path().glob("*.py")):
        if hides_a_module(file.stem):
            yield f"{file} hides the module {file.stem} from any recipe in this folder. Rename it."
