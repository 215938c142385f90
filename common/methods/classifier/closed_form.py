"""Solving a blend's head on the training data, and estimating its quality without other data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import batches_by_size, evenly_spaced, shuffled_batch
from common.core.console import notice, progress
from common.core.devices import default_device
from common.core.memory import Halving
from common.methods.classifier.blend import Blend, SolvedHead
from common.methods.classifier.dataset import Labelled
from common.methods.classifier.modalities import Modality
from common.methods.classifier.targets import LabelScheme
from common.models.ridge import solve_ridge

MOST_SOLVED = 6000
"""The head is solved on at most this many examples: time grows with their cube."""
EXAMPLES_AT_ONCE, VALUES_AT_ONCE = 256, 1 << 17
SCALES = [2 ** (power / 4) for power in range(-4, 25)]
MIXER_SHARE = 8
"""One example in so many teaches the mixer, and is kept from the network."""


@dataclass(frozen=True)
class Features:
    """The fixed features of some examples."""

    values: Tensor
    sizes: dict[str, int]
    """The groups that its columns are made of."""


def in_fixed_order(items: Labelled) -> Labelled:
    """Sort examples by their content, so that the files' order and names change no weight."""
    return Labelled(sorted(items, key=lambda item: (item.digest, sorted(item.label.items()))))


def rows_to_solve(strata: Sequence[int]) -> list[int]:
    """Return all rows or, of very many, the same share of each class and at least one of each."""
    if len(strata) <= MOST_SOLVED:
        return list(range(len(strata)))
    by_class = np.argsort(strata, kind="stable")
    firsts = np.unique(strata, return_index=True)[1]
    return sorted({*by_class[evenly_spaced(len(strata), MOST_SOLVED)].tolist(), *firsts.tolist()})


@torch.no_grad()
def compute_features(encoder: nn.Module, modality: Modality, items: Labelled) -> Features:
    device, home = default_device(), torch.device("cpu")
    sizes: dict[str, int] = {}

    def encode(rows: list[int]) -> Tensor:
        batch = modality.batch(items.take(rows), None)
        groups = encoder(**{name: tensor.to(device) for name, tensor in batch.items()})
        sizes.update({name: own.shape[1] for name, own in groups.items()})
        return torch.cat(list(groups.values()), dim=1).to(home)

    encoder.to(device)
    lengths = [item.values.size for item in items]
    values, done, halving = torch.empty(0), 0, Halving()
    with progress("Features", len(items), transient=True) as show:
        for rows in batches_by_size(lengths, EXAMPLES_AT_ONCE, VALUES_AT_ONCE):
            part = torch.cat(halving.apply(encode, rows))
            if not done:
                values = part.new_empty(len(items), part.shape[1])
            values[rows], done = part, done + len(rows)
            show(done, "")
    encoder.to(home)
    return Features(values, sizes)


def solve_head(
    model: Blend,
    features: Features,
    targets: Tensor,
    folds: Sequence[str],
    prior: Callable[[str], float],
) -> None:
    """Give the model its head, and each example's scores without those of the same fold."""
    numbers = torch.from_numpy(np.unique(folds, return_inverse=True)[1])
    names, sizes = list(features.sizes), list(features.sizes.values())
    ridge = solve_ridge(features.values, sizes, list(map(prior, names)), targets, numbers)
    model.head = SolvedHead(sum(sizes), targets.shape[1])
    model.head.load_state_dict({"mean": ridge.mean, "weight": ridge.weight, "bias": ridge.bias})
    model.register_buffer("held_out", ridge.held_out.nan_to_num().to(targets.dtype).contiguous())
    leaders = sorted(zip(ridge.shares, names, strict=True), reverse=True)[:3]
    notice(
        f"Solved a ridge head on {sum(sizes):,} fixed features of {len(targets):,} examples. It "
        f"leans most on {', '.join(f'{name} ({share:.0%})' for share, name in leaders)}."
    )


@torch.no_grad()
def start_mixer(
    model: Blend, scheme: LabelScheme, class_weights: Tensor, loss: Callable[[Tensor], Tensor]
) -> None:
    """Start at the scale whose held-out logits have the lowest `loss`. Members count the same."""
    mixer, scale = model.mixer, 1.0
    if scheme.mode != "regression":
        middle = 0.5 if scheme.mode == "multi" else 0.0
        shift = class_weights.clamp(min=1e-6).log()
        scale = min(SCALES, key=lambda s: float(loss(s * (model.held_out - middle) + shift)))
        mixer.bias.copy_(shift - scale * middle / (2 if model.network else 1))
    mixer.log_scales.zero_()
    mixer.log_scales.view(2 if model.network else 1, -1)[0] = math.log(scale)
    if model.network:
        mixer.log_scales.sub_(math.log(2))


class BlendBatches:
    """Batches for a blend with a network, which a few examples are kept from.

    Neither member has then learned those, so they show the mixer how far to trust each.
    """

    def __init__(self, train_size: int, solved: Sequence[int], batch_size: int, seed: int) -> None:
        self.for_mixer = list(solved[::MIXER_SHARE])
        self.for_network = sorted(set(range(train_size)) - set(self.for_mixer))
        self.batch_size, self.seed = batch_size, seed

    def __call__(self, step: int) -> list[int]:
        few = max(1, self.batch_size // MIXER_SHARE)
        parts = (self.for_network, max(1, self.batch_size - few)), (self.for_mixer, few)
        return [
            rows[at]
            for rows, size in parts
            for at in shuffled_batch(len(rows), size, self.seed, step)
        ]
