"""BatchNorm's running statistics, moved once a step by the mean over all micro-batches."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase


class RunningStatistics:
    """Starts each micro-batch from the step's first statistics, and sets its change aside.

    The changes are kept as the `.grad` of `starts`, so they are summed over micro-batches and
    processes along with the real gradients, in the same exchange and the same order.
    """

    def __init__(self, model: nn.Module) -> None:
        norms = [module for module in model.modules() if isinstance(module, _NormBase)]
        buffers = [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
        self._values = [buffer for buffer in buffers if buffer.is_floating_point()]
        self._counters = [buffer for buffer in buffers if not buffer.is_floating_point()]
        self._first_counts = [counter.clone() for counter in self._counters]
        self._norms = [norm for norm in norms if norm.num_batches_tracked is not None]
        self.starts = [value.clone() for value in self._values]

    def begin_step(self) -> None:
        if self._values:
            torch._foreach_copy_(self.starts, self._values)
            torch._foreach_copy_(self._first_counts, self._counters)

    def set_aside(self, share_of_batch: float) -> None:
        """Note what the last micro-batch changed, and undo it."""
        if not self._values:
            return
        changes = torch._foreach_sub(self._values, self.starts)
        torch._foreach_mul_(changes, share_of_batch)
        for start, change in zip(self.starts, changes, strict=True):
            start.grad = change if start.grad is None else start.grad + change
        self.undo()

    def undo(self) -> None:
        if self._values:
            torch._foreach_copy_(self._values, self.starts)
            torch._foreach_copy_(self._counters, self._first_counts)

    def changes(self) -> list[Tensor]:
        return [start.grad for start in self.starts if start.grad is not None]

    def apply(self) -> None:
        if not self._values:
            return
        torch._foreach_add_(self._values, self.changes())
        pairs = zip(self._counters, self._norms, strict=True)
        if counting := [counter for counter, norm in pairs if norm.training]:
            torch._foreach_add_(counting, 1)
