"""Time the commands, the predictor and the server, on a small and a large input.

    python benchmarks/commands.py pictures|sounds|series|speech|tools

The models are the `small` preset's after a few steps, since a fast network leaves in sight all that
Lockstep does around it. Every command starts with an empty cache. Run it alone.
"""

import csv
import re
import shutil
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accelerate.utils import patch_environment
from running import choose, data, new_folder, print_row, serve, unpacked

from common import load_predictor

FEW = 60
BRIEF = "--preset", "small", "--steps", 20


class Inputs(NamedTuple):
    """A folder of labelled examples, and the files that hold them."""

    folder: Path
    files: list[Path]


def lockstep(*words: object) -> None:
    with tempfile.TemporaryDirectory() as cache, patch_environment(lockstep_cache=cache):
        subprocess.run(["lockstep", *map(str, words)], check=True, stdout=subprocess.DEVNULL)


def seconds_of(work: Callable[[], object]) -> str:
    started = time.perf_counter()
    work()
    return f"{time.perf_counter() - started:.2f}"


def few_and_all(archive: Path, suffix: str) -> list[Inputs]:
    """Return some files of three classes, and all files. Each has its class as a caption."""
    large = unpacked(archive)
    (large / "metadata.csv").unlink(missing_ok=True)
    small = new_folder()
    for folder in sorted(path for path in large.iterdir() if path.is_dir())[:3]:
        (small / folder.name).mkdir()
        for file in sorted(folder.glob(f"*{suffix}"))[: FEW // 3]:
            shutil.copy(file, small / folder.name)
    return [Inputs(folder, sorted(folder.glob(f"*/*{suffix}"))) for folder in (small, large)]


def with_captions(inputs: Inputs) -> Path:
    folder = shutil.copytree(inputs.folder, new_folder() / "captioned")
    with (folder / "captions.csv").open("w", newline="") as file:
        rows = [
            (f.relative_to(inputs.folder), f"this is one of {f.parent.name}") for f in inputs.files
        ]
        csv.writer(file).writerows([("file_name", "caption"), *rows])
    return folder


def without_labels(inputs: Inputs) -> Path:
    folder = new_folder()
    for number, file in enumerate(inputs.files):
        shutil.copy(file, folder / f"{number}{file.suffix}")
    return folder


def trained(recipe: str, folder: Path, *flags: object) -> Path:
    run = new_folder() / recipe
    lockstep(recipe, "--data", folder, "--output", run, *BRIEF, *flags)
    return run


def seconds_of_line(line: str, source: Path, run: Path | None) -> str:
    """Time a command, in which DATA, RUN and OUT stand for their paths."""
    paths = {"DATA": source, "RUN": run, "OUT": new_folder() / "output"}
    words = re.sub("|".join(paths), lambda name: str(paths[name[0]]), line).split()
    return seconds_of(partial(lockstep, *words))


def time_command(sources: Sequence[Path | None], line: str, run: Path | None = None) -> None:
    """Print a command's seconds for the small and the large source, where there is one."""
    seconds = (seconds_of_line(line, source, run) if source else "" for source in sources)
    print_row(f"`{' '.join(line.split()[:2])}`", *seconds)


def time_interfaces(run: Path, method: str, sizes: Sequence[Inputs]) -> None:
    """Print the seconds of a loaded predictor's method, and of one request with a zip."""
    call = getattr(load_predictor(run), method)
    call(sizes[0].files[:1])
    print_row(f"`predictor.{method}`", *(seconds_of(partial(call, size.files)) for size in sizes))
    with serve(run) as (client, _):

        def ask(files: Sequence[Path]) -> None:
            archive = new_folder() / "inputs.zip"
            with zipfile.ZipFile(archive, "w") as packed:
                for file in files:
                    packed.write(file, f"{file.parent.name}/{file.name}")
            upload = {"file": (archive.name, archive.read_bytes())}
            answers = client.post("predict", files=upload).raise_for_status().json()
            assert not any("error" in answer for answer in answers)

        ask(sizes[0].files[:1])
        print_row(f"`serve` of {run.name}", *(seconds_of(partial(ask, s.files)) for s in sizes))


def time_classes(training: Inputs, sizes: Sequence[Inputs], encoder: str = "") -> None:
    """Time the classifier and retrieval. `encoder` is what `audit` works with."""
    folders = [size.folder for size in sizes]
    run = trained("classifier", training.folder)
    time_command(folders, "classifier inspect --preset small --data DATA --output OUT.png")
    time_command(folders, "classifier predict RUN --data DATA --output OUT.csv", run)
    time_command(folders, "classifier evaluate RUN --data DATA", run)
    time_command(folders, "classifier embed RUN --data DATA --output OUT.npz", run)
    time_command(folders, f"classifier audit {encoder} --data DATA --output OUT")
    time_interfaces(run, "predict", sizes)
    time_command([folders[0], None], "classifier explain RUN --data DATA --output OUT", run)
    pools = None, without_labels(sizes[1])
    time_command(pools, "classifier suggest RUN --count 10 --data DATA --output OUT.csv", run)
    run = trained("retrieval", training.folder)
    time_command(folders, "retrieval index RUN --data DATA --output OUT", run)
    time_command(folders, "retrieval search RUN --gallery DATA --query DATA --output OUT.csv", run)
    time_command(folders, "retrieval evaluate RUN --data DATA", run)
    time_interfaces(run, "embed", sizes)


def time_captions(training: Inputs, sizes: Sequence[Inputs]) -> None:
    folders = [with_captions(size) for size in sizes]
    run = trained("captioning", with_captions(training), "--steps", 100)
    time_command(folders, "captioning caption RUN --data DATA --output OUT.csv", run)
    time_command(folders, "captioning evaluate RUN --data DATA", run)
    time_interfaces(run, "caption", sizes)


def pictures() -> None:
    training = few_and_all(data("cifar10", "train.zip"), ".jpg")[0]
    sizes = few_and_all(data("cifar10", "test.zip"), ".jpg")
    print_row("Seconds", *(f"{len(size.files):,} pictures" for size in sizes))
    time_classes(training, sizes, "--backbone mobilenet --image-size 32")
    time_captions(training, sizes)
    folders = [size.folder for size in sizes]
    run = trained("moco", training.folder)
    time_command(folders, "moco embed RUN --data DATA --output OUT.npz", run)
    time_command(folders, "moco evaluate RUN --data DATA", run)


def sounds() -> None:
    training = few_and_all(data("fsdd", "test.zip"), ".wav")[1]
    sizes = few_and_all(data("fsdd", "train.zip"), ".wav")
    print_row("Seconds", *(f"{len(size.files):,} sounds" for size in sizes))
    time_classes(training, sizes, "--pad-seconds 0")
    time_captions(training, sizes)


def series_in_files(split: str) -> list[Inputs]:
    """Write each series of MoteStrain into a CSV of its own, as a logger would."""
    with zipfile.ZipFile(data("ucr", "MoteStrain.zip")) as archive:
        table = np.loadtxt(archive.open(f"MoteStrain_{split}.tsv"))
    packed = new_folder() / "series.zip"
    with zipfile.ZipFile(packed, "w") as archive:
        for number, (label, *values) in enumerate(table):
            lines = "\n".join(map(str, ["value", *values]))
            archive.writestr(f"class{label:.0f}/{number}.csv", lines)
    return few_and_all(packed, ".csv")


def series() -> None:
    sizes = series_in_files("TEST")
    print_row("Seconds", *(f"{len(size.files):,} series" for size in sizes))
    time_classes(series_in_files("TRAIN")[1], sizes)


def speech() -> None:
    large = unpacked(data("librispeech", "test.zip"))
    files = sorted(large.glob("*/*.flac"))
    run = trained("vae", data("librispeech", "train.zip"))
    print_row("Seconds", "One sentence", f"{len(files)} sentences")
    sizes = files[0], large
    time_command(sizes, f"vae convert RUN --source DATA --target {files[-1]} --output OUT", run)
    time_command([files[0], None], "vae prepare RUN --target DATA --output OUT.voice", run)
    time_command([None, large], "vae evaluate RUN --data DATA", run)


def tools() -> None:
    folder = few_and_all(data("cifar10", "test.zip"), ".jpg")[0].folder
    one = trained("classifier", folder)
    many = new_folder()
    for number in range(30):
        shutil.copytree(one, many / f"run-{number}")
    print_row("Seconds", "One run", "30 runs")
    for line in ("runs", "compare --output OUT.png", "report --output OUT.html"):
        seconds = []
        for runs in ([one], sorted(many.iterdir())):
            words = line.replace("OUT", str(new_folder() / "output")).split()
            where = [runs[0].parent] if line == "runs" else runs
            seconds.append(seconds_of(partial(lockstep, *words, *where)))
        print_row(f"`{words[0]}`", *seconds)
    print_row(
        "`export`", seconds_of(partial(lockstep, "export", one, "--output", new_folder())), ""
    )
    print_row("`doctor`", seconds_of(partial(lockstep, "doctor")), "")


if __name__ == "__main__":
    choose(pictures, sounds, series, speech, tools)
