"""Loading micro-batches from a torch `Dataset` or a `datasets.Dataset`, with keyed randomness."""

from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from common.core.batches import Examples
from common.core.errors import UserError
from common.core.randomness import preserved_random_state, seed_everything

Collate = Callable[[list[Any]], Any]

CPU = torch.device("cpu")


class DatasetLoader:
    """A `Task.load` for any data set with a length and an index.

    The global generators of torch, NumPy and Python are keyed for each example by the step and its
    place in the batch. So a random transform draws the same under any micro-batch size.
    """

    def __init__(self, dataset: Any, collate: Collate | None = None) -> None:
        import datasets

        is_stream = isinstance(dataset, IterableDataset | datasets.IterableDataset)
        if is_stream or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise UserError(
                f"A {type(dataset).__name__} cannot be read by index, so a resumed run could not "
                "find its place. Give a data set with __len__ and __getitem__."
            )
        if isinstance(dataset, datasets.DatasetDict):
            raise UserError(f"Give one split of the DatasetDict: it has {', '.join(dataset)}.")
        if isinstance(dataset, datasets.Dataset) and not (collate or dataset.format["type"]):
            dataset = dataset.with_format("torch")  # or lists would be collated item by item
        self.dataset, self.collate = dataset, collate or default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, examples: Examples) -> Any:
        keys = [(examples.step, position) for position in examples.positions]
        return self._batch(examples.indices, examples.seed, "example", keys)

    def for_evaluation(self, indices: Sequence[int], seed: int) -> Any:
        """Return a batch in which each example is the same at every validation."""
        return self._batch(indices, seed, "evaluated example", [(index,) for index in indices])

    def _batch(
        self, indices: Sequence[int], seed: int, stream: str, keys: Sequence[tuple[int, ...]]
    ) -> Any:
        items = []
        with preserved_random_state():
            for index, counters in zip(indices, keys, strict=True):
                seed_everything(CPU, seed, stream, *counters)
                items.append(self.dataset[int(index)])
        batch = self.collate(items)
        return dict(batch) if isinstance(batch, UserDict) else batch  # as a tokenizer returns
