"""Loading ahead in threads gives what loading in turn would."""

import threading

import pytest
import torch

from common import Evaluator, UserError
from common.core.prefetching import Prefetcher

CPU = torch.device("cpu")
PLAN = [[0, 1], [2, 3], [4, 5], [6, 7], [8]]


def test_the_next_batch_is_loaded_while_this_one_is_used():
    is_loaded = threading.Event()

    def load(rows):
        if rows == PLAN[1]:
            is_loaded.set()
        return torch.tensor(rows)

    with Prefetcher(load, PLAN, CPU) as loaded:
        loaded(PLAN[0])
        assert is_loaded.wait(30)


def test_batches_may_be_skipped_repeated_or_unplanned():
    with Prefetcher(torch.tensor, PLAN, CPU) as loaded:
        for rows in ([0, 1], [6, 7], [6], [6, 7], [2, 3], [8]):
            assert loaded(rows).tolist() == rows


def test_a_failure_shows_at_its_own_batch():
    def load(rows):
        if rows == PLAN[1]:
            raise UserError("bad file")
        return torch.tensor(rows)

    with Prefetcher(load, PLAN, CPU) as loaded:
        assert loaded(PLAN[0]).tolist() == PLAN[0]
        with pytest.raises(UserError, match="bad file"):
            loaded(PLAN[1])


def test_a_batch_that_does_not_fit_is_loaded_again_in_halves():
    def function(batch, rows):
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        return batch.item(), *rows

    found = Evaluator(CPU, 0).map_loaded(function, torch.tensor, PLAN)
    assert found == [(row, row) for row in range(9)]
