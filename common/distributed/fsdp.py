"""FSDP2: each process holds a slice of some blocks' weights, gradients and optimizer state.

Only the forward and backward passes meet FSDP. The optimizer sees each slice as a plain parameter,
and validation, checkpoints and the export see whole blocks, so a run can leave FSDP or enter it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from common.core.environment import is_set
from common.distributed.processes import Processes


class Shards:
    """The sharded blocks. Every process must make the same calls, and run as many passes."""

    def __init__(self, blocks: nn.ModuleList, processes: Processes) -> None:
        self.blocks = blocks
        self.processes = processes
        hollow = {id(p): nn.Parameter(p.to("meta"), False) for p in blocks.parameters()}
        self._hollow = deepcopy(blocks, hollow)
        # The optimizer holds these already. From here on, each is this process's slice.
        slices = list(blocks.parameters())
        mesh = init_device_mesh(processes.device.type, (processes.count,))
        reshards = is_set("FSDP_RESHARD_AFTER_FORWARD", default=True)
        for block in blocks:
            unit = fully_shard(block, mesh=mesh, reshard_after_forward=reshards)
            unit.set_gradient_divide_factor(1.0)  # the step divides by the whole batch's weight
            unit.set_force_sum_reduction_for_comms(True)
        self.sharded: dict[Tensor, Any] = dict(zip(slices, blocks.parameters(), strict=True))
        self.take_gradients()

    def take_gradients(self) -> None:
        """Hand the slices what the backward passes have summed over all processes."""
        for part, sharded in self.sharded.items():
            part.data = sharded.detach().to_local()
            part.grad = None if sharded.grad is None else sharded.grad.to_local()
            sharded.grad = None

    def total_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        """Return the norm of the whole gradient. What every process holds is counted once."""
        counted = [p for p in parameters if self.processes.is_main or p in self.sharded]
        norm = nn.utils.get_total_norm([p.grad for p in counted if p.grad is not None])
        return self.processes.sum(norm.to(parameters[0]).square()).sqrt()

    @contextmanager
    def whole(self) -> Iterator[None]:
        """Swap in plain blocks with all their weights for a while.

        Changes to those are not kept.
        """
        sharded = list(self.blocks)
        plain = deepcopy(self._hollow)
        parameters: dict[str, Any] = dict(self.blocks.named_parameters())
        weights = {name: p.detach().full_tensor() for name, p in parameters.items()}
        plain.load_state_dict(weights, strict=False, assign=True)
        self._put(list(plain))
        try:
            yield
        finally:
            self._put(sharded)

    def _put(self, blocks: list[nn.Module]) -> None:
        for place, block in enumerate(blocks):
            self.blocks[place] = block

    def whole_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Gather, in the main process, the `state_dict` that an unsharded optimizer would have."""
        state = optimizer.state_dict()
        for values, name, like in self._time_steps(optimizer, state):
            layout = like.device_mesh, like.placements
            distributed = DTensor.from_local(
                values[name], *layout, shape=like.shape, stride=like.stride()
            )
            whole = distributed.full_tensor()
            values[name] = whole.cpu() if self.processes.is_main else None
        return state

    def own_state(self, optimizer: torch.optim.Optimizer, whole: dict[str, Any]) -> dict[str, Any]:
        """Cut this process's slices out of an unsharded optimizer's `state_dict`."""
        state = dict(whole)
        for values, name, like in self._time_steps(optimizer, state):
            layout = like.device_mesh, like.placements
            distributed = distribute_tensor(values[name], *layout, src_data_rank=None)
            values[name] = distributed.to_local().clone()
        return state

    def _time_steps(
        self, optimizer: torch.optim.Optimizer, state: dict[str, Any]
    ) -> Iterator[tuple[dict[str, Any], str, DTensor]]:
        """Yield the places in `state` that have a value for each weight of a sharded parameter."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state["state"] = {number: dict(values) for number, values in state["state"].items()}
        for number, values in sorted(state["state"].items()):
            if (like := self.sharded.get(parameters[number])) is not None:
                for name, value in list(values.items()):
                    if isinstance(value, Tensor) and value.ndim:
                        yield values, name, like
