"""`lockstep verify`: checking the promise on the user's recipe and hardware."""

import io
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.commands.config import default_config_file

from common.cli.catalogue import load_recipe
from common.cli.flags import RecipeName, TrainingFlags
from common.cli.launch import can_start_several, check_processes, processes_here, read_config
from common.core.console import notice, printable
from common.core.devices import default_device
from common.core.errors import LockstepError, UserError
from common.core.storage import read_json
from common.data.reading import with_reading
from common.run.checkpoint import Checkpoints
from common.run.history import read_history
from common.settings.config import Config
from common.settings.files import to_yaml
from common.training.complete_settings import completed
from common.training.dry_run import check_loss, depends_on_micro_batches, materialise_lazy_layers
from common.training.micro_batch import asked_micro_batch_size, with_micro_batch_size
from common.training.optimizers import ONLY_SETTINGS

STEPS = 6
REPEAT_THEIR_BITS = ("cpu",)
"""The devices whose kernels give the same bits every time."""
TIMINGS = ("train/examples_per_second", "train/data_wait")
# Adam divides by the gradient's size, which blows rounding noise up until it hides real faults.
PLAIN_SGD: dict[str, Any] = {
    "optimizer": "sgd",
    "lr": 0.02,
    "momentum": 0.0,
    "betas": None,
    "amsgrad": False,
    "schedule": "constant",
    "warmup_steps": 0,
    "clip_norm": 5.0,
}


@dataclass(frozen=True)
class Setup:
    """How several processes are launched. One process differs in nothing but the count."""

    flags: list[str]
    environment: dict[str, str]
    processes: int
    reduced_precision: bool

    @property
    def tolerance(self) -> float:
        """What rounding may change."""
        return 1e-3 if self.reduced_precision else 1e-5


def verify(name: RecipeName, flags: TrainingFlags = None) -> None:
    """Train a few steps in several ways, and compare the weights after every step.

    It sets one process against several, an unbroken run against a resumed one and, without dropout,
    noise or BatchNorm, two micro-batch sizes. It exits with 1 if they differ by more than rounding,
    or on a CPU after a resume by a single bit.
    """
    recipe, file = load_recipe(name)
    config = recipe.parse(flags or [], f"lockstep verify {name}")
    if not promise_holds(file, with_reading(config, recipe.script.program)):
        sys.exit(1)


def promise_holds(file: Path, config: Config) -> bool:
    """Run the checks, print their findings, and return whether the promise holds."""
    users_config, setup = _setups()
    config = completed(config)
    asked = asked_micro_batch_size(config, setup.processes)
    config = config.model_copy(
        update={
            # More micro-batches than processes, so that accumulation is tried too.
            "micro_batch_size": asked or math.ceil(config.batch_size / (setup.processes + 1)),
            **dict.fromkeys(("epochs", "gradient_accumulation_steps", "stop_at", "max_minutes")),
            **dict.fromkeys(("fit_minutes", "patience", "give_up_at", "test_data", "output")),
            **dict.fromkeys(("steps", "keep", "eval_every"), STEPS),
            **dict.fromkeys(("log_every", "save_every"), 1),
            "profile": False,
            "log_with": (),
        }
    )
    plain = config if config.exact else config.model_copy(update=PLAIN_SGD)
    tolerance = 0.0 if config.exact else setup.tolerance

    with tempfile.TemporaryDirectory(prefix="lockstep-verify-") as scratch:
        unbroken, resumed, one, several = (Path(scratch, name) for name in "abcd")
        _train("an unbroken run", file, config, unbroken, users_config, 1)
        _cut_short(unbroken, resumed)
        _train("its second half again, as a resume", file, config, resumed, users_config, 1)
        if plain is config and users_config is setup:
            one = unbroken
        else:
            _train(f"one process with {plain.optimizer}", file, plain, one, setup, 1)
        is_alone = not can_start_several()
        if is_alone:
            print("Several processes are not compared, since torch cannot start them on Windows.")
        else:
            _train(f"{setup.processes} processes", file, plain, several, setup, setup.processes)
        how = f"{plain.optimizer}, micro-batches of {plain.micro_batch_size}"
        how += "" if users_config is setup else ", on the CPU"
        title = f"1 process against {setup.processes} ({how})"
        hardware = read_json(unbroken / "run.json")["hardware"]
        print(f"Device: {hardware['device']} ({hardware['device_name']}), {hardware['precision']}")
        held = {"processes": is_alone or _compare(config, title, one, several, tolerance)}
        title = f"Unbroken against resumed ({config.optimizer})"
        held["resume"] = _compare(config, title, unbroken, resumed, 0.0)
        if not held["resume"] and hardware["device"] not in REPEAT_THEIR_BITS:
            held["resume"] = _resumes_within_rounding(file, config, Path(scratch), users_config)
        if obstacle := _obstacle_to_sizes(file, config):
            print(f"Micro-batch sizes are not compared, since {obstacle}.")
        else:
            first = one if users_config is setup and not config.exact else None
            held["size"] = _compare_sizes(file, config, first, Path(scratch), users_config)
    if not (holds := all(held.values())):
        print(f"Likely cause: {_likely_cause(held)}.")
    if users_config is not setup and not is_alone:
        print(
            f"There is one {hardware['device']} device, so several processes ran only on the CPU."
        )
    print("The promise holds." if holds else "The promise is broken.")
    if holds and "size" not in held:
        print(f"That is for one micro-batch size. {_verdict_on_loss(file, config)}")
    return holds


