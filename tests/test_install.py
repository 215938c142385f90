"""Installed outside the checkout, from a built wheel and from a git URL.

Each goes into a fresh environment that borrows only the dependencies from this one.
"""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest
from harness import (
    ROOT,
    TINY_VAE,
    Job,
    assert_identical,
    distance,
    finish,
    history,
    launcher,
    process_counts,
    read,
    weights,
    words,
)

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

PACKAGED = "common recipes accelerate_configs configs sweeps templates pyproject.toml README.md"
PIP = "-m pip --quiet --disable-pip-version-check"
OFFLINE = "--no-deps --no-index --no-build-isolation"


def check(*command, folder):
    subprocess.run(words(*command), cwd=folder, check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """source -> the environment's folder."""
    folder = tmp_path_factory.mktemp("install")
    (source := folder / "source").mkdir()
    for name in [*PACKAGED.split(), ".gitignore"]:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        check("git -c commit.gpgsign=false", step, *["--quiet"] * (step != "add ."), folder=source)
    check(Path(sys.executable), PIP, "wheel", OFFLINE, source, folder=folder)

    sources = {"wheel": next(folder.glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, what in sources.items():
        venv.create(folder / name, symlinks=True)
        (packages,) = (folder / name).glob("lib/*/site-packages")
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        check(
            folder / name / "bin/python",
            PIP,
            "install --ignore-installed",
            OFFLINE,
            what,
            folder=folder,
        )
    shutil.rmtree(source)
    return {name: folder / name for name in sources}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_the_shipped_files_are_at_hand(installed, source, tmp_path):
    def run(program, *arguments):
        status, output = finish(words(installed[source] / "bin" / program, *arguments), tmp_path)
        assert status == 0, output
        return output

    package = Path(run("python", "-c 'import common; print(common.__path__[0])'").strip())
    assert installed[source] in package.parents
    assert (package / "py.typed").is_file()
    assert "Finished at step 4" in run("lockstep", "vae", TINY_VAE, "--val-fraction 0 --output run")
    command = words(installed[source] / "bin/lockstep", "serve run --port 0")
    with Job(command, tmp_path / "log", tmp_path) as job:
        job.until(lambda: "Ctrl-C" in job.output or job.process.poll() is not None)
        address = re.search(r"http://127.0.0.1:\d+", job.output)[0]
        assert "The target voice" in httpx.get(address, trust_env=False).text
        assert httpx.get(f"{address}/page.js", trust_env=False).is_success
    run("lockstep", "configs")
    for folder in ("accelerate_configs", "sweeps"):
        copied, ours = (
            {f.name: f.read_bytes() for f in (r / folder).iterdir()} for r in (tmp_path, ROOT)
        )
        assert copied == ours


def test_a_new_recipe_trains_resumes_and_logs(installed, tmp_path):
    def run(*arguments, **environment):
        status, output = finish(
            words(installed["wheel"] / "bin/python", *arguments), tmp_path, **environment
        )
        assert status == 0, output
        return output

    run("-m common.tools.main new mine")
    launch = "-m accelerate.commands.launch mine.py --steps 300 --output run"
    run(launch, "--stop-at 100", WANDB_MODE="offline")
    assert "Resuming run from step 100" in run(launch, WANDB_MODE="offline")
    folder = tmp_path / "run"
    assert process_counts(folder) == [1, 1]
    assert read(folder, "results.json")["val/loss"] < history(folder)[0]["train/loss"] / 2
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1


def test_every_template_keeps_the_promise_outside_the_checkout(installed, tmp_path, tiny_model):
    python = installed["wheel"] / "bin/python"
    flags = {
        "table": "",
        "dataset": "--width 4",
        "text": f"--model {tiny_model('gpt2')}",
        "gan": "",
        "diffusion": "--channels 8 --sampling-steps 2",
    }
    common = "--steps 8 --batch-size 11 --micro-batch-size 3 --log-every 2 --val-fraction 0.02"
    for template in flags:
        new = f"-m common.tools.main new my_{template} --template {template}"
        assert finish(words(python, new), tmp_path)[0] == 0
    for processes, pause in ((1, "--stop-at 3"), (3, "--stop-at 6"), (2, "")):
        ways = {"moved": f"--exact {pause}"}
        ways |= {f"plain{processes}": "--lr 1e-5"} if processes < 3 else {}
        ways |= {"whole": "--exact --workers 2"} if processes == 1 else {}
        jobs = [
            {
                "recipe": f"my_{template}.py",
                "flags": words(common, own, way, f"--output {template}-{name}"),
                "double": False,
            }
            for template, own in flags.items()
            for name, way in ways.items()
        ]
        (tmp_path / "plan.json").write_text(json.dumps(jobs))
        program = words(ROOT / "tests/programs/many.py", "plan.json")
        command = [str(python), "-m", "accelerate.commands.launch", *launcher(processes)[2:]]
        status, output = finish([*command, *program], tmp_path, 600)
        assert status == 0, output
    for template in flags:
        runs = {run.name.partition("-")[2]: run for run in tmp_path.glob(f"{template}-*")}
        assert process_counts(runs["moved"]) == [1, 3, 2]
        assert_identical(runs["moved"], runs["whole"])
        assert distance(weights(runs["plain1"]), weights(runs["whole"])) > 1e-4
        assert distance(weights(runs["plain2"]), weights(runs["plain1"])) <= 1e-5
    assert all("lora" in name for name in weights(tmp_path / "text-whole"))
