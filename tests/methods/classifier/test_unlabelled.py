"""`--unlabelled-data`: what it gains, and that a poor pool does no harm."""

import numpy as np
import pytest
import soundfile
import torch
from generated import RATE, beep
from harness import CLASSIFIER, assert_identical, call, read, train
from torch.nn import functional as F

from common.methods.classifier.self_training import self_trained
from common.models.ridge import solve_ridge

CENTRES = 0.42 * torch.randn(8, 100, generator=torch.Generator().manual_seed(0))


def drawn(kinds, seed):
    noise = torch.randn(len(kinds), 100, generator=torch.Generator().manual_seed(seed))
    return CENTRES[kinds] + noise


def accuracies(pool_kinds, seed, labels=None):
    """Of new examples without the pool and with it, and of the held-out ones with it."""
    kinds, new = torch.arange(20) % 4, torch.arange(2000) % 4
    features, targets = drawn(kinds, seed), F.one_hot(kinds if labels is None else labels).float()
    plain = solve_ridge(features.clone(), [100], [1.0], targets)
    taught, _ = self_trained(plain, features, drawn(pool_kinds, 50), targets, np.arange(20), "hard")
    scores = [(drawn(new, 99) - own.mean) @ own.weight.T + own.bias for own in (plain, taught)]
    found = [(own.argmax(1) == new).float().mean() for own in scores]
    return [*found, (taught.loo_scores.argmax(1) == targets.argmax(1)).float().mean()]


@pytest.mark.parametrize(
    ("pool", "least_gain"),
    [
        (torch.arange(600) % 4, 0.04),
        (torch.tensor([0] * 500 + [1] * 80 + [2] * 15 + [3] * 5), -0.01),
        (torch.arange(600) % 8, -0.01),
        (4 + torch.arange(600) % 4, -0.01),
    ],
    ids=["even", "skewed", "half of other things", "only other things"],
)
def test_a_pool_helps_or_does_no_harm(pool, least_gain):
    before, after, _ = np.mean([accuracies(pool, seed) for seed in range(4)], axis=0)
    assert after - before >= least_gain


def test_a_label_does_not_reach_its_own_held_out_score_through_the_pool():
    shuffled = [
        torch.randperm(20, generator=torch.Generator().manual_seed(s)) % 4 for s in range(4)
    ]
    found = [accuracies(torch.arange(600) % 4, at, own)[2] for at, own in enumerate(shuffled)]
    assert np.mean(found) < 0.4


def test_series_learn_from_a_pool_that_never_holds_what_is_scored(tmp_path, capsys):
    def waves(name, count, seed):
        rng, kinds = np.random.default_rng(seed), np.arange(count) % 3
        x = np.sin(np.outer(0.4 + 0.5 * kinds, np.arange(32)) + rng.uniform(0, 7, (count, 1)))
        x += rng.normal(0, 0.5, x.shape)
        np.savez(tmp_path / name, x=x, y=kinds)
        return x

    waves("few.npz", 30, 0)
    np.savez(
        tmp_path / "pool.npz", x=np.r_[waves("all.npz", 300, 1), waves("test.npz", 300, 2)[:7]]
    )
    flags = (
        "--network rocket --steps 6 --data",
        tmp_path / "few.npz",
        "--test-data",
        tmp_path / "test.npz",
    )
    plain = train(CLASSIFIER, tmp_path / "plain", *flags)
    flags = *flags, "--unlabelled-data", tmp_path / "pool.npz"
    taught = train(CLASSIFIER, tmp_path / "taught", *flags)
    assert "unlabelled: 300 examples, without 7 copies" in capsys.readouterr().err
    assert read(taught, "results.json")["test/brier"] < read(plain, "results.json")["test/brier"]
    train(CLASSIFIER, tmp_path / "parts", *flags, "--stop-at 2")
    assert_identical(train(CLASSIFIER, tmp_path / "parts", *flags), taught)
    waves("pool.npz", 300, 3)
    assert call(CLASSIFIER, *flags, "--steps 9 --output", taught) == 2
    assert "unlabelled" in capsys.readouterr().err


def test_sounds_take_a_pool_and_a_network_or_a_tiny_pool_is_refused(tmp_path, tiny_model, capsys):
    rng = np.random.default_rng(0)
    for folder, count in (("data/low", 4), ("data/high", 4), ("pool", 24)):
        (tmp_path / folder).mkdir(parents=True)
        for take in range(count):
            wave = beep(["low", "high"][take % 2] if folder == "pool" else folder[5:], rng, 0.3)
            soundfile.write(tmp_path / folder / f"{take}.wav", wave, RATE)
    data, pool = ("--steps 2 --data", tmp_path / "data"), ("--unlabelled-data", tmp_path / "pool")
    encoder = "--encoder", tiny_model("whisper")
    train(CLASSIFIER, tmp_path / "run", *data, *pool, *encoder)
    assert "The unlabelled examples" in capsys.readouterr().err
    assert call(CLASSIFIER, "inspect", *data, *pool, "--preset small") == 2
    assert "this model has none" in capsys.readouterr().err
    assert call(CLASSIFIER, "inspect", *data, pool[0], tmp_path / "data", *encoder) == 2
    assert "has 0 examples that are not in the other data" in capsys.readouterr().err