def _resumes_within_rounding(file: Path, config: Config, scratch: Path, setup: Setup) -> bool:
    """Tell kernels that sum in any order from state that a checkpoint lacks."""
    print("Some of this device's kernels may not repeat their last bits, so SGD is tried.")
    plain = config.model_copy(update=PLAIN_SGD)
    unbroken, resumed = scratch / "g", scratch / "h"
    _train("an unbroken run with SGD", file, plain, unbroken, setup, 1)
    _cut_short(unbroken, resumed)
    _train("its second half again", file, plain, resumed, setup, 1)
    holds = _compare(config, "Unbroken against resumed (sgd)", unbroken, resumed, setup.tolerance)
    if holds:
        print("A resume differs only by the kernels' rounding. --exact avoids most such kernels.")
    return holds


def _verdict_on_loss(file: Path, config: Config) -> str:
    """Say whether the loss itself, without noise and BatchNorm, depends on how a batch is cut."""
    if load_recipe(str(file))[0].script.is_shipped:
        return "Keep it, as a resume does."
    with redirect_stderr(io.StringIO()):
        task = load_recipe(str(file))[0].build(config)
    materialise_lazy_layers(task, config)
    if check_loss(task, config, default_device()):
        return "In evaluation mode, the loss does not depend on how a batch is cut."
    return "Whether the loss depends on how a batch is cut could not be checked."


def _obstacle_to_sizes(file: Path, config: Config) -> str | None:
    """Say why micro-batch sizes may differ for this task, if they may."""
    if config.batch_size == 1:
        return "the batch has one example"
    with redirect_stderr(io.StringIO()):  # the runs have said all that there is to say
        task = load_recipe(str(file))[0].build(config)
    materialise_lazy_layers(task, config)
    return depends_on_micro_batches(task, config, default_device())


def _compare_sizes(
    file: Path, config: Config, one: Path | None, scratch: Path, setup: Setup
) -> bool:
    """Train with another micro-batch size, and compare. `one` is a run with SGD on this set-up."""
    plain = config.model_copy(update=PLAIN_SGD)
    size = config.micro_batch_size
    assert size
    if one is None:
        one = scratch / "e"
        _train("one process with SGD", file, plain, one, setup, 1)
    other = math.ceil(size / 2) if size > 1 else 2
    _train(
        f"micro-batches of {other}",
        file,
        with_micro_batch_size(plain, other),
        scratch / "f",
        setup,
        1,
    )
    return _compare(
        config, f"Micro-batches of {size} against {other}", one, scratch / "f", setup.tolerance
    )


def _likely_cause(held: dict[str, bool]) -> str:
    if not held["processes"] and not held["resume"]:
        return (
            "random numbers that are not keyed, such as those of a generator made in build, or "
            "state outside the model that changes from step to step"
        )
    if not held["resume"]:
        return "state that a checkpoint does not hold. Keep it in the model's buffers"
    if not held["processes"]:
        return "state that forward changes in each process. Change it in after_step instead"
    return (
        "a loss that is no sum over examples. One that couples examples belongs in batch_loss, and "
        "a mean over tokens needs a weight that counts them"
    )


