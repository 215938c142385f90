"""Which examples a linear probe is solved on, which of them validate, and which teach stacking."""

from collections.abc import Sequence

import numpy as np
import torch

from common.core.batches import evenly_spaced, shuffled_batch
from common.core.console import notice
from common.data.examples import Example, ExampleSet
from common.data.load import DataSplits
from common.encoding.modality import Modality
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.novelty import stratified_group_folds
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import (
    MIN_TO_LEAVE_OUT,
    can_leave_one_out,
    has_one_of_each_class,
    leave_out_folds,
)
from common.settings.defaults import TIMES_LONGER_AT_BEST

MAX_SOLVED_OF_A_STREAM = 4000
POOL_SIZE, POOL_OF_A_CLASS = 3000, 30
STACKING_STRIDE, VALIDATING_STRIDE = 8, 5
"""One example in so many is kept from the network: for the stacking, or to validate as well."""


class ProbePlan:
    """The parts that the training examples play. Rows are indices into the training data."""

    def __init__(
        self,
        config: InputSettings,
        modality: Modality,
        scheme: LabelScheme,
        splits: DataSplits[ExampleSet],
        withheld: Sequence[Example],
        is_zero_shot: bool = False,
    ) -> None:
        self._config = config
        self._scheme = scheme
        self._splits = splits
        train = splits.train
        self.is_zero_shot = is_zero_shot
        self.is_one_shot = is_zero_shot or (
            not config.teacher and has_one_of_each_class(train, scheme)
        )
        self.rows = self._rows_to_solve(modality)
        self.index_among_rows = torch.zeros(len(train), dtype=torch.long)
        self.index_among_rows[self.rows] = torch.arange(len(self.rows))
        self.honest = self._honest_rows()
        """The examples whose leave-one-out scores say something of new data."""
        self.stacking_rows: list[int] = []
        """Those that an ensemble's network never sees."""
        self.validating_rows: list[int] = []
        """Those whose leave-one-out scores stand in for validation data."""
        self.val: ExampleSet | None = None
        """Those examples, and then some that `audit` had the user leave out."""
        can_leave_out = config.mode != "finetune" and self._can_leave_out()
        if config.mode == "ensemble":
            self.stacking_rows = self._keep_from_network(can_leave_out)
            if can_leave_out and config.start_competes:
                self.validating_rows = sorted(set(self.stacking_rows) & set(self.honest))
            withheld = withheld[::VALIDATING_STRIDE]
            count = len(self.validating_rows)
            message = (
                f"val: {count:,} of those, which the network never sees and the head leaves out"
            )
        else:
            self.validating_rows = self.honest if can_leave_out else []
            left_out = "group" if train[0].group else "example"
            message = f"Nothing is held out. The val/ figures leave out one {left_out} at a time."
        if self.validating_rows:
            self.val = ExampleSet([*train.take(self.validating_rows), *withheld])
            notice(message)

    def _rows_to_solve(self, modality: Modality) -> list[int]:
        views = 1 + self._config.views
        if stream := self._splits.train.streamed:
            return stream.sample(MAX_SOLVED_OF_A_STREAM // views)
        limit = modality.max_probe_rows(self._config.effort) // views
        if self.is_zero_shot:
            limit = min(limit, pool_limit(self._config, self._scheme))
        rows = rows_to_solve(self._scheme.strata(self._splits.train), limit)
        if self.is_zero_shot:
            return sorted({*rows, *(i for i, e in enumerate(self._splits.train) if e.label)})
        return rows

    def _honest_rows(self) -> list[int]:
        if self._config.teacher:  # whose soft labels have seen every example's own
            return []
        if self.is_zero_shot:
            notice(
                "The classes' names stand in for labels, so there is no figure until there are "
                "some. `suggest` writes the pictures most worth labelling, with its guesses."
            )
            return []
        if self.is_one_shot:
            notice("Most classes have one example, so none can be left out to validate.")
            return []
        examples = self._splits.train.take(self.rows)
        ancestry = self._splits.reading.ancestry
        if ancestry is None or not self._config.group_related:
            return list(range(len(examples)))
        is_learned = ancestry.has_learned([example.digest for example in examples])
        if is_learned.any():
            folds = leave_out_folds(examples, self._scheme, self._config)
            is_learned = np.isin(folds, folds[is_learned])
            notice(
                f"{is_learned.sum():,} of {len(examples):,} examples cannot validate, since a run "
                "that this one starts from was trained on them or their like. New --val-data can."
            )
        return np.flatnonzero(~is_learned).tolist()

    def _can_leave_out(self) -> bool:
        train = self._splits.train
        if self._splits.val or train.streamed or self._config.val_fraction is not None:
            return False
        if len(self.honest) < MIN_TO_LEAVE_OUT or len(self.rows) < len(train):
            return False
        return can_leave_one_out(train, self._scheme)

    def _keep_from_network(self, validates: bool) -> list[int]:
        if not self._config.start_competes:
            return self.rows[::STACKING_STRIDE]
        solved = self._splits.train.take(self.rows)
        folds = leave_out_folds(solved, self._scheme, self._config)
        stride = VALIDATING_STRIDE if validates else STACKING_STRIDE
        parts = stratified_group_folds(folds, self._scheme.strata(solved), stride)
        return [row for row, part in zip(self.rows, parts, strict=True) if not part]


def pool_limit(config: InputSettings, scheme: LabelScheme) -> int:
    """Return how many pictures without a label are worth encoding, to learn from the names."""
    factor = TIMES_LONGER_AT_BEST if config.effort == "best" else 1
    return factor * max(POOL_SIZE, POOL_OF_A_CLASS * len(scheme.classes))


def in_fixed_order(examples: ExampleSet) -> ExampleSet:
    """Sort examples by their content, so that the files' order and names change no weight."""
    return ExampleSet(
        sorted(examples, key=lambda example: (example.digest, sorted(example.label.items())))
    )


def rows_to_solve(strata: Sequence[int], limit: int) -> list[int]:
    """Return all rows or, of very many, the same share of each class and at least one of each."""
    if len(strata) <= limit:
        return list(range(len(strata)))
    by_class = np.argsort(strata, kind="stable")
    firsts = np.unique(strata, return_index=True)[1]
    return sorted({*by_class[evenly_spaced(len(strata), limit)].tolist(), *firsts.tolist()})


class EnsembleBatches:
    """Batches for an ensemble, whose network does not learn from the examples `for_stacking`.

    Neither member has then learned those, so they show how far to trust each.
    """

    def __init__(
        self, train_size: int, for_stacking: list[int], batch_size: int, seed: int
    ) -> None:
        self.for_stacking = for_stacking
        self.for_network = sorted(set(range(train_size)) - set(for_stacking))
        self.batch_size = batch_size
        self.seed = seed

    def __call__(self, step: int) -> list[int]:
        few = max(1, self.batch_size // STACKING_STRIDE)
        parts = (self.for_network, max(1, self.batch_size - few)), (self.for_stacking, few)
        return [
            rows[i]
            for rows, size in parts
            for i in shuffled_batch(len(rows), size, self.seed, step)
        ]
