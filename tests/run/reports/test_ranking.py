"""Runs are ranked by quality, and only beside runs that can be compared."""

import pytest

from common.run.reports.ranking import rankings
from common.run.reports.summary import Summary


def summary(value, metric="val/loss", data="same", **settings):
    settings = {"recipe": "mine", **settings}
    return Summary(settings, {metric: value}, [], metric=metric, validation_data=data)


def ranked(**runs):
    return [list(ranking.runs) for ranking in rankings(runs)]


@pytest.mark.parametrize("setting", ["lambda_rec", "dice_weight", "temperature", "beta"])
def test_a_loss_on_another_scale_wins_nothing(setting):
    runs = {"trained": summary(2.0, **{setting: 10}), "scaled": summary(0.2, **{setting: 0.5})}
    assert ranked(**runs) == [["scaled"], ["trained"]]
    assert all("best" not in ranking.verdict for ranking in rankings(runs))


def test_settings_that_leave_the_scale_alone_are_compared():
    runs = {"a": summary(2.0, weight_decay=0, width=4), "b": summary(1.0, weight_decay=1, width=8)}
    assert ranked(**runs) == [["b", "a"]]


def test_runs_on_other_data_are_ranked_apart():
    runs = {"a": summary(0.1, "val/brier"), "b": summary(0.3, "val/brier", "other")}
    assert ranked(**runs) == [["a"], ["b"]]
    assert "other examples" in rankings(runs)[0].caveat


def test_a_tie_is_named():
    (ranking,) = rankings({"a": summary(0.25), "b": summary(0.25), "c": summary(0.5)})
    assert ranking.verdict.startswith("a and b tie for the best of 3 runs")
