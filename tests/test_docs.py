"""The manual's commands and Python, run page by page and in order on generated data.

Trainings are cut to two steps in this process, after the real launcher's parser has read the line.
"""

import json
import pickle
import re
import runpy
import shlex
import shutil
import tomllib
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import yaml
from accelerate.commands.launch import launch_command_parser
from harness import LIGHTER, ROOT, TINY_VAE, build, call, served, tool, write_table
from PIL import Image
from wandb_stand_in import StandIn

import common
from common.cli.catalogue import load_recipe
from common.cli.launch import read_config
from common.core.shipped import recipe_files
from common.training.task import GROUP_OF

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
]
RESULTS = ROOT / "docs/results.md"
# The benchmarks behind each row of the README's results.
HEADLINES = [
    ["pretrained.py groceries"],
    ["photographs.py trainer"],
    ["photographs.py names"],
    ["series.py accuracy"],
    ["anomalies.py surfaces"],
    ["photographs.py products"],
    ["photographs.py captions"],
    ["captioning.py pictures"],
    ["voice.py target_speech"],
    ["moco.py states"],
]
PROGRAMS = ("accelerate", "lockstep", "python", "pip", "pytest", "wandb", "sbatch")
SHORT = "--steps 2 --batch-size 4"
HUB = {
    "openai/whisper-tiny": "whisper",
    "openai/whisper-base": "whisper",
    "distilbert/distilgpt2": "gpt2",
    "facebook/dinov2-small": "dinov2",
    "google/siglip2-base-patch16-224": "siglip",
}


