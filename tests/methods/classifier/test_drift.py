"""`predict` says when its inputs as a whole are unlike the held-out ones."""

import numpy as np
import pytest
from generated import write_waves
from harness import CLASSIFIER, call, read_csv, train
from scipy.stats import mannwhitneyu

from common.methods.classifier.drift import has_drifted, share_above


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    data = write_waves(folder / "train.csv", ["slow", "fast"] * 40)
    return train(CLASSIFIER, folder / "run", "--data", data)


@pytest.mark.parametrize(
    ("paces", "is_warned"), [([0.3, 0.9] * 30, False), ([0.5, 1.3] * 30, True), ([1.3] * 5, False)]
)
def test_predict_warns_of_enough_inputs_that_differ(trained, tmp_path, capsys, paces, is_warned):
    data = write_waves(tmp_path / "new.csv", [[]] * len(paces), paces, header=(), seed=1)
    assert call(CLASSIFIER, "predict", trained, "--data", data, "--output", tmp_path / "p.csv") == 0
    assert ("differ from the training data" in capsys.readouterr().err) == is_warned
    assert all(row["anomaly_score"] for row in read_csv(tmp_path / "p.csv"))


def test_the_share_is_mann_and_whitneys():
    new, held_out = np.random.default_rng(0).integers(10, size=(2, 50))
    expected = mannwhitneyu(new, held_out).statistic / 50**2
    assert share_above(new, np.sort(held_out)) == pytest.approx(expected)


def test_scores_of_one_distribution_seldom_warn():
    rng = np.random.default_rng(0)
    draws = ((rng.normal(size=30), np.sort(rng.normal(size=20))) for _ in range(1000))
    assert sum(has_drifted(*scores) for scores in draws) <= 5


def test_a_classifier_embeds(trained, tmp_path):
    data = write_waves(tmp_path / "new.csv", ["slow", "fast"] * 5, seed=1)
    assert call(CLASSIFIER, "embed", trained, "--data", data, "--output", tmp_path / "e.npz") == 0
    vectors = np.load(tmp_path / "e.npz")["embeddings"]
    nearest = (vectors @ vectors.T - 2 * np.eye(10)).argmax(1)
    assert (nearest % 2 == np.arange(10) % 2).all()
