"""Series classified by fixed features: the banks, the solved head, the blend and `auto`."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
import yaml
from harness import (
    CLASSIFIER,
    assert_identical,
    build,
    call,
    distance,
    exported,
    read,
    read_csv,
    scored_on_itself,
    train,
)

from common import fit, load_model
from common.cli.catalogue import load_recipe
from common.core.errors import UserError
from common.methods.classifier import auto
from common.models.masked import pad_batch
from common.run.export.model_folder import read_export
from common.run.script import Script
from common.series.demo import generated_traces
from common.series.features import FixedFeatures
from common.series.filter_banks import BankShape, RocketBank, ShapeletBank
from common.series.io.traces import stacked

QUICK = "--network rocket --steps 20"


def waves(path, count=45, seed=0, noise=0.7, labels=lambda kinds: kinds):
    rng, kinds = np.random.default_rng(seed), np.arange(count) % 3
    x = np.sin(np.outer(0.3 + 0.6 * kinds, np.arange(32)) + rng.uniform(0, 7, (count, 1)))
    np.savez(path, x=500 + 20 * (x + rng.normal(0, noise, x.shape)), y=labels(kinds))
    return path


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_neither_padding_nor_the_batch_changes_a_feature():
    rng = np.random.default_rng(0)
    series = [rng.normal(size=(length, 3)).astype("f") for length in (1, 17, 50)]
    features = FixedFeatures(3, 20, only_rocket=False)
    features.draw(series, seed=0)
    together = features.groups(**pad_batch(series))
    for at, one in enumerate(series):
        for name, alone in features.groups(**pad_batch([one])).items():
            torch.testing.assert_close(alone[0], together[name][at], atol=2e-3, rtol=1e-3)


def drawn(bank):
    generator = torch.Generator().manual_seed(0)
    series, lengths = torch.randn(4, 200, 1, generator=generator), torch.full((4,), 200)
    bank.draw(series, lengths, generator)
    return series[0, :, 0].numpy(), bank(series[:1], lengths[:1])


def test_rocket_counts_the_responses_of_a_dilated_convolution_above_its_threshold():
    bank = RocketBank(BankShape(8, 1, dilation=3, stride=1), with_runs=False)
    series, features = drawn(bank)
    for number in range(4):
        kernel = np.zeros(25)
        kernel[::3] = bank.weight[:9, number]
        above = np.correlate(series, kernel, "same") + bank.weight[9, number].item() > 0.5
        assert features["share"][0, number].item() == pytest.approx(above.mean(), abs=0.015)


def test_a_shapelet_gives_the_distance_of_its_best_match():
    bank = ShapeletBank(BankShape(8, 1, dilation=2, stride=1), normalises=False)
    series, features = drawn(bank)
    windows = np.lib.stride_tricks.sliding_window_view(series, 21)[:, ::2]
    shapelets = (bank.weight[:11] / -bank.weight[11] / 2).T.numpy()
    nearest = np.square(windows - shapelets[:, None]).sum(2).min(1)
    np.testing.assert_allclose(features["match"][0, :8], np.sqrt(nearest + 0.01), atol=1e-3)


def test_auto_chooses_fixed_features_stores_that_and_resumes(tmp_path, run, capsys, monkeypatch):
    data = "--data", waves(tmp_path / "a.npz"), "--test-data", waves(tmp_path / "b.npz", 90, 1)
    whole = train(CLASSIFIER, tmp_path / "whole", *data)
    assert "auto: --network fixed" in capsys.readouterr().err
    assert (settings(whole)["preset"], settings(whole)["network"]) == ("auto", "fixed")
    results = read(whole, "results.json")
    assert results["test/accuracy"] > 0.9
    assert results["val/accuracy"] == pytest.approx(results["test/accuracy"], abs=0.1)
    train(CLASSIFIER, run, *data, "--stop-at 50")
    monkeypatch.setattr(auto, "MIN_AT_QUICK", 10)  # as if a later release chose otherwise
    assert_identical(train(CLASSIFIER, run, *data), whole)
    assert call(CLASSIFIER, "evaluate", whole, "--data", data[3]) == 0
    assert json.loads(capsys.readouterr().out)["brier"] == pytest.approx(
        results["test/brier"], 1e-4
    )


@pytest.mark.parametrize("flags", ["--width 8", "--network residual", "--preset small"])
def test_a_setting_of_the_small_network_selects_it(tmp_path, run, flags):
    train(CLASSIFIER, run, "--data", waves(tmp_path / "a.npz"), "--steps 1", flags)
    assert (settings(run)["preset"], settings(run)["network"]) == ("small", "residual")


def test_a_run_from_before_auto_is_resumed_by_its_command(tmp_path, run):
    flags = "--data", waves(tmp_path / "a.npz"), "--steps 4"
    train(CLASSIFIER, run, *flags, "--preset small --stop-at 2")
    assert "auto" not in read(run, "run.json")
    assert read(train(CLASSIFIER, run, *flags), "results.json")["step"] == 4
    assert settings(run)["network"] == "residual"


def test_a_task_that_a_program_built_first_is_never_stored_with_other_settings(tmp_path, run):
    recipe = load_recipe("classifier")[0]
    given = dict(data=str(waves(tmp_path / "a.npz")), steps=1, output=str(run))
    early = recipe.build(recipe.settings(**given))
    with pytest.raises(UserError, match='preset="small"'):
        fit(recipe.settings(**given), lambda _: early)
    config = recipe.settings(**given, preset="small")
    task = recipe.build(config)
    fit(config, lambda _: task)
    assert read(run, "run.json")["script"]["file"] == "test_fixed_features.py"
    weights = recipe.restore(read_export(run, type(config), Script.of(type(config), waves), None))
    assert distance(weights.state_dict(), exported(run)) == 0


@pytest.mark.slow
def test_probabilities_are_calibrated_where_the_classes_overlap(tmp_path, run):
    known, new = (waves(tmp_path / f"{n}.npz", n, n, noise=1.6) for n in (300, 1500))
    train(CLASSIFIER, run, "--data", known, "--test-data", new, "--network rocket")
    results = read(run, "results.json")
    assert 0.5 < results["test/accuracy"] < 0.9
    assert results["test/calibration_error"] < 0.06


@pytest.mark.parametrize(
    ("labels", "metric"),
    [
        (lambda kinds: np.stack([kinds > 0, kinds > 1, kinds == 1], 1), "mean_average_precision"),
        (lambda kinds: 0.1 + 0.7 * np.eye(3)[kinds], "accuracy"),
    ],
)
def test_several_and_soft_labels_are_learned(tmp_path, run, labels, metric):
    known, new = (waves(tmp_path / f"{n}.npz", 60, n, 0.4, labels) for n in range(2))
    train(CLASSIFIER, run, "--data", known, "--test-data", new, "--network rocket")
    results = read(run, "results.json")
    assert results[f"test/{metric}"] > 0.95 and results["test/brier"] < 0.05


def test_a_class_that_weighs_more_is_predicted_more(tmp_path):
    known, new = (waves(tmp_path / f"{n}.npz", 60, n, noise=2) for n in range(2))
    counts = []
    for name, flags in (("plain", ""), ("weighted", "--class-weights 2=8")):
        run, output = (
            train(CLASSIFIER, tmp_path / name, "--data", known, QUICK, flags),
            tmp_path / "p.csv",
        )
        assert call(CLASSIFIER, "predict", run, "--data", new, "--output", output) == 0
        counts.append(sum(row["label"] == "2" for row in read_csv(output)))
    assert counts[1] > counts[0] + 10


def test_init_from_keeps_the_filters_and_solves_the_head_for_the_new_classes(tmp_path, run):
    first = train(CLASSIFIER, tmp_path / "first", "--data", waves(tmp_path / "a.npz"), QUICK)
    data = waves(tmp_path / "b.npz", seed=1, noise=0.3, labels=lambda kinds: kinds > 0)
    train(CLASSIFIER, run, *scored_on_itself(data), "--init-from", first)
    ours, theirs = ({n: t for n, t in exported(r).items() if ".banks." in n} for r in (run, first))
    assert distance(ours, theirs) == 0
    assert read(run, "results.json")["test/accuracy"] == 1


@pytest.mark.slow
def test_with_many_series_a_network_is_trained_beside_the_features(tmp_path, run, monkeypatch):
    monkeypatch.setattr(auto, "MIN_AT_QUICK", 100)
    known, new = waves(tmp_path / "a.npz", 120), waves(tmp_path / "b.npz", 60, 1)
    train(CLASSIFIER, run, "--data", known, "--test-data", new, "--steps 60 --effort quick")
    assert settings(run)["network"] == "blend"
    assert read(run, "results.json")["test/accuracy"] > 0.9
    model = load_model(run)
    with np.load(new) as arrays:
        logits = model.network(torch.tensor(arrays["x"][..., None]).float())
        assert np.mean(logits.argmax(1).numpy() == arrays["y"]) > 0.8


def test_a_network_that_does_not_gain_is_given_up_and_all_examples_validate(tmp_path, run, capsys):
    data = "--data", waves(tmp_path / "a.npz", 150), "--test-data", waves(tmp_path / "b.npz", 60, 1)
    fixed = train(CLASSIFIER, tmp_path / "fixed", *data, "--effort quick --steps 1")
    train(CLASSIFIER, run, *data, "--give-up-at 5")
    assert "No clearly better val/brier in 5 steps" in capsys.readouterr().err
    assert (settings(fixed)["network"], settings(run)["network"]) == ("fixed", "blend")
    results, alone = read(run, "results.json"), read(fixed, "results.json")
    assert (results["step"], results["model_step"]) == (5, 0)
    for name in ("val/accuracy", "test/accuracy", "val/auroc"):
        assert results[name] == pytest.approx(alone[name], abs=1e-3)


@pytest.mark.exhaustive
def test_200_traces_with_brief_events_get_the_network_that_finds_them(tmp_path):
    traces = generated_traces(500)
    x = stacked([item.values[:, 0] for item in traces])
    x += np.random.default_rng(0).normal(0, 0.25, x.shape)
    y = np.array([next(iter(item.label)) for item in traces])
    np.savez(tmp_path / "a.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    accuracies = []
    for seed in range(3):  # which differ by up to 0.04
        flags = "--data", tmp_path / "a.npz", f"--steps 200 --seed {seed}"
        run = train(CLASSIFIER, tmp_path / f"seed-{seed}", *flags)
        accuracies.append(read(run, "results.json")["test/accuracy"])
    assert np.mean(accuracies) > 0.82  # the fixed features have 0.73


def test_the_network_never_sees_a_group_that_validates(tmp_path):
    x, y = np.load(waves(tmp_path / "a.npz", 180)).values()
    np.savez(tmp_path / "a.npz", x=x, y=y, patient=np.arange(180) // 18)
    task = build(CLASSIFIER, "--data", tmp_path / "a.npz", "--network blend")
    assert sorted(Counter(item.group for item in task.val).values()) == [18, 18]
    kept = {item.title for item in task.val}
    assert not kept & {task.data.name_of(row) for row in task.data.batches.for_network}
