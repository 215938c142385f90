"""Adding up gradients and BatchNorm's statistics over micro-batches and processes."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.batchnorm import _NormBase

from common.core.batches import shard
from common.core.errors import UserError
from common.core.profiling import phase
from common.distributed.processes import Processes
from common.training.loader import LocalBatch

# Adding up gradients over micro-batches and processes, after the backward passes.


class GradientSum:
    """Sums the `.grad` of `tensors`: autograd over micro-batches, one all-reduce over processes."""

    divisor = 1
    """What the parameters' summed gradients have been divided by."""

    def __init__(self, tensors: Sequence[Tensor], processes: Processes) -> None:
        self.tensors = tensors
        self.processes = processes

    def clear(self) -> None:
        """Forget the last step's gradients."""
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


def make_gradients_dense(model: nn.Module, optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Have sparse embeddings give the same gradient as a dense one, which processes can sum."""
    if any(isinstance(optimizer, torch.optim.SparseAdam) for optimizer in optimizers):
        raise UserError(
            "SparseAdam needs sparse gradients, and Lockstep sums dense ones. Use Adam or AdamW."
        )
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
        elif not type(module).__module__.startswith("torch.nn."):
            for parameter in module.parameters(recurse=False):
                if parameter.ndim == 2 and parameter.requires_grad:
                    parameter.register_hook(_refuse_sparse)


def _refuse_sparse(gradient: Tensor | None) -> None:
    if gradient is not None and gradient.is_sparse:
        raise UserError("A weight got a sparse gradient. Leave out sparse=True where it is used.")


def flat_gradients(tensors: Sequence[Tensor]) -> Tensor:
    """Join the tensors' gradients into one vector. A missing one is zeros."""
    return torch.cat(
        [t.new_zeros(t.numel()) if t.grad is None else t.grad.flatten() for t in tensors]
    )


def set_gradients(tensors: Sequence[Tensor], flat: Tensor) -> None:
    """Undo `flat_gradients`."""
    pieces = flat.split([tensor.numel() for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        shaped = piece.view(tensor.shape)
        fits = tensor.is_contiguous() and tensor.dtype == flat.dtype
        tensor.grad = shaped if fits else torch.empty_like(tensor).copy_(shaped)


# Summing gradients through Accelerate's DistributedDataParallel, while the backward pass runs.
#
# DDP expects every process to produce every gradient. One without a micro-batch, with an unused
# layer, or out of memory half way does not, so it ends each step by reporting the rest as zeros.

BUCKETS, LARGEST_BUCKET_MB = 16, 25
"""The first and the last bucket overlap with nothing, so a small model gets smaller buckets."""


class _NoGradient(torch.autograd.Function):
    """A scalar whose backward pass reaches some parameters, and brings them nothing."""

    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_empty(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


class _Trained(nn.Module):
    """What DDP wraps in place of the model, which a task may call many times or in parts."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.last = nn.Parameter(parameters[0].new_zeros(1))
        """Reported after all others, so that the wait for the peers is in a known place."""
        self.trained = nn.ParameterList(parameters)

    def forward(self, _: None) -> None:
        """Do nothing. The call tells DDP that a backward pass follows. It wants an argument."""


class OverlappedGradientSum(GradientSum):
    """A `GradientSum` whose parameters travel in DDP's buckets, which average them."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], statistics: Sequence[Tensor], processes: Processes
    ) -> None:
        super().__init__([*parameters, *statistics], processes)
        self.divisor = processes.count
        self._statistics = GradientSum(statistics, processes)
        module = _Trained(parameters)
        accelerator = processes.accelerator
        self._parameters = [*parameters, module.last]
        megabytes = sum(parameter.nbytes for parameter in parameters) / 2**20
        accelerator.ddp_handler = DistributedDataParallelKwargs(
            bucket_cap_mb=min(max(1, round(megabytes / BUCKETS)), LARGEST_BUCKET_MB),
            gradient_as_bucket_view=True,
        )
        with processes.talking():
            prepared = accelerator.prepare_model(module)
        self._ddp = getattr(prepared, "_orig_mod", prepared)  # there is nothing to compile
        self._fix_buckets()
        # It says so even of axes of length 1, whose strides mean nothing.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")

        self._arrivals: list[int] = []
        self._nodes = [get_gradient_edge(parameter).node for parameter in self._parameters]
        for number, node in enumerate(self._nodes):
            node.register_hook(partial(_note, self._arrivals, number))
        self._unused: list[Tensor] = []
        self._is_sending = False
        self._may_overlap: bool | None = None

    def _fix_buckets(self) -> None:
        """DDP lays its buckets out by the order of its first pass, and rounding depends on that.

        So the first pass is this one, which is the same in a resumed run.
        """
        *parameters, last = self._parameters
        with self.processes.talking():
            self._ddp(None)
            for parameter in (*reversed(parameters), last):
                _NoGradient.apply(parameter).backward()
            with self.processes.accelerator.no_sync(self._ddp):
                self._ddp(None)
        self.clear()

    def backward(
        self, outputs: Sequence[Tensor], gradients: Sequence[Tensor | None], is_last: bool
    ) -> None:
        # With layer drop, a part that was unused so far may be the first to be checkpointed.
        is_new = self._may_overlap is None or (self._may_overlap and self._unused)
        if is_new and _has_reentrant_checkpoint(outputs):
            self._may_overlap = False
        self._is_sending = is_last and bool(self._may_overlap)
        self._arrivals.clear()
        with nullcontext() if self._is_sending else self.processes.accelerator.no_sync(self._ddp):
            self._ddp(None)
        if self._is_sending and self._unused:  # or they would hold back all later buckets
            outputs = [*outputs, _NoGradient.apply(*self._unused)]
            gradients = [*gradients, None]
        torch.autograd.backward(outputs, gradients)
        if self._may_overlap is None:
            # DDP refuses a gradient that comes in parts.
            self._may_overlap = len(set(self._arrivals)) == len(self._arrivals)

    def finish(self, local_batch: LocalBatch) -> None:
        if not self._is_sending:
            self._arrivals.clear()
            self._ddp(None)
        self._is_sending = False
        sent = set(self._arrivals)
        rest = [parameter for i, parameter in enumerate(self._parameters) if i not in sent]
        with self.processes.talking():
            _NoGradient.apply(*rest).backward()

    def abandon(self, local_batch: LocalBatch) -> None:
        self.finish(local_batch)

    def combine(self, local_batch: LocalBatch, used: Sequence[bool]) -> None:
        *parameters, last = self._parameters
        self._unused = [p for p, is_used in zip(parameters, used, strict=False) if not is_used]
        for parameter in (*self._unused, last):
            parameter.grad = None
        self._statistics.combine(local_batch, used[len(parameters) :])


def _has_reentrant_checkpoint(outputs: Sequence[Tensor]) -> bool:
    """Whether the backward pass starts others, in which DDP would get a gradient a second time."""
    waiting = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if "CheckpointFunction" in node.name():
            return True
        following = {after for after, _ in node.next_functions if after} - seen
        seen |= following
        waiting += following
    return False


def _note(arrivals: list[int], number: int, *_: object) -> None:
    arrivals.append(number)


# `--exact`: a sum of gradients whose rounding does not depend on who computed what.
#
# Floating-point addition depends on its order. Here the order is one binary tree over the micro-
# batches' numbers: ((0 + 1) + (2 + 3)) + ((4 + 5) + 6). Each process adds up the whole subtrees
# that lie in its share, all exchange those, and each finishes the same tree.

Subtree = tuple[int, int, Any]
"""The number of its first leaf, its count of leaves, and their sum."""


def push(stack: list[Subtree], subtree: Subtree) -> None:
    """Append the next subtree, merging it with its left sibling for as long as that is there."""
    first, leaves, total = subtree
    while stack and stack[-1][1] == leaves and stack[-1][0] % (2 * leaves) == 0:
        first, _, left = stack.pop()
        left += total  # in place, so that the sum needs no memory
        leaves = 2 * leaves
        total = left
    stack.append((first, leaves, total))


def merged(subtrees: Iterable[Subtree]) -> list[Subtree]:
    """Add up the subtrees that are siblings, in the fixed order."""
    stack: list[Subtree] = []
    for subtree in subtrees:
        push(stack, subtree)
    return stack


def root(subtrees: Iterable[Subtree]) -> Any:
    """Return the whole sum, from subtrees that cover all leaves in order."""
    return reduce(lambda right, left: left + right, [total for *_, total in merged(subtrees)][::-1])


class ExactGradientSum(GradientSum):
    """A `GradientSum` that adds in the fixed order of the tree."""

    def clear(self) -> None:
        super().clear()
        self._stack: list[Subtree] = []
        self._buffers: list[Tensor] = []
        self._used = [False] * len(self.tensors)

    def add(self, number: int) -> None:
        self._used = [a or b for a, b in zip(self._used, super().used(), strict=True)]
        push(self._stack, (number, 1, flat_gradients(self.tensors)))
        super().clear()

    def used(self) -> list[bool]:
        return self._used

    def finish(self, local_batch: LocalBatch) -> None:
        """Get the memory for the exchange now, while running out of it can still be recovered."""
        if (count := self.processes.count) == 1:
            return
        self._layouts = [
            merged((number, 1, 0) for number in shard(local_batch.micro_batch_count, count, rank))
            for rank in range(count)
        ]
        rows = max(len(layout) for layout in self._layouts)
        mine: list[Tensor] = [total for *_, total in self._stack]
        mine += [flat_gradients(self.tensors) for _ in range(rows - len(mine))]  # zeros, as filler
        self._stack = []
        sent = torch.stack(mine)
        self._buffers = [sent, sent.new_empty(count, *sent.shape)]

    @phase("sync")
    def combine(self, local_batch: LocalBatch, used: Sequence[bool]) -> None:
        subtrees = self._stack if self.processes.count == 1 else self._exchange()
        self.processes.together(lambda: set_gradients(self.tensors, root(subtrees)))
        for tensor, flag in zip(self.tensors, used, strict=True):
            if not flag:
                tensor.grad = None
        self._stack = []
        self._buffers = []

    def _exchange(self) -> list[Subtree]:
        sent, everyone = self._buffers
        self.processes.gather_into(everyone, sent)
        return [
            (first, leaves, everyone[rank, row])
            for rank, layout in enumerate(self._layouts)
            for row, (first, leaves, _) in enumerate(layout)
        ]


# BatchNorm's running statistics, moved once a step by the mean over all micro-batches.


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
        """Remember the statistics from before the step."""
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
        """Put back the statistics from before the step."""
        if self._values:
            torch._foreach_copy_(self._values, self.starts)
            torch._foreach_copy_(self._counters, self._first_counts)

    def changes(self) -> list[Tensor]:
        return [start.grad for start in self.starts if start.grad is not None]

    def apply(self) -> None:
        """Move the statistics by the step's summed changes."""
        if not self._values:
            return
        torch._foreach_add_(self._values, self.changes())
        pairs = zip(self._counters, self._norms, strict=True)
        if counting := [counter for counter, norm in pairs if norm.training]:
            torch._foreach_add_(counting, 1)
