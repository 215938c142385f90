"""Starting runs, through the real launcher or in this process, and reading what they leave."""

import csv
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import psutil
import safetensors.torch

from common import fit
from common.cli.catalogue import load_recipe
from common.data.examples import decode_usable
from common.data.reading import Reading
from common.tools.main import main

ROOT = Path(__file__).parent.parent
TOY = ROOT / "tests/programs/toy.py"
VAE = ROOT / "recipes/vae.py"
MOCO, RETRIEVAL = ROOT / "recipes/moco.py", ROOT / "recipes/retrieval.py"
CLASSIFIER, CAPTIONING = ROOT / "recipes/classifier.py", ROOT / "recipes/captioning.py"
BIN = Path(sys.executable).parent
TINY_VAE = "--channels 8 --segment-frames 16 --batch-size 4 --steps 4 --pairs 4"
# Each recipe's demo, made lighter where that changes nothing of kind.
LIGHTER = {
    "moco": "--width 8 --round-size 33 --passes 2 --queue-size 40 --group-size 2",
    "retrieval": "--width 8 --per-class 3 --cross-entropy-weight 0.3 --attention",
    "classifier": "--width 8 --class-weights balanced",
    "captioning": "--width 8 --decoder-width 32 --decoder-layers 1 --dropout 0.1",
}
TIMINGS = ("train/examples_per_second", "train/data_wait")


def words(*parts):
    """Strings are split as a shell would; paths and numbers stay one word."""
    return [
        w for part in parts for w in (shlex.split(part) if isinstance(part, str) else [str(part)])
    ]


def launcher(processes, config=None, *flags):
    config = ROOT / "accelerate_configs" / (config or ("cpu.yaml", "multi_cpu.yaml")[processes > 1])
    program = shutil.which("accelerate", path=BIN) or shutil.which("accelerate")
    start = words(Path(program), "launch --config_file", config)
    return start + words("--num_processes", processes, *flags)


