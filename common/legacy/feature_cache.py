"""Features remembered in a process's memory. `FeatureCache` in `data/` keeps them on disk."""

from collections.abc import Callable, Sequence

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
