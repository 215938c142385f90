"""`compare`, `doctor`, `configs` and `new`, and how quickly a flag is answered."""

import importlib
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from harness import ROOT, TOY, call, history, read, tool, train, words, write_table
from PIL import Image

from common import UserError, load_model
from common.cli.catalogue import load_recipe
from common.core.shipped import recipe_files
from common.data.numbers import read_numbers
from common.data.reading import Reading


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_compare_shows_what_differs_beside_the_results(tmp_path, capsys):
    slow, fast = tmp_path / "slow", tmp_path / "_[red]$\\x$\x1b"
    train(TOY, slow, "--lr 0.00012345")
    train(TOY, fast, "--stop-at 12")
    capsys.readouterr()
    assert tool("compare", slow, fast) == 0
    table = {
        row[0]: row[1:] for line in capsys.readouterr().out.splitlines() if (row := line.split())
    }
    assert table["Setting"] == ["slow", r"_[red]$\x$\x1b"]
    assert table["lr"] == ["0.00012345", "0.05"]
    assert "batch_size" not in table and "output" not in table
    assert (table["finished"], table["step"]) == (["yes", "no"], ["20", "12"])
    losses = read(slow, "results.json")["val/loss"], history(fast)[-2]["val/loss"]
    assert list(map(float, table["val/loss"])) == pytest.approx(losses, rel=1e-3)
    colours = {c for _, c in Image.open("runs/compare.png").convert("RGB").getcolors(10**6)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # matplotlib's first two


def test_compare_names_what_is_no_run(run, capsys):
    assert tool("compare", run) == 2
    (train(TOY, run, "--steps 1") / "config.yaml").write_text("[")
    assert tool("compare", run) == 2
    said = capsys.readouterr().err
    assert f"{run} does not exist" in said and f"{run} is damaged" in said


def config_file(tmp_path, base, **changes):
    settings = yaml.safe_load((ROOT / "accelerate_configs" / base).read_text()) | changes
    (tmp_path / "accelerate.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "accelerate.yaml"


@pytest.mark.slow
def test_doctor_tells_what_a_config_gives_and_not_what_it_asks(tmp_path, capsys, monkeypatch):
    asked = {"distributed_type": "MULTI_CPU", "num_processes": 2, "mixed_precision": "fp16"}
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    (tmp_path / "datasets.py").touch()
    assert tool("doctor --config_file", config_file(tmp_path, "cpu.yaml", **asked)) == 0
    said = " ".join(capsys.readouterr().out.split())
    for words_ in (
        "Processes 1 Devices cpu",
        "Precision fp32",
        "W&B disabled",
        "asks for 2 processes and gets 1 here, because MULTI_CPU needs MPI",
        "A CPU has no fp16 mode",
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS is 4",
        "datasets.py hides the module",
    ):
        assert words_ in said


@pytest.mark.slow
def test_doctor_starts_this_machines_share_of_several(tmp_path, capsys):
    file = config_file(tmp_path, "multi_node.yaml", num_processes=4, machine_rank=1)
    assert tool("doctor --config-file", file) == 0
    said = capsys.readouterr().out
    assert "2 on each of 2 machines" in said and "a disk that all machines share" in said
    assert "asks for" not in said


@pytest.mark.parametrize(
    ("kind", "name"), [("DEEPSPEED", "DeepSpeed"), ("MEGATRON_LM", "Megatron-LM"), ("XLA", "A TPU")]
)
def test_an_unsupported_config_is_refused_before_it_is_launched(
    tmp_path, monkeypatch, capsys, kind, name
):
    file = config_file(tmp_path, "multi_gpu.yaml", distributed_type=kind)
    monkeypatch.setattr("accelerate.commands.config.default_config_file", str(file))
    assert (tool("doctor"), tool(TOY), tool("verify", TOY)) == (2, 2, 2)
    assert capsys.readouterr().err.count(f"Error: {name} is not supported") == 3


def test_configs_replaces_no_file(tmp_path):
    assert tool("configs") == 0
    (tmp_path / "sweeps/vae.yaml").write_text("mine")
    assert tool("configs") == 0
    assert (tmp_path / "sweeps/vae.yaml").read_text() == "mine"
    assert (tmp_path / "accelerate_configs/slurm.sh").is_file()


def test_a_new_recipe_learns_a_table_and_load_model_finds_it(tmp_path, run):
    assert tool("new rents") == 0
    assert len((tmp_path / "rents.py").read_text().splitlines()) < 80
    x = np.random.default_rng(0).uniform(0, 100, (300, 2))
    rows = np.column_stack([x, 5000 + 30 * x[:, 0] - 10 * x[:, 1]])
    train("rents.py", run, "--steps 400 --data", write_table(tmp_path / "t.csv", "aby", *rows))
    assert read(run, "results.json")["val/loss"] < 0.01
    assert load_model(run)(torch.tensor([[50.0, 20.0]])).item() == pytest.approx(6300, abs=100)
    (tmp_path / "rents.py").write_text("raise SystemExit('a script that is no recipe')")
    with pytest.raises(UserError, match="Give that recipe's file"):
        load_model(run)


def test_load_model_builds_a_recipe_that_has_no_restore(run):
    assert load_model(train(TOY, run, "--steps 2"), TOY).norm.num_batches_tracked == 2


@pytest.mark.parametrize("name", ["mine", "vae", "json", "torch", "common", "../up", "a b", "1st"])
def test_new_refuses_a_name_that_would_harm(tmp_path, name):
    (tmp_path / "mine.py").write_text("mine")
    assert tool("new", f"'{name}'") == 2
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.py": "mine"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,x\n", "line 3, has 'x'"),
        ("1,2\n3\n", "line 2, must have 2"),
        ("", "two or more"),
    ],
)
def test_a_bad_table_of_numbers_names_its_line(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_numbers("t.csv", Reading())


@pytest.mark.parametrize(
    "text", ["a,b,c,\n1,2,3,\n4,5,6,\n", "a;;b;c\n1;;2;3\n4;;5;6\n", "0,1,2\n1,2,3\n4,5,6\n"]
)
def test_empty_columns_and_pandas_numbered_header_are_no_data(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert read_numbers("t.csv", Reading()).tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_missing_extra_names_its_install_command(monkeypatch, capsys):
    for library in ("wandb_workspaces", "gymnasium"):
        monkeypatch.setitem(sys.modules, library, None)
    assert tool("dashboard --dry-run") == 2
    assert call("moco", "--env CartPole-v1") == 2
    said = capsys.readouterr().err
    for extra in ("dashboards", "envs"):
        assert f'pip install "lockstep-recipes[{extra}]"' in said


@pytest.mark.parametrize("name", recipe_files())
def test_a_shipped_recipe_is_one_module_however_it_is_reached(name):
    recipe = importlib.import_module(f"recipes.{name}").recipe
    assert load_recipe(name)[0] is load_recipe(str(recipe_files()[name]))[0] is recipe
    assert all(field.description for field in recipe.settings.model_fields.values())


@pytest.mark.parametrize("name", recipe_files())
def test_help_opens_with_an_example_and_the_main_flags(name, capsys, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 200)
    assert call(name, "--help-all") == 0
    text = capsys.readouterr().out
    example = re.search(r"Example: recipe (.*)", text)
    load_recipe(name)[0].parse(words(example[1]))
    assert example.start() < text.index("─ Main flags") < text.index("--lr ") < text.index("─ Data")
    assert "'{split}/*/{label}/*'" in text  # which is no markup


@pytest.mark.parametrize("name", recipe_files())
def test_the_short_help_fits_a_screen_and_starts_with_the_commands(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert call(name, "--help") == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 60
    assert text.index("  evaluate ") < text.index("  --data PATH") < text.index("--help-all")


def test_help_imports_no_library_that_only_training_needs():
    check = "import sys, recipes.classifier, recipes.vae; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert "recipes.vae" in loaded.stdout.split()
    heavy = {"datasets", "matplotlib", "pandas", "sklearn", "transformers", "wandb"}
    assert not heavy & set(loaded.stdout.split())
