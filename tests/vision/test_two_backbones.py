"""`auto` takes one backbone or both by evidence, and a model of both is whole."""

import numpy as np
import pytest
import torch
import yaml
from generated import write_blotches
from harness import CLASSIFIER, MOCO, exported, read, tool, train

from common import load_predictor
from common.data.cache import features
from common.vision import comparison


def chosen(run):
    settings = yaml.safe_load((run / "config.yaml").read_text())
    return [
        name.rpartition("/")[2]
        for name in (settings["backbone"], settings["second_backbone"])
        if name
    ]


@pytest.fixture
def data(tmp_path):
    write_blotches(tmp_path / "data", 48)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("errors", "winner"),
    [
        ((0.3, 0.3, 0.299), ["dinov2"]),
        ((0.3, 0.4, 0.3), ["dinov2"]),
        ((0.3, 0.2, 0.25), ["siglip"]),
        ((0.3, 0.2, 0.2), ["dinov2", "siglip"]),  # on pictures so small that it costs nothing
        ((0.3, 0.35, 0.2), ["dinov2", "siglip"]),
    ],
)
def test_a_dearer_choice_needs_a_clear_gain(data, run, toy_rival, monkeypatch, errors, winner):
    targets = torch.eye(2).repeat(24, 1)
    scores = {
        name: targets + error
        for name, error in zip(("usual", "rival", "both"), errors, strict=True)
    }
    monkeypatch.setattr(comparison, "_left_out", lambda *_: (scores, targets))
    assert chosen(train(CLASSIFIER, run, "--data", data, "--views 0 --steps 2")) == winner


def test_the_gain_must_grow_with_the_cost():
    errors = torch.linspace(0.2, 0.4, 200)
    assert comparison._gains_clearly(errors, 0.9 * errors, extra_passes=1000)
    assert not comparison._gains_clearly(errors, 0.9 * errors, extra_passes=100_000)


def test_the_run_says_what_it_compared_and_quick_compares_nothing(
    data, tmp_path, toy_rival, capsys
):
    train(CLASSIFIER, tmp_path / "a", "--data", data, "--views 0 --steps 2")
    assert "Leave-one-out on 48 of them: dinov2 " in " ".join(capsys.readouterr().err.split())
    quick = train(CLASSIFIER, tmp_path / "b", "--data", data, "--views 0 --steps 2 --effort quick")
    assert chosen(quick) == ["dinov2"] and "Leave-one-out on" not in capsys.readouterr().err


def test_one_backbone_reuses_the_features_of_both(
    data, tmp_path, toy_rival, tiny_model, monkeypatch
):
    flags = "--data", data, "--views 0 --steps 2 --no-use-names"
    train(
        CLASSIFIER,
        tmp_path / "a",
        *flags,
        "--backbone",
        tiny_model("dinov2"),
        "--second-backbone",
        toy_rival,
    )
    monkeypatch.setattr(features._ViewCache, "_table", lambda *_: pytest.fail("It encodes again."))
    train(CLASSIFIER, tmp_path / "b", *flags, "--backbone", toy_rival)


@pytest.mark.parametrize("flags", ["", "--no-freeze-backbone --val-fraction 0.25"])
def test_a_model_of_both_predicts_as_it_was_tested(photos, run, toy_rival, tiny_model, flags):
    both = "--backbone", tiny_model("dinov2"), "--second-backbone", toy_rival
    train(
        CLASSIFIER,
        run,
        "--data",
        photos,
        "--test-data",
        photos,
        "--no-group-related --steps 2",
        *both,
        flags,
    )
    files = sorted(photos.glob("*/*"))
    is_right = np.equal(load_predictor(run).predict(files), [file.parent.name for file in files])
    assert is_right.mean() == pytest.approx(read(run, "results.json")["test/accuracy"])
    assert is_right.mean() > 0.9
    assert not any("text" in name for name in exported(run))
    assert str(toy_rival) not in (run / "model/config.yaml").read_text()


@pytest.mark.exhaustive
def test_a_model_of_both_exports_and_says_its_size_and_time(
    photos, tmp_path, run, toy_rival, capsys
):
    assert len(chosen(train(CLASSIFIER, run, "--data", photos))) == 2
    assert tool("export", run, "--output", tmp_path / "onnx") == 0
    size = (tmp_path / "onnx/model.onnx").stat().st_size / 1e6
    assert f"model.onnx: {size:.1f} MB, and " in capsys.readouterr().out


def test_mocos_adapter_and_its_student_take_both(photos, tmp_path, toy_rival):
    adapted = train(MOCO, tmp_path / "a", "--data", photos, "--steps 2 --batch-size 8")
    assert len(chosen(adapted)) == 2
    flags = "--teacher", adapted, "--backbone small --width 4 --steps 2 --batch-size 8"
    student = train(MOCO, tmp_path / "b", "--data", photos, *flags)
    assert np.isfinite(load_predictor(student).embed(photos / "red/0.png")).all()