class Job:
    """A command whose processes, even orphans, are known by a mark in their environment."""

    def __init__(self, command, log, cwd=None, **environment):
        self.mark, self.log = uuid.uuid4().hex, log
        merged = {**os.environ, **environment, "LOCKSTEP_TEST_JOB": self.mark}
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command,
                cwd=cwd,
                env={name: str(value) for name, value in merged.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LOCKSTEP_TEST_JOB") == self.mark:
                    found.append(process)
        return found

    def until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting:\n{self.output}"
            time.sleep(0.05)

    def until_step(self, run, step):
        def reached():
            assert self.process.poll() is None, self.output
            return any(number >= step for number in checkpoints(run))

        self.until(reached)

    def wait(self, seconds=180):
        """The exit status, once no process of the job is left."""
        self.until(lambda: self.process.poll() is not None, seconds)
        self.until(lambda: not self.processes(), 30)
        return self.process.returncode


def finish(command, folder, seconds=180, **environment):
    """Run a command to its end in `folder`; return its status and output."""
    with Job(command, folder / f"{uuid.uuid4().hex}.log", folder, **environment) as job:
        return job.wait(seconds), job.output


def launch(processes, script, run, *flags, **environment):
    command = launcher(processes) + words(script, "--output", run, *flags)
    status, output = finish(command, run.parent, **environment)
    assert status == 0, output
    assert process_counts(run)[-1] == processes
    return output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def finish_as_machines(start, rest, folder, count, **environment):
    """Like `finish`, with a launcher for each process, as if each had a machine to itself.

    NCCL refuses two processes on one GPU, unless it takes them for two hosts.
    """
    meeting = words("--num_machines", count, "--main_process_port", free_port(), "--same_network")
    environment |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    with ExitStack() as stack:
        jobs = []
        for rank in range(count):
            command = start + meeting + words("--machine_rank", rank) + rest
            log = folder / f"{uuid.uuid4().hex}.log"
            job = Job(command, log, folder, NCCL_HOSTID=f"machine-{rank}", **environment)
            jobs.append(stack.enter_context(job))
        return max(abs(job.wait(900)) for job in jobs), "".join(job.output for job in jobs)


def launch_many(processes, jobs, folder, *how, as_machines=False, **environment):
    """`jobs` is a list of (recipe, run, flags, whether in fp64). `how` goes to `launcher`."""
    plan = folder / f"{uuid.uuid4().hex}.json"
    entries = [
        {"recipe": str(recipe), "flags": words(flags, "--output", run), "double": double}
        for recipe, run, flags, double in jobs
    ]
    plan.write_text(json.dumps(entries))
    start, rest = launcher(processes, *how), words(ROOT / "tests/programs/many.py", plan)
    if as_machines:
        status, output = finish_as_machines(start, rest, folder, processes, **environment)
    else:
        status, output = finish(start + rest, folder, seconds=900, **environment)
    assert status == 0, output
    assert [process_counts(run)[-1] for _, run, _, _ in jobs] == [processes] * len(jobs)
    return output


def train(script, run, *flags):
    recipe, _ = load_recipe(str(script))
    return fit(recipe.parse(words("--output", run, *flags)), recipe.build)


def call(script, *arguments):
    """A recipe's command line, in this process; returns the exit status."""
    try:
        load_recipe(str(script))[0].main(words(*arguments), "recipe")
    except SystemExit as end:
        return end.code
    return 0


def tool(*arguments):
    """The `lockstep` command, in this process; returns the exit status."""
    try:
        with mock.patch.object(sys, "argv", ["lockstep", *words(*arguments)]):
            main()
    except SystemExit as end:
        return end.code
    return 0


def read(run, name):
    return json.loads((run / name).read_text())


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_table(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def build(script, *flags):
    recipe, _ = load_recipe(str(script))
    return recipe.build(recipe.parse(words(*flags)))


def process_counts(run):
    return [launch["hardware"]["processes"] for launch in read(run, "run.json")["launches"]]


def checkpoints(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def weights(run, step=None):
    step = checkpoints(run)[-1] if step is None else step
    return safetensors.torch.load_file(run / f"checkpoints/step-{step:08d}/model.safetensors")


def exported(run):
    return safetensors.torch.load_file(run / "model/model.safetensors")


def history(run, timings=False):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in row.items() if timings or k not in TIMINGS} for row in rows]


def distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(tensor.isfinite().all() for tensor in (*ours.values(), *theirs.values()))
    return max((ours[name].double() - theirs[name].double()).abs().max().item() for name in ours)


def assert_identical(run, reference):
    assert checkpoints(run)[-1] == checkpoints(reference)[-1]
    assert distance(weights(run), weights(reference)) == 0
    assert distance(exported(run), exported(reference)) == 0
    assert history(run) == history(reference)
    assert read(run, "results.json") == read(reference, "results.json")


def decode_files(files, decode, settings):
    return decode_usable(files, lambda file: file, decode, settings, Reading())[1]


def plain_keys(labels):
    """Retrieval's keys of images that have no copies and no groups."""
    import torch

    from common.methods.retrieval.metrics import Keys

    return Keys(labels, torch.arange(len(labels)), torch.arange(len(labels)))


def scored_on_itself(data):
    """The flags that test on the training data, which is otherwise left out of the figures."""
    return "--data", data, "--test-data", data, "--no-group-related"


def image_reader(reading=None, **options):
    """A reader of pictures at 16 pixels, with their classes."""
    from common.embedding.examples import ClassReader
    from common.vision.modality import ImageModality
    from common.vision.settings import ImageSettings

    modality = ImageModality(ImageSettings(image_size=16, width=1))
    return ClassReader(modality, reading or Reading(), **options)


def served(run, gallery=None):
    """A client of what `lockstep serve` offers for a run, in this process."""
    from fastapi.testclient import TestClient

    from common import load_predictor
    from common.tools.serving.app import make_app
    from common.tools.serving.serve import service_of

    return TestClient(make_app(service_of(load_predictor(run), gallery), "recipe", 1))