def _cut_short(run: Path, copy: Path) -> None:
    """Copy a run as a kill half way would have left it."""
    later = [Checkpoints(run).path(step).name for step in range(STEPS // 2 + 1, STEPS + 1)]
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("results.json", "model", *later))


def _setups() -> tuple[Setup, Setup]:
    """Return the set-up of the user's own device, and the one that compares process counts."""
    users_config = read_config()
    check_processes(users_config)
    has_several = users_config and processes_here(users_config) > 1
    precision = (users_config and users_config.mixed_precision) or "no"
    if has_several and users_config.num_machines == 1:
        flags = ["--config_file", str(default_config_file)]
        setup = Setup(flags, {}, processes_here(users_config), precision != "no")
        return setup, setup
    flags = ["--multi_gpu", "--num_machines=1", "--dynamo_backend=no"]
    on_cpu = Setup(
        [*flags, "--mixed_precision=no"],
        {"ACCELERATE_USE_CPU": "true", "ACCELERATE_MIXED_PRECISION": "no"},
        2,
        False,
    )
    if default_device().type == "cpu" or (users_config and users_config.use_cpu):
        return on_cpu, on_cpu
    environment = {"ACCELERATE_MIXED_PRECISION": precision}
    setup = Setup([*flags, f"--mixed_precision={precision}"], environment, 2, precision != "no")
    return setup, setup if torch.accelerator.device_count() > 1 else on_cpu


def _train(title: str, file: Path, config: Config, run: Path, setup: Setup, processes: int) -> None:
    notice(f"Training {STEPS} steps: {title}")
    settings = run.with_suffix(".yaml")
    settings.write_text(to_yaml(config), encoding="utf-8")
    launcher = ["-m", "accelerate.commands.launch", *setup.flags, "--main_process_port", "0"]
    launcher += ["--num_processes", str(processes)]
    if processes == 1 and setup.environment:
        launcher = []  # the environment says it all, and --multi_gpu refuses one process
    command = [sys.executable, *launcher, str(file), f"--config={settings}", f"--output={run}"]
    # Kernels round differently with other thread counts, which is no fault of the recipe.
    environment = {
        "OMP_NUM_THREADS": "1",
        "NVIDIA_TF32_OVERRIDE": "0",  # TF32 would turn a last bit into a thousandth
        **os.environ,
        **setup.environment,
        "WANDB_MODE": "disabled",
        "WANDB_SWEEP_ID": "",
        ONLY_SETTINGS: "1" if PLAIN_SGD.items() <= dict(config).items() else "",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        # The launcher ends with SIGTERM's status after wrong input; see `end_launcher_quietly`.
        if "Error: " in done.stderr and done.returncode in (UserError.status, 128 + signal.SIGTERM):
            raise UserError(done.stderr.partition("Error: ")[2].strip())
        raise LockstepError(f"Training failed ({title}):\n{done.stderr.strip()}")
    joined = read_json(run / "run.json")["hardware"]["processes"]
    if joined != processes:
        raise LockstepError(
            f"The launcher started {joined} processes where {processes} were asked."
        )


def _compare(config: Config, title: str, first: Path, second: Path, tolerance: float) -> bool:
    """Print how far two runs lie apart, and return whether that is within `tolerance`."""
    left_out = config.solved_during_training if tolerance else ()
    weights = []
    for step in range(1, STEPS + 1):
        first_weights, second_weights = (
            Checkpoints(run).load(step)[0]["model"] for run in (first, second)
        )
        weights += [
            (_distance(tensor, second_weights[name]), name, step)
            for name, tensor in first_weights.items()
            if not name.startswith(left_out)
        ]
    histories = (read_history(run / "metrics.jsonl") for run in (first, second))
    metrics = [
        (_distance(_tensor(value), _tensor(second_row.get(name))), name, first_row["step"])
        for first_row, second_row in zip(*histories, strict=True)
        for name, value in first_row.items()
        # Other metrics may count votes, and a vote can flip on the last bit of a weight.
        if name not in TIMINGS and (tolerance == 0 or name.endswith("/loss"))
    ]
    lines = []
    held = True
    for kind, found, limit in (("tensor", weights, tolerance), ("metric", metrics, 10 * tolerance)):
        distance, name, step = max(found)
        where = f"{name}, step {step}" if distance else "bit-identical"
        lines.append(f"  largest {kind} difference: {distance:.2g} ({where}); allowed {limit:g}")
        if distance > limit:
            distance, name, step = next(entry for entry in found if entry[0] > limit)
            lines.append(f"  first {kind} to diverge: {name}, by {distance:.2g} at step {step}")
            held = False
    print(printable("\n".join([f"{title}: {'same' if held else 'DIFFERENT'}", *lines])), flush=True)
    return held


def _tensor(value: float | None) -> torch.Tensor:
    return torch.tensor(math.nan if value is None else value, dtype=torch.float64)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """Return the largest difference: absolute for values up to 1, relative for larger ones."""
    first = first.double()
    second = second.double()
    apart = ((first - second).abs() / first.abs().clamp(min=1)).nan_to_num(nan=math.inf)
    apart = apart.where((first != second) & ~(first.isnan() & second.isnan()), 0)
    return float(apart.max()) if apart.numel() else 0.0
