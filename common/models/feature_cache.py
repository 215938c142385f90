"""Encoding an example only once, where the encoder is frozen and nothing is augmented."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

MOST_BYTES = 2**30


def has_room_for(values: int) -> bool:
    return 4 * values <= MOST_BYTES


class FeatureCache:
    """Remembers examples' features. Each is encoded alone, so a resume gets the same bits."""

    def __init__(self) -> None:
        self.room = MOST_BYTES
        self.known: dict[int, Tensor] = {}

    def of(
        self, examples: Sequence[int], encode: Callable[..., Tensor], *inputs: Tensor
    ) -> list[Tensor]:
        """Return each example's features. `encode` gets a new one's row of each of `inputs`."""
        device, rows = inputs[0].device, []
        for place, example in enumerate(examples):
            if example in self.known:
                rows.append(self.known[example].to(device, non_blocking=device.type == "cuda"))
                continue
            (row,) = encode(*(tensor[place] for tensor in inputs))
            if row.nbytes <= self.room:
                kept = torch.empty_like(row, device="cpu", pin_memory=row.is_cuda).copy_(row)
                self.known[example], self.room = kept, self.room - row.nbytes
            rows.append(row)
        return rows


class Cacheable(Protocol):
    """A model whose first part can be computed once for each example."""

    def encode_one(self, *inputs: Any) -> Tensor:
        """Encode one row of each input, and return a batch of one."""

    def inputs_from_features(self, features: Sequence[Tensor]) -> dict[str, Any]:
        """Return the arguments with which `forward` goes on from these features."""


class CachedEncoder:
    """Spares a model its encoder's work, where that gives the same features each time.

    Call the model as `model(**cached(examples, inputs))`, whether or not anything is cached.
    """

    def __init__(
        self, model: Cacheable, is_frozen: bool, is_augmented: bool, total_values: int = 0
    ) -> None:
        """Where `total_values` do not all fit, nothing is cached: whole batches are then faster."""
        self.model = model
        is_worthwhile = is_frozen and not is_augmented and has_room_for(total_values)
        self.cache = FeatureCache() if is_worthwhile else None

    def __call__(self, examples: Sequence[int], inputs: Mapping[str, Tensor]) -> Mapping[str, Any]:
        if self.cache is None:
            return inputs
        features = self.cache.of(examples, self.model.encode_one, *inputs.values())
        return self.model.inputs_from_features(features)
