"""Run folders as release 0.1.0 wrote them, paused at step 2 of 4, with their generated data.

`expected.json` holds what that release printed for `evaluate`, and its losses when it resumed.
Never write these again: a later release must open them as they are.
"""

import json
import shutil

import pytest
import torch
from harness import ROOT, call, distance, exported, history, read, tool

from common import UserError, load_model
from common.core.shipped import recipe_files
from common.models.exported import FORMAT

STORED = ROOT / "tests/format_1"
DATA = {"vae": "sounds", "captioning": "sounds", "classifier": "series.csv"}
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.parametrize("name", recipe_files())


@pytest.fixture
def run(name, tmp_path, monkeypatch):
    for folder in (name, "data"):
        shutil.copytree(STORED / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path / name


@pytest.mark.slow
def test_it_resumes_as_its_own_release_did(run, name):
    assert call(name, "--config", run / "config.yaml") == 0
    assert read(run, "results.json")["step"] == 4
    assert len(read(run, "run.json")["launches"]) == 2
    losses = [row["train/loss"] for row in history(run)]
    assert losses == pytest.approx(EXPECTED[name]["losses"], rel=1e-3)


def test_its_model_gives_what_it_gave(run, name, capsys):
    data = f"--data data/{DATA.get(name, 'images')}" + " --pairs 0" * (name == "vae")
    assert call(name, "evaluate", run, data) == 0
    found, expected = json.loads(capsys.readouterr().out), EXPECTED[name]["evaluate"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_load_model_needs_no_data(run, name):
    shutil.rmtree("data")
    model = load_model(str(run))
    prefix = "encoder." * (name == "moco")
    assert distance({prefix + n: t for n, t in model.state_dict().items()}, exported(run)) == 0
    assert not model.training and model.exported.config.batch_size == 4
    if name in ("moco", "retrieval"):
        assert len(model(torch.zeros(3, 16, 16, 3, dtype=torch.uint8))) == 3


def test_a_newer_format_is_refused_wherever_a_run_is_named(run, name, capsys):
    for file in ("run.json", "model/model.json"):
        (run / file).write_text(json.dumps(read(run, file) | {"format": FORMAT + 1}))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert call(name, "--config", run / "config.yaml") == 2
    assert call(name, "--config", run / "config.yaml", "--output new --init-from", run) == 2
    assert call(name, "evaluate", run, "--data data") == 2
    assert tool("compare", run) == 2
    assert (
        capsys.readouterr().err.count(f"has format {FORMAT + 1}, newer than this Lockstep reads")
        == 4
    )
    with pytest.raises(UserError, match="Upgrade"):
        load_model(run)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
