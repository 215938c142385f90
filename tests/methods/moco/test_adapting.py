"""An adapter, a student, a run as a backbone, and a simulator's states."""

import shutil

import numpy as np
import pytest
import torch
from harness import (
    CLASSIFIER,
    MOCO,
    RETRIEVAL,
    assert_identical,
    build,
    call,
    exported,
    read,
    tool,
    train,
    weights,
)
from PIL import Image
from torch.nn import functional as F

from common import load_model, load_predictor
from common.methods.moco.evaluation import state_metrics
from common.methods.moco.simulator import Simulator
from common.vision.backbones import load_pretrained
from common.vision.files import Framing
from common.vision.mobilenet import MobileNet
from recipes.moco import Settings, neighbour_nce, seed_loss

SHORT = "--batch-size 8 --round-size 16 --warmup-steps 0 --eval-every 10"


@pytest.fixture(scope="module")
def adapted(tmp_path_factory, photos, tiny_model):
    flags = "--data", photos, "--backbone", tiny_model("dinov2"), "--steps 10 --val-fraction 0"
    return train(MOCO, tmp_path_factory.mktemp("adapted") / "run", *flags, SHORT)


def pixels_of(photos, size):
    images = (Image.open(file).resize((size, size)) for file in sorted(photos.glob("*/0.png")))
    return torch.from_numpy(np.stack(list(images)))


def test_the_losses_are_those_of_their_papers():
    generator = torch.Generator().manual_seed(0)
    queries, keys, frozen = F.normalize(torch.randn(3, 9, 4, generator=generator), dim=2)
    both, config = torch.cat([keys, frozen], 1), Settings(neighbours=2, temperature=0.5)
    looped = []
    for query, own in zip(queries[:3], frozen, strict=False):
        nearest = sorted(range(9), key=lambda at, own=own: -own @ frozen[at])[:2]
        looped += [F.cross_entropy(keys @ query / 0.5, torch.tensor(at)) for at in nearest]
    loss = neighbour_nce(queries[:3], both[:3], both[3:], config)["loss"]
    torch.testing.assert_close(loss, torch.stack(looped).mean())
    assert seed_loss(keys[:3], keys[:3], keys[3:], 0.1)["loss"] == pytest.approx(0, abs=1e-6)
    theirs, ours = ((own[:3] @ keys.T / 0.1).softmax(1) for own in (keys, queries))
    kl = (theirs * (theirs / ours).log()).sum(1).mean()
    torch.testing.assert_close(seed_loss(queries[:3], keys[:3], keys[3:], 0.1)["kl"], kl)


def test_an_adapted_run_keeps_the_backbones_features_and_adds_its_own(adapted, photos, tiny_model):
    ours, theirs = (
        load_pretrained(str(own), None).eval() for own in (adapted, tiny_model("dinov2"))
    )
    pixels = pixels_of(photos, ours.framing.size)
    groups = ours.groups(pixels)
    assert groups.pop("adapted").shape == (4, 64)
    torch.testing.assert_close(groups, theirs.groups(pixels))
    torch.testing.assert_close(ours(pixels), load_model(adapted)(pixels))
    assert exported(adapted)["encoder.adapter.output.weight"].any()
    assert not any("backbone" in name for name in weights(adapted))


def test_an_adapter_that_does_harm_is_not_handed_over(photos, tiny_model, run, capsys):
    flags = "--data", photos, "--backbone", tiny_model("dinov2"), "--val-fraction 0.4 --steps 10"
    ruinous = "--lr 30 --temperature 1000 --neighbours 999 --min-crop 1 --flip 0 --jitter 0"
    results = read(train(MOCO, run, *flags, SHORT, ruinous), "results.json")
    assert results["model_step"] == 0 and "the model is the start" in capsys.readouterr().err
    assert not exported(run)["encoder.adapter.output.weight"].any()


@pytest.mark.parametrize("recipe", [CLASSIFIER, RETRIEVAL], ids=lambda script: script.stem)
def test_a_run_is_a_backbone_with_all_of_auto(adapted, photos, tmp_path, recipe):
    source = shutil.copytree(adapted / "model", tmp_path / "source")
    flags = "--data", photos, "--backbone", source, "--steps 2 --batch-size 8 --val-fraction 0"
    run = train(recipe, tmp_path / "run", *flags)
    config = load_model(run).exported.config
    assert config.mode == "probe" and config.views == 4
    assert all(exported(run)[name].equal(own) for name, own in exported(adapted).items())
    shutil.rmtree(source)
    if recipe == CLASSIFIER:
        assert load_predictor(run).predict(photos / "red/0.png") == ["red"]


