"""Encoding an example only once, where the encoder is frozen and nothing is augmented."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

MOST_BYTES = 2**30


def has_room_for(values: int) -> bool:
    return 4 * values <= MOST_BYTES


class Encodings:
    """Each example is encoded alone, so what is remembered is to the bit what would be computed."""

    def __init__(self) -> None:
        self.room = MOST_BYTES
        self.known: dict[int, Tensor] = {}

    def of(
        self, examples: Sequence[int], encode: Callable[..., Tensor], *inputs: Tensor
    ) -> list[Tensor]:
        """`encode` gets a new example's row of each of `inputs`, and returns a batch of one."""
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
