"""Everything that an update reads and changes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.utils._pytree import tree_map_only

from common.core.batches import TensorDict
from common.core.devices import DeviceTransfer
from common.core.environment import replays_cuda_graphs
from common.core.errors import UserError
from common.core.profiling import phase
from common.core.randomness import seed_everything
from common.distributed.processes import OutOfMemory, Processes
from common.models.exported import first_misfit, with_todays_names
from common.settings.config import Config
from common.training.gradients import (
    ExactGradientSum,
    GradientSum,
    OverlappedGradientSum,
    RunningStatistics,
    make_gradients_dense,
)
from common.training.loader import MicroBatch
from common.training.optimizers import MovingAverage, Optimization
from common.training.task import Task, Turn

if TYPE_CHECKING:
    from common.distributed.fsdp import Shards


class Learner:
    """The model with its optimizer, loss scaler, moving average and gradient sum."""

    def __init__(
        self, config: Config, task: Task, processes: Processes, omitted: Collection[str] = ()
    ) -> None:
        self.config = config
        self.task = task
        self.processes = processes
        self.omitted = omitted
        """The names of the frozen weights that checkpoints leave out."""
        accelerator = processes.accelerator
        # `evaluation_mode` keeps autocast and compilation, and leaves DDP to `training.ddp`.
        self.model = accelerator.prepare_model(task.model.train(), evaluation_mode=True)
        turns = task.objective.turns or [Turn(name="", trains=task.model, forward=task.forward)]
        self.optimizations = [Optimization(config, turn, task.weights) for turn in turns]
        make_gradients_dense(task.model, (o.optimizer for o in self.optimizations))
        self.active = self.optimizations[0]
        """The optimization that `train_step` makes an update of."""
        self.average = MovingAverage(task.model, config.ema, omitted) if config.ema else None
        self.statistics = RunningStatistics(task.model)
        self.shards: Shards | None = None
        if processes.shard:
            from common.distributed import fsdp as sharding

            assert task.weights.blocks
            self.shards = sharding.Shards(task.weights.blocks, processes)
        for optimization in self.optimizations:
            optimization.gradients = self._summation(optimization.parameters)
        self.scaler: torch.GradScaler = accelerator.scaler or torch.GradScaler("cpu", enabled=False)
        # A scaler sets itself up on first use, which a process without a micro-batch never makes.
        self.scaler.scale(torch.zeros((), device=processes.device))
        self._replays_graphs = replays_cuda_graphs()
        self._to_device = DeviceTransfer(processes.device)
        self._whole_optimizer: dict[str, Any] | None = None

    def _summation(self, parameters: list[nn.Parameter]) -> GradientSum:
        processes = self.processes
        statistics = self.statistics.starts
        if self.config.exact:
            return ExactGradientSum([*parameters, *statistics], processes)
        if processes.count > 1 and not self.shards:
            return OverlappedGradientSum(parameters, statistics, processes)
        copied = [p for p in parameters if not (self.shards and p in self.shards.sharded)]
        return GradientSum([*copied, *statistics], processes)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return self.active.parameters

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.active.optimizer

    @property
    def gradients(self) -> GradientSum:
        return self.active.gradients

    def due(self, step: int) -> list[Optimization]:
        """Return the optimizations that take a turn in this step, in order."""
        return [
            optimization
            for optimization in self.optimizations
            if step % optimization.turn.every == 0
        ]

    def is_last_turn(self, step: int) -> bool:
        """Whether the active turn is this step's last."""
        return self.active is self.due(step)[-1]

    @contextmanager
    def turn_of(self, optimization: Optimization) -> Iterator[None]:
        """Make one optimization the active one, and keep gradients from the others' parameters."""
        trained = set(optimization.parameters) if len(self.optimizations) > 1 else None
        others = [
            p for o in self.optimizations if trained for p in o.parameters if p not in trained
        ]
        self.active = optimization
        for parameter in others:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            self.active = self.optimizations[0]
            for parameter in others:
                parameter.requires_grad_(True)

    @contextmanager
    def allocating_state(self) -> Iterator[None]:
        """Wrap an optimizer's step. Its first needs memory, so all take it back if one has none."""
        if self.active.has_stepped or self.shards:
            yield
            return
        before = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]
        failure: list[BaseException] = []
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            failure.append(error)

        def raise_failure() -> None:
            if failure:
                raise failure.pop()

        try:
            self.processes.together(raise_failure)
        except OutOfMemory:
            self.optimizer.state.clear()
            self.scaler.update(self.scaler.get_scale())
            for parameter, value in zip(self.parameters, before, strict=True):
                parameter.detach().copy_(value)
            raise
        self.active.has_stepped = True

    def forward(self, micro_batch: MicroBatch, step: int) -> TensorDict:
        """Run the task's forward pass, with the noise of this micro-batch of this step."""
        self.processes.beat()
        with phase("data"):
            data = self._to_device(micro_batch.data)
        turn = self.active.turn
        stream = f"noise of {turn.name}" if turn.name else "noise"
        seed_everything(self.processes.device, self.config.seed, stream, step, micro_batch.number)
        if self._replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with phase("forward"), _explaining_batch_norm():
            outputs = turn.forward(self.model, data, step)
        if not self.task.objective.batch_loss:
            outputs = self._as_losses(outputs)
        if self._replays_graphs:
            outputs = {name: output.clone() for name, output in outputs.items()}
        return outputs if micro_batch.size else {name: 0 * t for name, t in outputs.items()}

    def keep_gradients(self) -> None:
        """Copy gradients out of a CUDA graph's memory, which the next forward pass overwrites."""
        for parameter in self.parameters if self._replays_graphs else ():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def _as_losses(self, outputs: Any) -> TensorDict:
        """Accept a constant loss, such as 0 for a micro-batch with nothing to learn from."""
        if not isinstance(outputs, Mapping) or outputs.get("loss") is None:
            raise UserError(
                'The task gave no loss. `forward` must return {"loss": tensor}, and the `loss` of '
                "dataset_task a tensor. Where a batch has nothing to learn from, return 0."
            )
        losses = {
            name: value if isinstance(value, Tensor) else self._constant(value)
            for name, value in outputs.items()
        }
        if not losses["loss"].requires_grad and torch.is_grad_enabled():
            if losses["loss"].any():
                raise UserError(
                    "The loss has no gradient, so nothing would be learned. Compute it from the "
                    "model's output, without .item(), .detach() or torch.no_grad()."
                )
            losses["loss"] = self._constant(0.0).requires_grad_()
        return losses

    def _constant(self, value: float) -> Tensor:
        return torch.tensor(float(value), device=self.processes.device)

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
        """Return the weights that a checkpoint holds, on the CPU."""
        tensors = self.task.model.state_dict().items()
        return on_cpu({name: tensor for name, tensor in tensors if name not in self.omitted})

    def state(self) -> dict[str, Any]:
        """Return all that a checkpoint holds of the learner."""
        state = {"model": self.weights()}
        if self.average:
            state["average"] = on_cpu(self.average.values)
        first, *others = (
            optimization.optimizer.state_dict() for optimization in self.optimizations
        )
        optimizers: dict[str, Any] = {
            "optimizer": self._whole_optimizer or first,
            "scaler": self.scaler.state_dict(),
        }
        if others:
            optimizers["later_turns"] = others
        return state | {"optimizer": tree_map_only(Tensor, _host_copy, optimizers)}

    def restore(self, state: dict[str, Any]) -> None:
        """Take the optimizers' state and any moving average from a checkpoint."""
        optimizer = state["optimizer"]["optimizer"]
        if self.shards:  # whose weights were loaded before they were cut
            optimizer = self.shards.own_state(self.optimizer, optimizer)
        else:
            load_weights(self.task, state["model"])
        if self.average:
            for name, tensor in with_todays_names(state["average"], self.task.model).items():
                self.average.values[name].copy_(tensor)
        states = optimizer, *state["optimizer"].get("later_turns", ())
        for optimization, optimizer_state in zip(self.optimizations, states, strict=True):
            optimization.load(optimizer_state)
        if state["optimizer"]["scaler"]:
            self.scaler.load_state_dict(state["optimizer"]["scaler"])


def load_weights(task: Task, weights: dict[str, Tensor]) -> set[str]:
    """Load a checkpoint's weights, and return the names of the frozen ones that it leaves out."""
    current = task.model.state_dict()
    weights = with_todays_names(weights, task.model)
    omitted = {
        name for name in current if name.startswith(task.weights.frozen) and name not in weights
    }
    try:
        task.model.load_state_dict({name: current[name] for name in omitted} | weights)
    except RuntimeError as error:
        raise UserError(
            "The checkpoint does not fit the model that `build` now makes. Restore the script, or "
            f"start a new run with --init-from. ({first_misfit(error)})"
        ) from None
    return omitted


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def on_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return plain, separate copies: safetensors takes neither tied nor channels-last weights."""
    layout = torch.contiguous_format
    return {n: t.detach().to("cpu", copy=True, memory_format=layout) for n, t in tensors.items()}


@contextmanager
def _explaining_batch_norm() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "BatchNorm got a micro-batch of one example, which has no statistics. Give a "
            "--micro-batch-size above 1 that does not leave one example of the batch over."
        ) from None
