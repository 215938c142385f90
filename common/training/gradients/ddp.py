"""Summing gradients through Accelerate's DistributedDataParallel, while the backward pass runs.

DDP expects every process to produce every gradient. One without a micro-batch, with an unused
layer, or out of memory half way does not, so it ends each step by reporting the rest as zeros.
"""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from common.distributed.processes import Processes
from common.training.gradients.summation import GradientSum
from common.training.loading.loader import LocalBatch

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
        module, accelerator = _Trained(parameters), processes.accelerator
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
        self._is_sending = is_last and bool(self._may_overlap)
        self._arrivals.clear()
        with nullcontext() if self._is_sending else self.processes.accelerator.no_sync(self._ddp):
            self._ddp(None)
        if self._is_sending and self._unused:  # or they would hold back all later buckets
            outputs, gradients = [*outputs, _NoGradient.apply(*self._unused)], [*gradients, None]
        torch.autograd.backward(outputs, gradients)
        if self._may_overlap is None:
            # Reentrant checkpointing gives a shared weight its gradient in parts. DDP refuses that.
            self._may_overlap = len(set(self._arrivals)) == len(self._arrivals)

    def finish(self, local_batch: LocalBatch) -> None:
        if not self._is_sending:
            self._arrivals.clear()
            self._ddp(None)
        self._is_sending, sent = False, set(self._arrivals)
        rest = [parameter for at, parameter in enumerate(self._parameters) if at not in sent]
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


def _note(arrivals: list[int], number: int, *_: object) -> None:
    arrivals.append(number)