def test_a_tuned_or_small_run_is_a_backbone_and_others_are_refused(
    photos, tiny_model, tmp_path, capsys
):
    ways = {
        "small": ["--preset small --width 4 --image-size 48"],
        "lora": ["--preset small --lora-rank 2 --lr 0.1 --backbone", tiny_model("dinov2")],
    }
    for name, flags in ways.items():
        run = train(
            CLASSIFIER, tmp_path / name, "--data", photos, "--steps 3 --warmup-steps 0", *flags
        )
        ours, theirs = load_pretrained(str(run), None).eval(), load_model(run).encoder
        pixels = pixels_of(photos, theirs.framing.size)
        ours.adapt(pixels)
        torch.testing.assert_close(ours(pixels), theirs(pixels), atol=1e-4, rtol=1e-4)
    series = train(CLASSIFIER, tmp_path / "series", "--steps 1 --width 4")
    for source, cause in (
        (series, "no image encoder"),
        (run / "checkpoints/step-00000003", "ended"),
    ):
        assert call(CLASSIFIER, "inspect --data", photos, "--backbone", source) == 2
        assert cause in capsys.readouterr().err


def test_a_student_comes_nearer_its_teacher_and_resumes(adapted, photos, tmp_path):
    flags = "--data", photos, "--teacher", adapted, "--backbone small --width 4 --image-size 16"
    flags = *flags, SHORT, "--steps 150 --eval-every 25 --val-fraction 0.15"
    run = train(MOCO, tmp_path / "whole", *flags)
    results = read(run, "results.json")
    assert results["val/teacher_cosine"] > max(0.7, results["untrained/val/teacher_cosine"])
    assert results["model_step"] > 0
    assert not any(name.startswith("key.backbone") for name in weights(run))
    train(MOCO, tmp_path / "parts", *flags, "--stop-at 7")
    assert_identical(train(MOCO, tmp_path / "parts", *flags), run)
    task = build(CLASSIFIER, "--data", photos, "--backbone", run, "--head ridge --freeze-backbone")
    assert "adapted" in task.model.encoder.group_sizes()


def test_an_adapter_and_a_student_learn_from_a_stream(photos, tiny_model, tmp_path):
    assert tool("pack --data", photos, "--output", tmp_path / "shards") == 0
    flags = "--data", tmp_path / "shards", "--stream --steps 3 --val-fraction 0", SHORT
    for name, own in (("adapter", "--backbone"), ("student", "--backbone small --teacher")):
        run = train(MOCO, tmp_path / name, *flags, own, tiny_model("dinov2"))
        assert exported(run)["encoder.adapter.output.weight"].any()


def test_mobilenet_has_the_published_size():
    """Its paper counts 5.48 million weights, with a head of 2.51 million that is left out here."""
    encoder = MobileNet(64)
    assert sum(own.numel() for own in encoder.parameters()) == 5_483_032 - 961 * 1280 - 1281 * 1000
    assert (encoder.place_count, encoder.features) == (4, 960)


def test_a_key_is_a_later_frame_and_a_policy_steers(tmp_path, monkeypatch):
    (tmp_path / "steering.py").write_text("def right(observation):\n    return 1\n")
    monkeypatch.chdir(tmp_path)
    simulator = Simulator("CartPole-v1", "{}", 1, Framing(64, 64), 0, 2, "steering:right")
    (walk,) = simulator.walk(3, "test")
    speeds = walk["state"][:, 1]
    np.testing.assert_allclose(np.diff(speeds), 3 * 0.195, atol=0.02)  # what a push adds
    assert np.isnan(walk["state"][:, 4:]).all()
    assert (walk["frames"][-1, 0] != walk["frames"][-1, 1]).any()


def test_a_simulators_state_is_probed_before_and_after(run, capsys):
    flags = "--env Pendulum-v1 --actors 0 --width 4 --steps 2 --batch-size 8 --round-size 64"
    results = read(train(MOCO, run, flags, "--val-fraction 0.5"), "results.json")
    assert {"val/state_r2_2", "untrained/val/state_r2_0"} < results.keys()
    assert call(MOCO, flags, "--policy nowhere:act --output", run.parent / "other") == 2
    assert "--policy nowhere:act cannot be imported" in capsys.readouterr().err
    x = np.random.default_rng(0).normal(size=(200, 5))
    states = np.column_stack([x[:, 0] - x[:, 1], np.roll(x[:, 0], 1), np.ones(200)])
    found = state_metrics(x[:100], states[:100], x[100:], states[100:])
    assert found == pytest.approx({"state_r2_0": 1, "state_r2_1": 0, "state_r2": 0.5}, abs=0.1)


def test_a_simulator_run_that_gains_nothing_stops_early_and_exports_its_start(
    run, tiny_model, capsys
):
    flags = "--env Pendulum-v1 --actors 0 --batch-size 8 --round-size 64 --eval-every 2"
    idle = "--val-fraction 0.5 --lr 1e-30 --backbone", tiny_model("dinov2")
    results = read(train(MOCO, run, flags, *idle), "results.json")
    assert (results["model_step"], results["step"]) == (0, 10)
    assert results["val/state_r2"] == results["untrained/val/state_r2"]
    assert "PCA of the pixels will do" in capsys.readouterr().err
