"""Using a model obeys `accelerate config`: its processes, its device and its precision."""

import sys

import numpy as np
import pytest
import torch
from harness import BIN, ROOT, call, finish, read_csv, train, words
from PIL import Image

from common import UserError, load_index, load_predictor
from common.cli import launch
from common.core import accelerate_config, devices

SMALL = "--preset small --width 4 --steps 2"


@pytest.fixture
def configured(monkeypatch, tmp_path):
    """Makes a shipped file the user's config, with some text replaced."""

    def configure(name, old="", new=""):
        file = tmp_path / "default_config.yaml"
        file.write_text((ROOT / "accelerate_configs" / name).read_text().replace(old, new))
        monkeypatch.setattr("accelerate.commands.config.default_config_file", str(file))
        accelerate_config._users_config.cache_clear()

    yield configure
    accelerate_config._users_config.cache_clear()


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Enough generated pictures for several batches, and for sharing the decoding."""
    folder, rng = tmp_path_factory.mktemp("many"), np.random.default_rng(0)
    for number in range(600):
        (folder / str(number % 3)).mkdir(exist_ok=True)
        pixels = rng.integers(150, size=(32, 32, 3)) + 50 * (number % 3)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number % 3}/{number}.png")
    return folder


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("command", ["predict", "embed", "index", "audit"])
def test_two_processes_write_what_one_does(
    command, many, pictures, tiny_model, tmp_path, two_process_config
):
    recipe = "retrieval" if command in ("embed", "index") else "classifier"
    subject = "--backbone", tiny_model("dinov2")
    if command != "audit":
        subject = (train(recipe, tmp_path / "run", SMALL, "--data", pictures),)
    suffix = {"predict": ".csv", "embed": ".npz"}.get(command, "")
    one, two = (tmp_path / f"{name}{suffix}" for name in ("one", "two"))
    assert call(recipe, command, *subject, "--data", many, "--output", one) == 0

    line = words(BIN / "lockstep", recipe, command, *subject, "--data", many, "--output", two)
    cache = tmp_path / "cache"
    status, output = finish(line, tmp_path, HF_HOME=two_process_config, LOCKSTEP_CACHE=cache)
    assert status == 0, output
    assert "Working in 2 processes." in output
    if command == "predict":
        assert two.read_bytes() == one.read_bytes()
    elif command == "embed":
        for name in ("names", "embeddings"):
            np.testing.assert_array_equal(np.load(two)[name], np.load(one)[name])
    elif command == "index":
        assert list(load_index(two).entries) == list(load_index(one).entries)
        assert load_index(two).vectors.equal(load_index(one).vectors)
    else:
        assert read_csv(two / "labels.csv") == read_csv(one / "labels.csv")


def test_the_predictor_computes_in_the_configs_precision(photos, tiny_model, run, configured):
    train("classifier", run, "--data", photos, "--backbone", tiny_model("dinov2"), "--steps 2")
    files = sorted(photos.rglob("*.png"))
    exact = load_predictor(run).predict_proba(files)
    configured("multi_gpu.yaml")
    difference = np.abs(load_predictor(run).predict_proba(files) - exact).max()
    assert 0 < difference < 0.05


@pytest.mark.parametrize("labels", ["hard", "normal"])
def test_bf16_never_reaches_the_features_of_series(labels, run, tmp_path, configured):
    x = np.random.default_rng(0).normal(size=(24, 30))
    np.savez(tmp_path / "x.npz", x=x, **{"y": np.arange(24) % 2} if labels == "hard" else {})
    train("classifier", run, "--data", tmp_path / "x.npz", "--steps 2 --labels", labels)
    new = list(x[:4, ::-1, None].copy())
    exact = load_predictor(run).anomaly_score(new)
    configured("multi_gpu.yaml")
    np.testing.assert_allclose(load_predictor(run).anomaly_score(new), exact, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "old", "new", "device"),
    [
        ("cpu.yaml", "", "", "cpu"),
        ("multi_cpu.yaml", "", "", "cpu"),
        ("multi_gpu.yaml", "", "", "cuda"),
        ("multi_gpu.yaml", "gpu_ids: all", "gpu_ids: 2,3", "cuda:2"),
    ],
)
def test_the_device_is_the_configs(configured, monkeypatch, name, old, new, device):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    configured(name, old, new)
    assert str(devices.default_device()) == device


def test_multi_gpu_takes_every_gpu(configured, monkeypatch):
    configured("multi_gpu.yaml")
    with pytest.raises(UserError, match="there is none"):
        launch.needs_launcher()
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    assert launch.processes_here(launch.read_config()) == 8


def test_a_command_waits_for_no_other_machine(configured):
    configured("multi_node.yaml")
    assert "--num_machines=1" in launch.flags_for_a_command()


def test_windows_gets_one_process_unasked_and_a_reason_when_it_asks(configured, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert launch.needs_launcher()
    monkeypatch.setattr(sys, "platform", "win32")
    assert not launch.needs_launcher()
    configured("multi_gpu.yaml")
    assert launch.flags_for_a_command() is None
    with pytest.raises(UserError, match="WSL"):
        launch.needs_launcher()
