"""A recipe of one's own gets samples, an export, a page and a dashboard."""

import base64
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from harness import BIN, finish, read, read_csv, served, tool, train, words
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

from common import Config, Report, dataset_task, fit, load_model, load_predictor

RED = np.full((8, 6, 3), (255, 0, 0), np.uint8)


def line(config, **fields):
    rows = torch.utils.data.TensorDataset(torch.ones(8, 1))
    return dataset_task(config, nn.Linear(1, 1), rows, lambda m, b: m(b[0]).mean(), **fields)


def test_samples_are_taken_as_people_have_them(run, capsys):
    channels_first = torch.from_numpy(RED).permute(2, 0, 1) / 255
    pictures = {
        "pil": Image.fromarray(RED),
        "array": RED,
        "tensor": channels_first.bfloat16(),
        "signed": 2 * channels_first - 1,
        "batch": channels_first.expand(4, -1, -1, -1),
        "list": [RED, channels_first],
    }
    others = {
        "a/wave": (torch.full((2, 800), 0.5), 8000),
        "figure": Figure(),
        "frame": pd.DataFrame({"n": [1, 2]}),
        "rows": [{"n": torch.tensor(1)}, {"n": 2}],
        "nonsense": torch.ones(5),
    }
    config = Config(steps=2, output=str(run))
    fit(config, lambda config: line(config, samples=lambda model, device: pictures | others))
    folder = run / "samples/step-00000002"
    for name in pictures:
        assert Image.open(folder / f"{name}.png").getpixel((0, 0)) == (255, 0, 0)
    wave, rate = soundfile.read(folder / "a-wave.wav")
    assert (wave.shape, rate, wave.max()) == ((800, 2), 8000, 0.5)
    assert Image.open(folder / "figure.png").size == (640, 480)
    assert (
        read_csv(folder / "frame.csv") == read_csv(folder / "rows.csv") == [{"n": "1"}, {"n": "2"}]
    )
    assert "nonsense could not be made" in capsys.readouterr().err


def test_a_validation_without_metrics_exports_the_last_weights(run):
    fields = {"val": [0], "evaluate": lambda *_: Report({}, {"red": RED})}
    fit(Config(steps=3, eval_every=2, output=str(run)), lambda config: line(config, **fields))
    assert read(run, "results.json")["model_step"] == 3
    assert (run / "samples/step-00000002/red.png").is_file()


@pytest.fixture
def trained(tmp_path, monkeypatch):
    def make(template, flags=""):
        monkeypatch.chdir(tmp_path)
        assert tool("new mine --template", template) == 0
        return train("./mine.py", tmp_path / "run", "--steps 3", flags)

    return make


@pytest.mark.slow
def test_the_export_is_the_network_on_its_tensors(trained, tmp_path):
    run = trained("diffusion", "--channels 8 --sampling-steps 2")
    assert tool("export", run, "--output exported") == 0
    noisy, angles = torch.randn(5, 3, 16, 16), torch.rand(5)
    np.savez("batch.npz", input=noisy, input_1=angles)
    lines = subprocess.check_output([sys.executable, "exported/predict.py", "batch.npz"])
    found = [json.loads(line)["output"] for line in lines.splitlines()]
    np.testing.assert_allclose(found, load_model(run)(noisy, angles), atol=1e-4)


def test_without_a_reader_the_server_takes_arrays(trained):
    run = trained("table")
    np.save(file := io.BytesIO(), np.ones(3))
    files = [("file", ("row.npy", file.getvalue())), ("file", ("row.txt", b"1 1 1"))]
    answer, failure = served(run).post("/predict", files=files).json()
    assert answer["output"] == pytest.approx(load_model(run)(torch.ones(1, 3)).item())
    assert "input (3,)" in failure["error"]


def test_with_a_reader_it_gets_the_page(trained, photos):
    run = trained("segmentation")
    picture = photos / "red/0.png"
    files = [("file", ("<b>.png", picture.read_bytes())), ("file", ("no.png", b"no"))]
    answer, failure = served(run).post("/predict", files=files).json()
    (expected,) = load_predictor(run).predict(picture)
    assert answer["marked_share"] == expected["marked_share"].item()
    overlay = Image.open(io.BytesIO(base64.b64decode(answer["overlay"].partition(",")[2])))
    assert overlay.size == (512, 512)
    assert failure["error"] == "no.png cannot be read: cannot identify image file."
    card = json.loads(served(run).post("/cards", files=files).text.splitlines()[1])["html"]
    assert '<img alt="overlay"' in card and "&lt;b&gt;.png" in card


def test_the_dashboard_of_a_run_shows_what_it_has_logged(trained, capsys):
    run = trained("segmentation")
    assert tool("dashboard --dry-run", run) == 0
    view = capsys.readouterr().out
    assert "== 'mine'" in view
    assert "Quality\n    val/dice\n" in view and "samples/true_above_found" in view


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("template", ["segmentation", "diffusion"])
def test_a_template_passes_verify(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tool("new mine --template", template) == 0
    status, output = finish(words(BIN / "lockstep", "verify ./mine.py"), tmp_path, seconds=400)
    assert status == 0 and "The promise holds." in output, output
