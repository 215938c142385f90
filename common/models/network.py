"""A trained network as a function of arrays, for code that runs with torch and without it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import nn

Network = Callable[..., Sequence[np.ndarray]]
"""Takes arrays with one batch axis in common, and returns all outputs."""


def as_network(module: "nn.Module") -> Network:
    """Run a module that returns a tuple, on its own device and in its own precision."""
    import torch

    from common.core.devices import Halving

    halving = Halving()

    @torch.no_grad()
    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        like = next(tensor for tensor in (*module.parameters(), *module.buffers()))
        tensors = [
            tensor.to(like.dtype).to(like.device)
            if tensor.is_floating_point()
            else tensor.to(like.device)
            for tensor in map(torch.tensor, inputs)
        ]
        parts = halving.apply(
            lambda rows: module(*(tensor[rows.start : rows.stop] for tensor in tensors)),
            range(len(tensors[0])),
        )
        return [torch.cat(outputs).cpu().numpy() for outputs in zip(*parts, strict=True)]

    return run
