"""A step of the VAE's `paper` model, against the same networks written with `nn.Conv1d`."""

import time
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

from common import Examples
from common.core.devices import default_device
from contests.engine import endless
from contests.timing import (
    Clock,
    Row,
    alone,
    interleaved,
    now,
    recipe_task,
    require_same,
    row,
    timed_fit,
)

MELS, FRAMES, WIDTH, STRIDES = 512, 128, 128, (1, 2, 1, 2, 1, 2)


def batch_size() -> int:
    return 16 if default_device().type == "cpu" else 128


def clock() -> Clock:
    return Clock(2, 8) if default_device().type == "cpu" else Clock(20, 200)


def conv(before: int, after: int, kernel: int = 1, stride: int = 1, bias: bool = True) -> nn.Conv1d:
    return nn.Conv1d(before, after, kernel, stride, kernel // 2, bias=bias)


class Encoder(nn.Module):
    def __init__(self, normalise: bool) -> None:
        super().__init__()
        self.norm = nn.InstanceNorm1d(WIDTH) if normalise else nn.Identity()
        self.bank = nn.ModuleList(conv(MELS, WIDTH, kernel) for kernel in range(1, 9))
        self.mix = conv(MELS + 8 * WIDTH, WIDTH, bias=not normalise)
        self.convs = nn.ModuleList(
            conv(WIDTH, WIDTH, 5, s, not normalise) for stride in STRIDES for s in (1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        bank = [F.relu(layer(x)[..., : x.shape[2]]) for layer in self.bank]
        x = F.relu(self.norm(self.mix(torch.cat([*bank, x], 1))))
        for at, stride in enumerate(STRIDES):
            y = F.relu(self.norm(self.convs[2 * at](x)))
            y = F.relu(self.norm(self.convs[2 * at + 1](y)))
            x = y + (F.avg_pool1d(x, stride) if stride > 1 else x)
        return x


class DecoderBlock(nn.Module):
    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor, self.norm = factor, nn.InstanceNorm1d(WIDTH)
        self.first = conv(WIDTH, WIDTH, 5, bias=False)
        self.second = conv(WIDTH, factor * WIDTH, 5, bias=False)
        self.style = nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x: Tensor, speaker: Tensor) -> Tensor:
        scale_1, shift_1, scale_2, shift_2 = self.style(speaker)[..., None].chunk(4, 1)
        y = self.second(F.relu(self.norm(self.first(x)) * (1 + scale_1) + shift_1))
        if self.factor > 1:
            y = y.unflatten(1, (self.factor, WIDTH)).permute(0, 2, 3, 1).flatten(2)
            x = F.interpolate(x, scale_factor=self.factor)
        return x + F.relu(self.norm(y) * (1 + scale_2) + shift_2)


class PlainVAE(nn.Module):
    """Its parameters come in the order of the recipe's."""

    def __init__(self) -> None:
        super().__init__()
        self.speaker = Encoder(normalise=False)
        self.dense = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2 * len(STRIDES) + 1))
        self.content, self.code = Encoder(normalise=True), conv(WIDTH, 2 * WIDTH)
        self.input = nn.Sequential(conv(WIDTH, WIDTH, bias=False), nn.InstanceNorm1d(WIDTH))
        self.blocks = nn.ModuleList(DecoderBlock(factor) for factor in reversed(STRIDES))
        self.output = conv(WIDTH, MELS)

    def forward(self, x: Tensor, kl_weight: float) -> Tensor:
        speaker = self.speaker(x).mean(2)
        for at in range(0, 2 * len(STRIDES), 2):
            speaker = speaker + F.relu(self.dense[at + 1](F.relu(self.dense[at](speaker))))
        speaker = self.dense[-1](speaker)
        mean, log_variance = self.code(self.content(x)).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp() if self.training else mean
        y = F.relu(self.input(code))
        for block in self.blocks:
            y = block(y, speaker)
        kl = 0.5 * (log_variance.exp() + mean**2 - 1 - log_variance).mean()
        return 10 * F.smooth_l1_loss(self.output(y), x, beta=0.02) + kl_weight * kl


def paper_task() -> tuple[Any, Any]:
    return recipe_task("vae", "--preset", "paper", "--workers", 0, "--batch-size", batch_size())


def lockstep() -> float:
    timed_fit(*paper_task(), timer := clock())
    return timer.steps_a_second


def plain() -> float:
    model, timer = PlainVAE().to(default_device()), clock()
    optimizer = torch.optim.Adam(
        model.parameters(), 5e-4, weight_decay=1e-4, amsgrad=True, fused=True
    )
    loader = DataLoader(TensorDataset(torch.randn(512, MELS, FRAMES)), batch_size(), shuffle=True)
    for step, (x,) in zip(range(1, timer.steps + 1), endless(loader), strict=False):
        timer.begin(step)
        optimizer.zero_grad()
        model(x.to(default_device()), step / 20_000).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
    return timer.steps_a_second


def check() -> float:
    """Compare the loss and its gradient from the same weights, and count a plain step's FLOPs."""
    torch.set_default_dtype(torch.float64)  # in fp32, rounding flips ReLUs
    config, task = paper_task()
    ours, theirs = task.model.eval(), PlainVAE().eval()
    for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        other.data.copy_(own.transpose(1, 2) if own.ndim == 3 else own)
    batch = task.load(Examples(range(4), range(4), 1, 0))
    batch |= {"reference": batch["mels"], "mask": torch.ones_like(batch["mask"])}
    our_loss = task.forward(ours, batch, config.annealing_steps)["loss"] / batch["mask"].sum()
    our_loss.backward()
    with FlopCounterMode(display=False) as counter:
        their_loss = theirs(ours.space(batch["mels"]).transpose(1, 2), 1.0)
        their_loss.backward()
    require_same("the VAE's loss", our_loss.item(), their_loss.item())
    norms = (nn.utils.clip_grad_norm_(model.parameters(), 1).item() for model in (ours, theirs))
    require_same("the VAE's gradient norm", next(norms), next(norms))
    return counter.get_total_flops() / 4 * batch_size()


def matmul_peak() -> float:
    """FLOPs a second of the fastest of some large products, in the precision that training has.

    torch multiplies with one library and convolves with another, and either may be the faster.
    """
    torch.set_float32_matmul_precision("high" if default_device().type == "cuda" else "highest")
    size = 1024 if default_device().type == "cpu" else 8192
    a, b, product = torch.randn(3, size, size, device=default_device())
    images, kernels = a.view(16, 1, -1, size).permute(0, 3, 1, 2), b.view(size, size, 1, 1)
    seconds, end = [], time.monotonic() + 3
    while time.monotonic() < end:
        for multiply in (partial(torch.mm, a, b, out=product), partial(F.conv2d, images, kernels)):
            started = now()
            multiply()
            seconds.append(now() - started)
    return 2 * size**3 / min(seconds)


def run(repeats: int) -> list[Row]:
    flops = alone(check)
    turns = interleaved({"Lockstep": lockstep, "the plain loop": plain}, repeats)
    peak = alone(matmul_peak)
    share = median(turns["Lockstep"]) * flops / peak
    note = f"{100 * share:.0f} % of the matmul peak of {peak / 1e9:,.0f} GFLOP/s"
    return [
        row(f"VAE, `paper`, batch {batch_size()}", "the plain loop", turns, "steps/s", 1.4, note)
    ]
