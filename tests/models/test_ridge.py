"""The closed-form head, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from common.models import ridge
from common.models.ridge import RidgeSums, solve_ridge


@pytest.mark.parametrize("fold_size", [1, 5])
@pytest.mark.parametrize(("weighed", "size"), [(30, 50), (10, 50), (10, 12)])
def test_the_solution_and_its_held_out_scores_are_those_of_refitting(
    monkeypatch, fold_size, weighed, size
):
    monkeypatch.setattr(ridge, "MAX_WEIGHED", weighed)
    monkeypatch.setattr(ridge, "PENALTIES", [0.3])
    rng = np.random.default_rng(0)
    x, y = rng.normal(3, 2, size=(30, size)), rng.normal(size=(30, 2))
    folds, scaled = np.arange(30) // fold_size, torch.tensor(x)
    ours = solve_ridge(scaled, [5, size - 5], [1, 1], torch.tensor(y), torch.tensor(folds))
    theirs = Ridge(0.3 * scaled.square().sum().item() / 30)
    loo_scores = cross_val_predict(theirs, scaled, y, groups=folds, cv=LeaveOneGroupOut())
    np.testing.assert_allclose(ours.loo_scores, loo_scores, atol=1e-8)
    fitted = (torch.tensor(x) - ours.mean) @ ours.weight.T + ours.bias
    np.testing.assert_allclose(fitted, theirs.fit(scaled, y).predict(scaled), atol=1e-8)


def test_a_group_of_noise_is_trusted_less_than_one_that_holds_the_answer():
    x = torch.randn(100, 60, generator=torch.Generator().manual_seed(0))
    solution = solve_ridge(x.clone(), [30, 30], [1, 1], x[:, 30:].sum(1, keepdim=True))
    assert solution.shares[1] > 0.9


def test_features_that_never_vary_predict_the_mean():
    solution = solve_ridge(torch.ones(6, 4), [4], [1], torch.eye(2)[[0, 0, 0, 0, 1, 1]])
    assert not solution.weight.any() and solution.loo_scores.isfinite().all()
    assert solution.bias.tolist() == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize("columns", [500, 1200])
def test_a_head_that_is_solved_in_single_precision_scores_as_one_in_double(monkeypatch, columns):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(1000, 200, generator=generator) / torch.arange(1, 201)
    x = hidden @ torch.randn(200, columns, generator=generator)
    x += 0.01 * torch.randn(x.shape, generator=generator)
    targets = torch.nn.functional.one_hot((hidden[:, 30] > 0).long()).float()
    scores = []
    for most, features in ((0, x.clone()), (2000, x.double())):
        monkeypatch.setattr("common.models.ridge.MAX_IN_DOUBLE", most)
        monkeypatch.setattr("common.models.ridge.PENALTIES", [1e-3])
        own = solve_ridge(features, [columns], [1.0], targets)
        scores.append(((x - own.mean) @ own.weight.T + own.bias, own.loo_scores))
    for single, double, tolerance in zip(*scores, (0.01, 0.05), strict=True):
        torch.testing.assert_close(single, double, atol=tolerance, rtol=0)


def test_sums_give_the_same_solution_as_the_rows_and_the_same_bits_in_any_order():
    generator = torch.Generator().manual_seed(0)
    features = 100 + torch.randn(300, 20, generator=generator) * torch.arange(1, 21)
    targets = features[:, :3] / 10 + torch.randn(300, 3, generator=generator)
    ridge, solutions = solve_ridge(features.clone(), [8, 12], [1, 1], targets), []
    for parts in (torch.arange(300).split(7), torch.randperm(300, generator=generator).split(64)):
        sums = RidgeSums(ridge.mean + 1, ridge.factors, ridge.bias - 1, torch.device("cpu"))
        for rows in parts:
            sums.add(features[rows], targets[rows])
        solutions.append(sums.solve(ridge.penalty))
    ours = (features - solutions[0]["mean"]) @ solutions[0]["weight"].T + solutions[0]["bias"]
    theirs = (features - ridge.mean) @ ridge.weight.T + ridge.bias
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert all(solutions[1][name].equal(own) for name, own in solutions[0].items())


@pytest.mark.parametrize("rows", [1, 4, 5, 13])
def test_the_product_in_bands_is_the_whole_product(monkeypatch, rows):
    monkeypatch.setattr(ridge, "ROWS_IN_A_BAND", 4)
    x = torch.randn(7, rows, generator=torch.Generator().manual_seed(0)).T
    torch.testing.assert_close(ridge.gram(x), x @ x.T)
