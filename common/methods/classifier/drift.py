"""Whether new inputs as a whole are less familiar than the held-out ones were."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import evenly_spaced

KEPT = 200
MIN_INPUTS = 30
CLEAR_SHIFT = 0.7
"""The chance that a new input scores above a held-out one. It is 0.5 where nothing has changed."""
STANDARD_ERRORS = 3


class HeldOutScores(nn.Module):
    """Some evenly ranked anomaly scores of held-out examples, without a word of whose they are."""

    ranked: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ranked", torch.zeros(KEPT))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))
        self.register_load_state_dict_pre_hook(_none_if_absent)

    def keep(self, scores: Tensor) -> None:
        """Take these in place of any earlier ones."""
        kept = scores.sort().values[evenly_spaced(len(scores), KEPT)]
        self.ranked.zero_()[: len(kept)] = kept
        self.count.fill_(len(kept))

    @property
    def values(self) -> np.ndarray:
        return self.ranked[: int(self.count)].cpu().numpy()


def _none_if_absent(module: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A model of format 2 or earlier has kept no scores."""
    for name, buffer in module.named_buffers():
        weights.setdefault(prefix + name, torch.zeros_like(buffer))


def share_above(scores: np.ndarray, held_out: np.ndarray) -> float:
    """Return the chance that one of `scores` is above one of the sorted `held_out` scores."""
    below, up_to = (np.searchsorted(held_out, scores, side) for side in ("left", "right"))
    return float((below + up_to).mean() / (2 * len(held_out)))


def has_drifted(scores: np.ndarray, held_out: np.ndarray) -> bool:
    """Whether the scores are higher by much, and beyond chance (Mann and Whitney 1947)."""
    if len(scores) < MIN_INPUTS or not len(held_out):
        return False
    standard_error = np.sqrt((1 / len(scores) + 1 / len(held_out)) / 12)
    return share_above(scores, held_out) > max(CLEAR_SHIFT, 0.5 + STANDARD_ERRORS * standard_error)


def drift_warning(scores: np.ndarray, held_out: np.ndarray) -> str | None:
    """Say how the inputs differ, if they do."""
    if not has_drifted(scores, held_out):
        return None
    above = np.mean(scores > np.median(held_out))
    return (
        "Warning: these inputs differ from the training data (drift), so the model's figures may "
        f"not hold for them. {above:.0%} have a higher anomaly_score than the typical held-out "
        f"example, where half would, and {np.mean(scores > 0):.0%} are unknown, against "
        f"{np.mean(held_out > 0):.0%} of the held-out ones. Look at those with the highest scores, "
        "and train with examples like them if they are what the model will meet."
    )
