"""Adding up gradients over micro-batches and processes, after the backward passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from common.core.profiling import phase
from common.distributed.processes import Processes
from common.training.loading.loader import LocalBatch


class GradientSum:
    """Sums the `.grad` of `tensors`: autograd over micro-batches, one all-reduce over processes."""

    divisor = 1
    """What the parameters' summed gradients have been divided by."""

    def __init__(self, tensors: Sequence[Tensor], processes: Processes) -> None:
        self.tensors = tensors
        self.processes = processes

    def clear(self) -> None:
        for tensor in self.tensors:
            tensor.grad = None

    def backward(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], is_last: bool
    ) -> None:
        """Run a micro-batch's backward pass. `is_last` says that this process has no other."""
        torch.autograd.backward(outputs, gradients)

    def add(self, number: int) -> None:
        """Take in micro-batch `number`, whose backward pass has just ended."""

    def used(self) -> list[bool]:
        """Return whether each tensor has a gradient in this process."""
        return [tensor.grad is not None for tensor in self.tensors]

    def finish(self, local_batch: LocalBatch) -> None:
        """End this process's part of the step, once `used` has been read."""

    def abandon(self, local_batch: LocalBatch) -> None:
        """Leave no other process waiting, when this one has failed in its part of the step."""

    @phase("sync")
    def combine(self, local_batch: LocalBatch, used: Sequence[bool]) -> None:
        """Leave the total in every process. What nobody used gets no gradient, and no update."""
        if self.processes.count > 1 and any(used):
            tensors = [tensor for tensor, flag in zip(self.tensors, used, strict=True) if flag]
            set_gradients(tensors, self.processes.sum(flat_gradients(tensors), in_place=True))


def flat_gradients(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [t.new_zeros(t.numel()) if t.grad is None else t.grad.flatten() for t in tensors]
    )


def set_gradients(tensors: Sequence[Tensor], flat: Tensor) -> None:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        shaped = piece.view(tensor.shape)
        fits = tensor.is_contiguous() and tensor.dtype == flat.dtype
        tensor.grad = shaped if fits else torch.empty_like(tensor).copy_(shaped)
