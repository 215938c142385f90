"""Muon for a model's hidden matrices, and AdamW for all else (Jordan et al. 2024)."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def suits_muon(model: nn.Module) -> set[Tensor]:
    """Return the parameters with two axes that are no embedding tables."""
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    return {p for p in model.parameters() if p.ndim == 2 and p not in tables}


class MuonWithAdamW(Optimizer):
    """Muon's update is scaled to the size of AdamW's (Liu et al. 2025), so one rate serves both."""

    def __init__(
        self,
        groups: Sequence[Mapping[str, Any]],
        matrices: Collection[Tensor],
        lr: float,
        weight_decay: float,
        momentum: float,
        betas: tuple[float, float] | None,
    ) -> None:
        def part(is_muon: bool) -> list[dict[str, Any]]:
            own = (
                {**group, "params": [p for p in group["params"] if (p in matrices) == is_muon]}
                for group in groups
            )
            return [group for group in own if group["params"]]

        self._parts: list[Optimizer] = [
            torch.optim.AdamW(
                part(False), lr, betas or (0.9, 0.999), 1e-8, weight_decay, fused=True
            )
        ]
        if part(True):
            self._parts.append(
                torch.optim.Muon(
                    part(True), lr, weight_decay, momentum or 0.95, adjust_lr_fn="match_rms_adamw"
                )
            )
        self._counts = [len(optimizer.param_groups) for optimizer in self._parts]
        super().__init__([group for own in self._parts for group in own.param_groups], {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Have each part update its own groups, with the state that this optimizer keeps."""
        groups = iter(self.param_groups)
        for optimizer, count in zip(self._parts, self._counts, strict=True):
            optimizer.state = self.state
            optimizer.param_groups = [next(groups) for _ in range(count)]
            optimizer.step()
