"""Intervals and differences, against SciPy's and against simulated coverage."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score

from common import Headline
from common.data.examples import ExampleSet
from common.methods.classifier import headlines


def estimate(scores, **options):
    names = [str(number) for number in range(len(scores))]
    return Headline("accuracy", "the accuracy", scores, names=names, **options).estimate()


@pytest.mark.parametrize("right", [0, 250, 470, 500])
def test_a_share_gets_wilsons_interval(right):
    found = estimate(np.arange(500) < right)
    expected = stats.binomtest(right, 500).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(expected, abs=5e-4)


def test_another_mean_gets_students():
    scores = np.random.default_rng(0).normal(size=30)
    found = estimate(scores, is_share=False)
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(expected)


def test_only_an_interval_by_groups_covers_the_truth_where_groups_differ():
    rng = np.random.default_rng(0)
    groups = (np.arange(400) // 20).tolist()
    covered = {(): 0, tuple(groups): 0}
    for _ in range(200):
        scores = rng.random(400) < rng.beta(4, 1, 20).repeat(20)
        for grouping in covered:
            found = estimate(scores, groups=grouping)
            covered[grouping] += found.low <= 0.8 <= found.high
    assert covered[()] < 160 and covered[tuple(groups)] >= 184


def test_one_picture_is_within_noise_and_twelve_are_not():
    best, one_less, twelve_less = (estimate(np.arange(96) < right) for right in (88, 87, 76))
    assert best.is_within_noise_of(one_less)
    assert not best.is_within_noise_of(twelve_less)


def test_each_headline_is_the_metric_that_it_names():
    rng = np.random.default_rng(0)
    examples = ExampleSet.of_arrays(rng.normal(size=(200, 1)))
    truth = rng.normal(size=(200, 2))
    said = truth + rng.normal(size=(200, 2))
    is_rare = truth[:, 0] > 1
    numbers = headlines.of_numbers(examples, truth, said).estimate()
    assert numbers.value == pytest.approx(r2_score(truth, said))
    anomalies = headlines.of_anomalies(examples, is_rare, said[:, 0].round()).estimate()
    assert anomalies.value == pytest.approx(roc_auc_score(is_rare, said[:, 0].round()))
    classes = is_rare.astype(int), (said[:, 0] > 1).astype(int)
    rare = headlines.of_classes(examples, "ab", *classes).estimate()
    assert (rare.value, rare.chance) == pytest.approx((balanced_accuracy_score(*classes), 0.5))


def test_the_confidence_for_95_percent_is_the_lowest_that_reaches_it():
    confidence = np.linspace(1, 0.5, 101)
    is_right = np.arange(101) < 57
    metrics = headlines.confidence_thresholds(confidence, is_right).metrics
    answered = confidence >= metrics["confidence_for_95"]
    assert (answered.sum(), is_right[answered].mean()) == (60, 0.95)
    assert metrics["left_for_95"] == 41 / 101
    assert "confidence_for_99" not in metrics
