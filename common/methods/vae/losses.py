"""The VAE's losses, as pure functions of tensors. Each returns one value for each example."""

from torch import Tensor
from torch.nn import functional as F

CORNER = 0.02


def rounded_abs(x: Tensor) -> Tensor:
    """|x|, less half of `CORNER`, with a parabola in place of its corner (Huber 1964).

    At a corner the last bit of x decides the gradient's sign, and runs on two machines part ways.
    """
    return F.smooth_l1_loss(x, x.new_zeros(()).expand_as(x), reduction="none", beta=CORNER)


def masked_l1(output: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Mean absolute error over real frames. (batch, frames, channels), mask (batch, frames)."""
    return (rounded_abs(output - target).mean(2) * mask).sum(1) / mask.sum(1)


def gaussian_kl(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL from N(mean, variance) to N(0, 1), per dimension (Kingma and Welling 2014)."""
    return 0.5 * (log_variance.exp() + mean**2 - 1 - log_variance).flatten(1).mean(1)


def global_variance_l1(output: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Measure how far each channel's deviation over time is from the target's.

    L1 alone settles for an average that moves too little, and sounds muffled and like nobody. This
    is the global variance of Toda, Black and Tokuda (2007) as a loss, but by the mean absolute
    deviation: a model meets a standard deviation with one wild frame, which clicks.
    """
    weights = (mask / mask.sum(1, keepdim=True)).unsqueeze(2)

    def mean_deviation(x: Tensor) -> Tensor:
        return (rounded_abs(x - (x * weights).sum(1, keepdim=True)) * weights).sum(1)

    return rounded_abs(mean_deviation(output) - mean_deviation(target)).mean(1)


def pitch_l1(guess: Tensor, pitch: Tensor, voiced: Tensor) -> Tensor:
    """Mean distance over clearly voiced frames, least at their median. (batch, 1 or frames)."""
    weights = voiced**4
    return (rounded_abs(guess - pitch) * weights).sum(1) / (weights.sum(1) + 1)
