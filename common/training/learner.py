"""Everything that an update reads and changes."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from common.core.batches import TensorDict
from common.core.config import Config
from common.core.devices import DeviceTransfer
from common.core.profiling import phase
from common.core.randomness import seed_everything
from common.distributed.processes import Processes
from common.training.batchnorm import RunningStatistics
from common.training.exact_gradients import ExactGradientSum
from common.training.gradients import GradientSum
from common.training.loader import MicroBatch
from common.training.optim import MovingAverage, make_optimizer
from common.training.task import Task

if TYPE_CHECKING:
    from common.distributed.fsdp import Shards


class Learner:
    """The model with its optimizer, loss scaler, moving average and gradient sum."""

    def __init__(
        self, config: Config, task: Task, processes: Processes, omitted: Collection[str] = ()
    ) -> None:
        self.config, self.task, self.processes = config, task, processes
        self.omitted = omitted
        """The names of the frozen weights that checkpoints leave out."""
        accelerator = processes.accelerator
        # `evaluation_mode` leaves out DistributedDataParallel and keeps autocast and compilation.
        self.model = accelerator.prepare_model(task.model.train(), evaluation_mode=True)
        self.parameters = [p for p in task.model.parameters() if p.requires_grad]
        self.optimizer = make_optimizer(
            config, task.model, task.weights.layers, task.weights.decays
        )
        self.average = MovingAverage(task.model, config.ema, omitted) if config.ema else None
        self.statistics = RunningStatistics(task.model)
        self.shards: Shards | None = None
        if processes.shard:
            from common.distributed import fsdp as sharding

            assert task.weights.blocks
            self.shards = sharding.Shards(task.weights.blocks, processes)
        copied = [p for p in self.parameters if not (self.shards and p in self.shards.sharded)]
        summation = ExactGradientSum if config.exact else GradientSum
        self.gradients = summation([*copied, *self.statistics.starts], processes)
        self.scaler: torch.GradScaler = accelerator.scaler or torch.GradScaler("cpu", enabled=False)
        # A scaler sets itself up on first use, which a process without a micro-batch never makes.
        self.scaler.scale(torch.zeros((), device=processes.device))
        self._to_device = DeviceTransfer(processes.device)
        self._whole_optimizer: dict[str, Any] | None = None

    def forward(self, micro_batch: MicroBatch, step: int) -> TensorDict:
        """Run the task's forward pass, with the noise of this micro-batch of this step."""
        self.processes.watchdog.beats += 1
        with phase("data"):
            data = self._to_device(micro_batch.data)
        seed_everything(self.processes.device, self.config.seed, "noise", step, micro_batch.number)
        with phase("forward"):
            outputs = self.task.forward(self.model, data, step)
        return outputs if micro_batch.size else {name: 0 * t for name, t in outputs.items()}

    def norms(self) -> list[float]:
        """Return the norms of the gradient and of any change to the running statistics."""
        if self.shards:
            norms = [self.shards.total_norm(self.parameters)]
        else:
            norms = [get_total_norm([p.grad for p in self.parameters if p.grad is not None])]
        if changes := self.statistics.changes():
            norms.append(get_total_norm(changes).to(norms[0].device))
        return torch.stack(norms).tolist()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model, for a while, the weights that are validated and exported."""
        with self.average.applied() if self.average else nullcontext():
            yield

    @contextmanager
    def whole(self, with_optimizer: bool = False) -> Iterator[None]:
        """Undo any sharding for a while. Every process must enter."""
        if not self.shards:
            yield
            return
        self._whole_optimizer = self.shards.whole_state(self.optimizer) if with_optimizer else None
        with self.shards.whole():
            yield
        self._whole_optimizer = None

    def weights(self) -> dict[str, Tensor]:
        tensors = self.task.model.state_dict().items()
        return on_cpu({name: tensor for name, tensor in tensors if name not in self.omitted})

    def state(self) -> dict[str, Any]:
        """Return all that a checkpoint holds of the learner."""
        state = {"model": self.weights()}
        if self.average:
            state["average"] = on_cpu(self.average.values)
        optimizer = self._whole_optimizer or self.optimizer.state_dict()
        return state | {"optimizer": {"optimizer": optimizer, "scaler": self.scaler.state_dict()}}

    def restore(self, state: dict[str, Any]) -> None:
        optimizer = state["optimizer"]["optimizer"]
        if self.shards:  # whose weights were loaded before they were cut
            optimizer = self.shards.own_state(self.optimizer, optimizer)
        else:
            load_weights(self.task, state["model"])
        if self.average:
            for name, tensor in self.average.values.items():
                tensor.copy_(state["average"][name])
        self.optimizer.load_state_dict(optimizer)
        if state["optimizer"]["scaler"]:
            self.scaler.load_state_dict(state["optimizer"]["scaler"])


def load_weights(task: Task, weights: dict[str, Tensor]) -> set[str]:
    """Load a checkpoint's weights, and return the names of the frozen ones that it leaves out."""
    own = task.model.state_dict()
    omitted = {name for name in own if name.startswith(task.weights.frozen) and name not in weights}
    task.model.load_state_dict({name: own[name] for name in omitted} | weights)
    return omitted


def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return plain, separate copies: safetensors takes neither tied nor channels-last weights."""
    layout = torch.contiguous_format
    return {n: t.detach().to("cpu", copy=True, memory_format=layout) for n, t in tensors.items()}
