"""What earlier releases stored opens, predicts what it predicted, and resumes.

`write_stored.py` wrote each folder, with the release of that format. Never write one again.
"""

import json
import shutil
from pathlib import Path

import pytest
from harness import ROOT, call, history, read, tool
from write_stored import RUNS, SEARCH, predictions

from common import load_index, load_predictor

FORMATS = ("format_1_reading_2", "format_2", "format_3")


def stored_runs(folder):
    return [name for name in RUNS if (ROOT / "tests" / folder / "finished" / name).is_dir()]


EACH_RUN = [(folder, name) for folder in FORMATS for name in stored_runs(folder)]
each_run = pytest.mark.parametrize(("expected", "name"), EACH_RUN, indirect=["expected"])


@pytest.fixture(params=FORMATS)
def expected(request, tmp_path, monkeypatch):
    """Work in a copy of one format's folder, and return what its own release computed."""
    shutil.copytree(ROOT / "tests" / request.param, tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    return json.loads(Path("expected.json").read_text())


def same(values):
    return values if isinstance(values[0], str) else pytest.approx(values, rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("state", ["paused", "finished"])
@each_run
def test_a_model_predicts_what_it_predicted(expected, name, state):
    shutil.rmtree("models")  # an export holds its pretrained parts
    assert predictions(name, f"{state}/{name}") == same(expected[name][state])


@each_run
def test_a_paused_run_resumes_into_the_finished_one(expected, name):
    run = Path("paused", name)
    assert call(RUNS[name].split()[0], "--config", run / "config.yaml") == 0
    assert read(run, "results.json")["step"] == 4
    losses = [row["train/loss"] for row in history(run) if "train/loss" in row]
    assert losses == same(expected[name]["losses"])
    assert predictions(name, run) == same(expected[name]["finished"])


@each_run
def test_a_finished_run_is_known_by_its_first_command(expected, name, capsys):
    command = f"{RUNS[name]} --steps 4 --batch-size 4 --warmup-steps 0 --output finished/{name}"
    assert call(*command.split(maxsplit=1)) == 0
    assert "is already finished" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize("expected", FORMATS[-1:], indirect=True)
@pytest.mark.parametrize("name", stored_runs(FORMATS[-1]))
def test_a_new_run_with_the_stored_settings_repeats_the_stored_one(expected, name):
    settings = Path(shutil.copy(f"finished/{name}/config.yaml", "settings.yaml"))
    assert call(RUNS[name].split()[0], "--config", settings, "--output again") == 0
    assert predictions(name, "again") == same(expected[name]["finished"])


def test_a_converter_speaks_much_as_it_did(expected):
    """What follows the network may improve. These are the loudnesses of each 50 ms."""
    sounds = sorted(Path("data/sounds").glob("*/*"))
    wave, _ = load_predictor("finished/encoder_vae").convert(sounds[0], sounds[2:])
    assert wave.reshape(8, -1).std(1) == pytest.approx(
        expected["encoder_vae"]["loudness"], abs=0.01
    )


def test_an_index_is_searched_and_added_to(expected):
    vectors = load_predictor("finished/layers").embed("data/photos/red/0.png")
    hits = load_index("index").search(vectors, 3)[0]
    names, scores = zip(*expected["index"], strict=True)
    assert [hit.name for hit in hits] == list(names)
    assert [hit.score for hit in hits] == same(scores)
    shutil.copytree("data/photos/red", "more/crimson")
    assert call("retrieval", "index finished/layers --data more --output index") == 0
    assert len(load_index("index")) == 16


@pytest.mark.exhaustive
def test_a_search_goes_on(expected):
    before = read(Path("search"), "trials.json")["trials"]
    assert tool(SEARCH, "--trials 3") == 0
    after = read(Path("search"), "trials.json")["trials"]
    assert after[:2] == before and after[2]["state"] in ("finished", "pruned")
