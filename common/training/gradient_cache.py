"""A loss over the whole batch, in the memory of one micro-batch (Gao et al. 2021)."""

import torch
from torch import Tensor

from common.core.batches import TensorDict
from common.core.profiling import phase
from common.core.randomness import seed_everything
from common.training.learner import Learner
from common.training.loader import LocalBatch, MicroBatch

Layout = dict[str, tuple[int, torch.Size, torch.dtype]]
"""name -> how many rows of it a process has, and a row's shape and type."""


class GradientCache:
    """Gathers every example's outputs, takes the loss, and hands each micro-batch its gradient."""

    def __init__(self, learner: Learner, local_batch: LocalBatch) -> None:
        self.learner = learner
        self.local_batch = local_batch
        self._kept: TensorDict | None = None
        self._parts: list[TensorDict] = []
        reports = learner.processes.each_numbers("layout", lambda: (self._embed(), []))
        layouts = [layout for layout, _ in reports]
        self.outputs = self._gather(layouts) if len(layouts) > 1 else _joined(self._parts)
        self.outputs = {n: t.to(learner.processes.device) for n, t in self.outputs.items()}
        self._leaves: TensorDict = {}
        self.losses: TensorDict = {}

    def _embed(self) -> Layout:
        """Run forward over this process's micro-batches, and return its outputs' layout."""
        learner = self.learner
        micro_batches = self.local_batch.micro_batches
        if len(micro_batches) == 1:  # its graph fits in memory, so it need not be replayed
            self._kept = learner.forward(micro_batches[0], self.local_batch.step)
            self._parts = [_detached(self._kept)]
        else:
            # With a graph that is dropped at once: under no_grad some layers take other kernels.
            self._parts = [
                _detached(learner.forward(m, self.local_batch.step)) for m in micro_batches
            ]
            learner.statistics.undo()
        parts = self._parts
        if not parts:
            return {}
        return {
            name: (sum(len(part[name]) for part in parts), first.shape[1:], first.dtype)
            for name, first in parts[0].items()
        }

    def _gather(self, layouts: list[Layout]) -> TensorDict:
        """Join all processes' outputs on the device. Each part travels padded to the longest."""
        processes = self.learner.processes
        outputs = {}
        counts = {n: [layout[n][0] if layout else 0 for layout in layouts] for n in layouts[0]}
        buffers: dict[str, tuple[Tensor, Tensor]] = {}

        def allocate() -> None:
            mine = _joined(self._parts) if self._parts else {}
            for name, (_, shape, dtype) in layouts[0].items():
                size = processes.count, max(counts[name]), *shape
                everyone = torch.empty(size, dtype=dtype, device=processes.device)
                buffers[name] = everyone, torch.zeros_like(everyone[0])
                if mine:
                    buffers[name][1][: len(mine[name])] = mine[name]

        processes.together(allocate)
        for name, pair in buffers.items():
            # As bytes, since the backends do not know every type.
            processes.gather_into(*(tensor.view(-1).view(torch.uint8) for tensor in pair))
            by_process = zip(pair[0], counts[name], strict=True)
            outputs[name] = torch.cat([rows[:count] for rows, count in by_process])
        return outputs

    def take_loss(self) -> None:
        """Compute the loss, the same in every process, and its gradient at the outputs."""
        learner = self.learner
        step = self.local_batch.step
        assert learner.task.objective.batch_loss
        self._leaves = {
            name: output.detach().requires_grad_(output.is_floating_point())
            for name, output in self.outputs.items()
        }
        seed_everything(learner.processes.device, learner.config.seed, "batch loss", step)
        with phase("forward"):
            self.losses = learner.task.objective.batch_loss(self._leaves, step)
        # Parameters of the loss itself, such as a learned temperature, must be counted only once.
        inputs = [leaf for leaf in self._leaves.values() if leaf.requires_grad]
        inputs += learner.parameters if learner.processes.is_main else []
        learner.scaler.scale(self.losses["loss"]).backward(inputs=inputs)

    def backward(self, micro_batch: MicroBatch) -> None:
        """Send a micro-batch's rows of that gradient back through the model."""
        outputs = self._kept or self.learner.forward(micro_batch, self.local_batch.step)
        rows = slice(micro_batch.start, micro_batch.start + micro_batch.size)
        pairs = [
            (output, gradient[rows])
            for name, output in outputs.items()
            if output.requires_grad and (gradient := self._leaves[name].grad) is not None
        ]
        self.learner.gradients.backward(
            [output for output, _ in pairs],
            [gradient for _, gradient in pairs],
            is_last=micro_batch is self.local_batch.micro_batches[-1],
        )


def _joined(parts: list[TensorDict]) -> TensorDict:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _detached(outputs: TensorDict) -> TensorDict:
    return {name: output.detach() for name, output in outputs.items()}