@pytest.fixture
def workplace(tmp_path, monkeypatch, recordings, pictures, sounds, tiny_model):
    """A clone's files, and what the pages call their data. A Hub id names a tiny model's folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "sweeps", "sweeps")  # `lockstep new` writes there
    folders = {name: ROOT / name for name in ("recipes", "accelerate_configs", "configs")}
    folders |= dict.fromkeys(("speech", "other_speech"), recordings)
    folders |= dict.fromkeys(
        ("images", "new_images", "test_images", "labelled", "gallery"), pictures
    )
    folders |= dict.fromkeys(("products", "other_products", "pets"), pictures)
    for name, source in (folders | {name: tiny_model(kind) for name, kind in HUB.items()}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(source)
    for name, source in zip(("words.wav", "voice.wav"), recordings.glob("*/*.wav"), strict=False):
        shutil.copy(source, name)
    shutil.copy(next(pictures.glob("*/*")), "photo.jpg")

    clips = sorted(sounds.glob("*.wav"))
    for split, some in (("development", clips[:8]), ("evaluation", clips[8:])):
        rows = [(clip.name, "a tone", "a noise") for clip in some]
        write_table(
            Path(f"clotho/clotho_captions_{split}.csv"),
            ("file_name", "caption_1", "caption_2"),
            *rows,
        )
        Path("clotho", split).mkdir()
        for clip in some:
            shutil.copy(clip, Path("clotho", split))

    rng = np.random.default_rng(0)
    for name in ("traces", "later", "new", "other", "mine"):
        np.savez(name, x=rng.normal(size=(12, 30)), y=np.arange(12) % 2)
        Path(name).mkdir()
        shutil.copy(f"{name}.npz", name)
    mels = {f"p{n % 2}_{n}.wav": rng.normal(size=(140, 16)).astype(np.float32) for n in range(4)}
    Path("train.pkl").write_bytes(pickle.dumps(mels))
    Path("attr.pkl").write_bytes(pickle.dumps({"mean": np.full(16, 0.5), "std": np.full(16, 0.1)}))
    Path("train_samples_128.json").write_text(json.dumps([[name, 3] for name in mels]))


def train_or_use(script, *arguments):
    if arguments and not arguments[0].startswith("-"):
        return call(script, *map(shlex.quote, arguments))
    lighter = "--pairs 4 --workers 0" if "vae" in script else ""
    lighter = "--round-size 8 --walk-length 8" if "moco" in script else lighter
    return call(script, *map(shlex.quote, arguments), SHORT, lighter)


def run_command(program, *arguments):
    """Its exit status. What takes minutes or a cluster is checked here, and run by other tests."""
    match program, *arguments:
        case "accelerate", "launch", *rest:
            parsed = launch_command_parser().parse_args(rest)
            read_config(parsed.config_file and Path(parsed.config_file))
            return train_or_use(parsed.training_script, *parsed.training_script_args)
        case "lockstep", "verify", recipe, *flags:
            load_recipe(recipe)[0].parse(flags)
        case "lockstep", "serve", run, *_:
            photo = {"file": ("photo.jpg", Path("photo.jpg").read_bytes())}
            assert served(run).post("/predict", files=photo).json()[0]["label"]
        case "lockstep", name, *rest if name in recipe_files():
            return train_or_use(name, *rest)
        case "lockstep", *rest:
            return tool(*map(shlex.quote, rest))
        case "python", script, *rest if script.startswith("recipes/"):
            return train_or_use(script, *rest)
        case "python", script, *rest:
            source = (ROOT / script).read_text()
            assert all(
                word.strip("-").replace("-", "_") in source for word in rest if not word.isdigit()
            )
        case "pip", "install", "-e", what:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
                "optional-dependencies"
            ]
            assert set(re.findall(r"\w+", what)) <= set(extras)
        case "sbatch", script, run, *rest:
            assert Path(script).is_file()
            parsed = launch_command_parser().parse_args(rest)
            recipe, _ = load_recipe(parsed.training_script.removeprefix("recipes."))
            recipe.parse([*parsed.training_script_args, "--output", run])
        case "wandb", "sweep", file:
            assert yaml.safe_load(Path(file).read_text())["parameters"]
        case _:
            assert (program, *arguments[:1]) in (("pytest",), ("pytest", "-m"), ("wandb", "agent"))
    return 0


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.exhaustive] * (page != PAGES[0])) for page in PAGES],
    ids=lambda page: page.stem,
)
def test_what_a_page_shows_works(page, workplace, monkeypatch, capsys, request):
    if page.stem == "tutorial-photographs":
        request.getfixturevalue("toys")
        Path("photos").symlink_to(request.getfixturevalue("photos"))
        for file in Path("photos").glob("*/*"):
            (folder := Path("new_photos", file.parent.name)).mkdir(parents=True, exist_ok=True)
            noise = np.random.default_rng(int(file.stem)).integers(60, size=(1, 36, 3))
            pixels = np.asarray(Image.open(file)).mean(1, keepdims=True) + noise
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / file.name)
    if page.stem == "tutorial-porting":  # which writes its own
        for name in ("accelerate_configs", "configs"):
            Path(name).unlink()
    if page.stem == "classifier":
        assert train_or_use("classifier", "--data", "other.npz", "--output", "runs/ecg") == 0
    if page.stem == "loop":
        shutil.copytree(next(Path("images").iterdir()), "pool")
        for file in Path("pool").iterdir():
            Image.open(file).rotate(90).save(file)
    if page.stem == "promise":
        assert tool("new my_recipe") == 0
    if page.stem == "api":
        assert tool("new prices") == 0
        assert train_or_use("prices.py", "--output", "runs/prices") == 0
    names = {}
    with StandIn() as service:
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M):
            if script := re.match(r"# (\w+\.py)\n", block):
                Path(script[1]).write_text(block)
            elif language == "python":
                exec(block, names)
            for line in [] if language else block.replace(" && ", "\n").splitlines():
                if line.partition(" ")[0] in PROGRAMS:
                    with monkeypatch.context() as patch:
                        online = service.environment | {"WANDB_RUN_ID": "3f9a1c7be204"}
                        for name, value in online.items() if "wandb" in line else ():
                            patch.setenv(name, value)
                        status = run_command(*shlex.split(line, comments=True))
                    assert status == 0, f"{line}\n{capsys.readouterr().err}"
        service.shutdown()


@pytest.mark.parametrize("name", recipe_files())
def test_a_demo_suggests_a_command_that_needs_no_clone(name):
    task = build(name, LIGHTER.get(name, TINY_VAE))
    program, recipe, *flags = shlex.split(task.next_command, comments=True)
    assert (program, recipe) == ("lockstep", "{recipe}")
    load_recipe(name)[0].parse(flags)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_the_settings_page_is_what_the_code_gives():
    generator = runpy.run_path(str(ROOT / "docs/make_settings.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run docs/make_settings.py"


def test_the_api_page_names_every_public_name_and_field():
    text = (ROOT / "docs/api.md").read_text()
    for name in (*common.__all__, *GROUP_OF, *(field.name for field in fields(common.Task))):
        assert re.search(rf"`{name}\b", text), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_file_that_a_page_names_exists(page):
    for name in re.findall(r"`((?:common|recipes|tests|benchmarks)/[\w/.]*)`", page.read_text()):
        assert (ROOT / name).exists() or name == "common/shipped/", name


def test_each_result_names_its_benchmark_and_can_be_recorded_again(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    record, page = runpy.run_path(str(ROOT / "benchmarks/record.py")), RESULTS.read_text()
    commands = re.findall(r"<!-- (.*) -->", page)
    assert len(commands) == len(set(commands)) == len(re.findall(r"^\*`benchmarks/", page, re.M))
    for command in commands:
        script, *parts = command.split()
        source = (ROOT / "benchmarks" / script).read_text()
        assert all(part.strip("-") in source for part in parts if not part.isdigit()), command
    changed = record["with_output"](page, "chaos.py --kills 24", "noise\n| A | B |\n| 1 | 2 |")
    assert "24 -->\n| A | B |\n| --- | --- |\n| 1 | 2 |\n\n*`benchmarks/chaos.py" in changed
    assert changed.count("<!--") == len(commands)


def cells_of(command):
    """The numbers in a benchmark's tables, and in the paragraph above, which has the peers'."""
    before, after = RESULTS.read_text().split(f"<!-- {command} -->")
    block = before.strip().rpartition("\n\n")[2] + after.split("*`benchmarks/")[0]
    found = re.findall(r"(?<![\w.])(\d+\.\d+)(?!\w|\.\d)( %)?", block)
    return [float(number) / (100 if is_percent else 1) for number, is_percent in found]


def test_each_figure_of_the_readme_is_in_the_table_of_its_own_benchmark():
    table = (ROOT / "README.md").read_text().split("## Results")[1].split("##")[0]
    rows = [row for row in table.splitlines() if row.startswith("| `")]
    assert len(rows) == len(HEADLINES)
    for row, commands in zip(rows, HEADLINES, strict=True):
        measured = [number for command in commands for number in cells_of(command)]
        for figure, is_percent in re.findall(r"(\d+\.\d+)( %)?", " ".join(row.split(" | ")[2:])):
            written = (f"{100 * n:.1f}" if is_percent else f"{n:.3f}" for n in measured)
            assert figure in written, (figure, commands)
