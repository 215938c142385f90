"""Features of series that are computed once and never trained: all banks, side by side."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from common.core.devices import full_precision
from common.core.keys import key
from common.models.masked import pad_batch
from common.series.encoders import Standardiser
from common.series.features.banks import HydraBank, RocketBank, ShapeletBank
from common.series.features.quantiles import IntervalQuantiles
from common.series.features.windows import Bank, BankShape

VIEWS = ("signal", "slopes")
MOST_PLACES = 3000
"""A longer series is looked at in strides."""
EXAMPLES_FOR_A_BANK = 32
CHANNEL_COUNTS = (1, 2, 1, 4)
"""How many channels the banks of one dilation after another take together."""


class FixedFeatures(nn.Module):
    """(batch, time, channels) -> groups of features, each (batch, features).

    With `only_rocket` there are only the cheapest two poolings of random kernels.
    """

    def __init__(self, channels: int, length: int, only_rocket: bool) -> None:
        super().__init__()
        self.channels, self.length = channels, length
        self.standardise = Standardiser(channels)
        self.banks = nn.ModuleDict({view: self._make_banks(only_rocket) for view in VIEWS})
        self.quantiles = None if only_rocket else IntervalQuantiles(channels, length)

    def _make_banks(self, only_rocket: bool) -> nn.ModuleList:
        if only_rocket:
            return nn.ModuleList(self._kind(partial(RocketBank, with_runs=False), 9, 8, 160))
        return nn.ModuleList(
            [
                *self._kind(partial(RocketBank, with_runs=True), 9, 12, 320),
                *self._kind(HydraBank, 9, 7, 256),
                *self._kind(partial(ShapeletBank, normalises=True), 11, 10, 384),
                *self._kind(partial(ShapeletBank, normalises=False), 11, 4, 256),
            ]
        )

    def _kind(
        self, make: Callable[[BankShape], Bank], taps: int, banks: int, count: int
    ) -> list[Bank]:
        """Make banks whose dilations grow geometrically until they span the usual series."""
        if self.channels > 1:
            banks, count = 2 * banks, -(-count // (2 * EXAMPLES_FOR_A_BANK)) * EXAMPLES_FOR_A_BANK
        widest = max(1.0, (self.length - 1) / (taps - 1))
        stride = -(-self.length // MOST_PLACES)
        made = []
        for number in range(banks):
            channels = min(self.channels, CHANNEL_COUNTS[number % len(CHANNEL_COUNTS)])
            dilation = int(widest ** (number / (banks - 0.5)))
            made.append(make(BankShape(count, channels, dilation, stride)))
        return made

    def draw(self, examples: Sequence[np.ndarray], seed: int) -> None:
        """Take the scale from the examples, and draw every bank from a few of them."""
        self.standardise.fit(examples)
        generator = torch.Generator().manual_seed(key(seed, "fixed features"))
        views, lengths = self._views(**pad_batch(examples))
        for name, view in views.items():
            unused: list[int] = []
            for bank in self.banks[name].children():
                assert isinstance(bank, Bank)
                if len(unused) < bank.shape.channels:  # every channel gets its turn
                    unused = torch.randperm(self.channels, generator=generator).tolist()
                bank.channels.copy_(torch.tensor([unused.pop() for _ in bank.channels]))
                order = torch.randperm(len(examples), generator=generator)
                rows = order.repeat(EXAMPLES_FOR_A_BANK)[:EXAMPLES_FOR_A_BANK]
                bank.draw(view[rows], lengths[rows], generator)

    def _views(
        self, values: Tensor, mask: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        if mask is None:
            mask = torch.ones_like(values[..., 0], dtype=torch.bool)
        both = self.standardise(values) * mask[..., None]
        return dict(zip(VIEWS, both.split(self.channels, dim=2), strict=True)), mask.sum(1)

    def groups(self, values: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        # Distances are small differences of large products, which fewer digits would lose.
        with full_precision(values.device):
            views, lengths = self._views(values, mask)
            parts = defaultdict(list)
            for name, view in views.items():
                for bank in self.banks[name].children():
                    for pooling, features in bank(view, lengths).items():
                        parts[f"{name}/{pooling}"].append(features)
            if self.quantiles:
                parts["quantiles"].append(self.quantiles(views["signal"], lengths))
        return {name: torch.cat(own, dim=1) for name, own in parts.items()}
