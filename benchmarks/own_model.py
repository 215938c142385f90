"""Bringing one's own model, and finding its settings.

python benchmarks/own_model.py trainer      # the text template against the Hugging Face Trainer
python benchmarks/own_model.py rates        # find-lr against a grid of whole runs, on the demos
python benchmarks/own_model.py real_rates   # and on public data
python benchmarks/own_model.py search       # twelve trials, killed once
python benchmarks/own_model.py segmentation # that template, on the folder that KOLEKTOR_SDD names
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from contests.timing import Clock, alone, in_turns, recipe_task, timed_fit
from running import ROOT, choose, data, print_row, train_here

from common import fit
from common.cli.catalogue import load_recipe
from common.core.errors import LockstepError
from common.core.storage import read_json
from common.run.history import read_history
from common.training.loader import batch_of
from common.training.rehearsal import range_test

TEXT = str(ROOT / "templates/text.py"), "--no-dropout", "--log-every", 1, "--val-fraction", 0
WARM_UP, TIMED, TURNS = 4, 35, 8
DEMOS = {
    "vae": ["vae", "--pairs=0"],
    "classifier": ["classifier"],
    "captioning": ["captioning"],
    "dataset template": [str(ROOT / "templates/dataset.py")],
    "table template": [str(ROOT / "templates/my_recipe.py")],
}

Measured = tuple[list[float], float, int]
"""Each step's loss, the steps a second, and the bytes of a checkpoint."""


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def with_lockstep() -> Measured:
    run = timed_fit(*recipe_task(*TEXT), clock := Clock(WARM_UP, TIMED))
    losses = [row["train/loss"] for row in read_history(run / "metrics.jsonl")]
    return losses, clock.steps_a_second, size_of(max(run.glob("checkpoints/step-*")))


def with_trainer() -> Measured:
    """The same model, batches, fused AdamW, clipping and schedule."""
    from transformers import Trainer, TrainingArguments

    config, task = recipe_task(*TEXT)
    clock, losses = Clock(WARM_UP, TIMED), list[Any]()
    loader: Any = task.load
    order = [index for step in range(clock.steps) for index in batch_of(task, config, step + 1)]

    class Timed(Trainer):
        def training_step(self, *arguments: Any, **options: Any) -> Any:
            clock.begin(len(losses) + 1)
            losses.append(super().training_step(*arguments, **options))
            return losses[-1]

    arguments = TrainingArguments(
        "trainer",
        per_device_train_batch_size=config.batch_size,
        train_sampling_strategy="sequential",
        max_steps=clock.steps,
        learning_rate=config.lr,
        lr_scheduler_type="linear",
        optim="adamw_torch_fused",
        max_grad_norm=config.clip_norm,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    # GPT-2 does not say so, and the Trainer would then count each text's first token as a target.
    task.model.get_base_model().loss_type = "ForCausalLM"  # type: ignore[operator]
    rows: Any = [loader.dataset[index] for index in order]
    Timed(task.model, arguments, loader.collate, rows).train()
    return list(map(float, losses)), clock.steps_a_second, size_of(max(Path("trainer").glob("c*")))


def trainer() -> None:
    sides = {"Lockstep": with_lockstep, "Trainer": with_trainer}
    measured: dict[str, list[Measured]] = {name: [] for name in sides}
    for name, result in in_turns(sides, TURNS):
        measured[name].append(result)
    turns = list(zip(measured["Lockstep"], measured["Trainer"], strict=True))
    ours, theirs = turns[0]
    difference = max(abs(a - b) for a, b in zip(ours[0], theirs[0], strict=True))
    ratios = sorted(own[1] / other[1] for own, other in turns)
    print_row("Largest difference of a loss", "Speed", "From", "To", "Checkpoint (MB)", "Trainer's")
    sizes = ours[2] / 1e6, theirs[2] / 1e6
    print_row(f"{difference:.1e}", median(ratios), ratios[0], ratios[-1], *sizes)


def validation_loss(name: str, flags: list[str], rate: float) -> float:
    recipe, _ = load_recipe(name)
    config = recipe.parse([*flags, f"--lr={rate}", "--eval-every=100000"])
    try:
        results = read_json(fit(config, recipe.build) / "results.json")
    except LockstepError:  # it diverged
        return float("inf")
    return results["val/log_loss" if name == "classifier" else "val/loss"]


def suggested_rate(name: str, flags: list[str], rate: float) -> float:
    recipe, _ = load_recipe(name)
    return range_test(recipe.parse([*flags, f"--lr={rate}"]), recipe.build).suggestion


def against_grid(subjects: dict[str, list[str]]) -> None:
    """The grid has steps of 2, and grows from the default until its best lies inside it."""
    print_row("Recipe", "The grid's best", "find-lr", "Factor", "The grid's validation losses")
    for title, (name, *flags) in subjects.items():
        losses = dict[float, float]()
        best = load_recipe(name)[0].parse(flags).lr
        while new := [rate for rate in (best, best / 2, best * 2, best * 4) if rate not in losses]:
            losses |= {rate: alone(partial(validation_loss, name, flags, rate)) for rate in new}
            best = min(losses, key=losses.__getitem__)
        found = alone(partial(suggested_rate, name, flags, best / 100))
        grid = ", ".join(f"{rate:g}: {losses[rate]:.4g}" for rate in sorted(losses))
        print_row(title, f"{best:g}", f"{found:g}", max(found / best, best / found), grid)


def rates() -> None:
    against_grid(DEMOS)


def real_rates() -> None:
    short = "--preset=small", "--steps=400"
    against_grid(
        {
            "FSDD": ["vae", f"--data={data('fsdd', 'train.zip')}", "--pairs=0", *short],
            "CIFAR-10": ["classifier", f"--data={data('cifar10', 'train.zip')}", *short],
            "CricketX": ["classifier", f"--data={data('ucr', 'CricketX.zip')}", *short],
        }
    )


def search() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, lockstep = Path(name), [sys.executable, "-m", "common.tools.main"]
        subprocess.run([*lockstep, "new", "mine"], check=True, cwd=folder)
        command = [*lockstep, "tune", "./mine.py", "--trials=12", "--output=search"]
        command += ["--steps=3000", "--eval-every=250"]
        first = psutil.Popen(command, cwd=folder)
        while not list(folder.glob("search/trial-005/checkpoints/step-*")) and first.poll() is None:
            time.sleep(0.05)
        for process in (first, *first.children(recursive=True)):
            process.kill()
        subprocess.run(command, check=True, cwd=folder)
        again = [*lockstep, "./mine.py", "--config=search/best.yaml", "--output=again"]
        subprocess.run(again, check=True, cwd=folder)
        trials = json.loads((folder / "search/trials.json").read_text())["trials"]
        states = [trial["state"] for trial in trials]
        best = min(trial["value"] for trial in trials if trial["state"] == "finished")
        repeated = read_json(folder / "again/results.json")["val/loss"]
        print_row("Trials", "Pruned", "The best val/loss", "From best.yaml")
        print_row(len(trials), states.count("pruned"), repr(best), repr(repeated))


def segmentation() -> None:
    recipe, _ = load_recipe(str(ROOT / "templates/segmentation.py"))
    flags = "--mask-suffix", "_label", "--height", 256, "--width", 96
    _, results = train_here(recipe, "--data", os.environ["KOLEKTOR_SDD"], *flags)
    print_row("Model", "Dice")
    print_row("The template", results["val/dice"])


if __name__ == "__main__":
    choose(trainer, rates, real_rates, search, segmentation)
