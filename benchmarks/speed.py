"""Lockstep against its peers, side by side. Run it on a quiet machine; it needs the `bench` extra.

    python benchmarks/speed.py                        # the whole table, on the best device
    python benchmarks/speed.py vae moco --threads 2
    python benchmarks/speed.py --gpu-tests            # the tests marked `gpu`, then the table

It exits with 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer
from running import ROOT, print_row

if TYPE_CHECKING:
    from contests.timing import Row

CONTESTS = "engine vae moco losses series captioning processes costs".split()  # noqa: SIM905


def print_table(rows: "list[Row]") -> None:
    print_row("Work", "Against", "Lockstep", "Peer", "Ratio (range)", "Note")
    print_row(*["---"] * 6)
    for row in rows:
        ratio = ""
        if row.ratios:
            middle, low, high = (pick(row.ratios) for pick in (median, min, max))
            ratio = f"{middle:.2f} ({low:.2f} to {high:.2f})"
        print_row(row.work, row.against, row.ours, row.theirs, ratio, row.note)
    for row in rows:
        if row.is_missed:
            print(f"{row.work} is below its target of {row.target:g} against {row.against}.")


def main(
    contests: Annotated[list[str] | None, typer.Argument(help=", ".join(CONTESTS))] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or mps. By default the best.")] = "",
    threads: Annotated[int, typer.Option(min=1, help="CPU threads of every side.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Turns of every side.")] = 5,
    gpu_tests: Annotated[bool, typer.Option(help="Run the tests marked `gpu` first.")] = False,
) -> None:
    if not set(contests or ()) <= set(CONTESTS):
        raise SystemExit(f"Choose from {', '.join(CONTESTS)}.")
    if folder := os.environ.get("LOCKSTEP_TEST_DATA"):  # each side runs in a folder of its own
        os.environ["LOCKSTEP_TEST_DATA"] = str(Path(folder).absolute())
    cache = tempfile.TemporaryDirectory()
    os.environ.update(OMP_NUM_THREADS=str(threads), LOCKSTEP_CACHE=cache.name)
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_MACHINE_INFO="true")
    if device == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    from common.core.devices import default_device

    found = default_device().type
    if (wanted := "cuda" if gpu_tests else device or found) != found:
        raise SystemExit(f"There is no {wanted} device here.")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "--numprocesses", "0"]
    failed = gpu_tests and subprocess.run(tests, cwd=ROOT).returncode != 0

    rows: list[Row] = []
    try:
        for name in contests or CONTESTS:
            rows += import_module(f"contests.{name}").run(repeats)
    finally:  # below all that the sides print, and with what there is if one of them fails
        print(f"\nOn {found}, {threads} CPU thread(s). Medians of {repeats} interleaved turns.\n")
        print_table(rows)
    raise typer.Exit(int(failed or any(row.is_missed for row in rows)))


if __name__ == "__main__":
    typer.run(main)
