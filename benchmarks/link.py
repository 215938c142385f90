"""Two processes that exchange a 50 MB gradient, against plain Accelerate with DDP.

    python benchmarks/link.py slow      # a loopback of 1 Gbit/s. It needs root and iproute2
    python benchmarks/link.py fast      # the plain loopback

Both sides train twelve 1024-wide layers at batch 512 with fused Adam, on one thread a process. The
peer gets gradients as bucket views, its batch ready in memory, and the best of three bucket sizes.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from contests.timing import Clock, timed_fit
from running import ROOT, choose, print_row
from torch import nn

from common import Config, Task

BATCH, WIDTH, LAYERS, TURNS = 512, 1024, 12, 3
BUCKETS_MB = (2, 8, 25)
SLOW_LINK = (
    "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 256kb latency 200ms && "
    'GLOO_SOCKET_IFNAME=lo exec "$@"'
)
"""For a shell in a network namespace of its own."""


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.SiLU())))


def lockstep(rows: torch.Tensor, clock: Clock) -> None:
    task = Task(
        model=network(),
        train_size=BATCH,
        load=lambda examples: rows[examples.indices],
        forward=lambda model, x, _: {"loss": (model(x) - x).square().mean()},
        reduction="mean",
    )
    timed_fit(Config(batch_size=BATCH, optimizer="adam", save_every=10**9), task, clock)


def peer(rows: torch.Tensor, clock: Clock, bucket_mb: int) -> None:
    buckets = DistributedDataParallelKwargs(bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)
    accelerator, model = Accelerator(cpu=True, kwargs_handlers=[buckets]), network()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    x = rows.chunk(2)[accelerator.process_index]
    for step in range(1, clock.steps + 1):
        clock.begin(step)
        optimizer.zero_grad()
        accelerator.backward((model(x) - x).square().mean())
        optimizer.step()


def as_one_process(side: str) -> None:
    rows, clock = torch.randn(BATCH, WIDTH), Clock(3, 12)
    if side == "Lockstep":
        lockstep(rows, clock)
    else:
        peer(rows, clock, int(side))
    assert torch.distributed.get_world_size() == 2
    if os.environ["RANK"] == "0":
        Path("seconds").write_text(str(1 / clock.steps_a_second))


def seconds_a_step(side: str, prefix: list[str]) -> float:
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", "29617"]
    launcher += ["--config_file", str(ROOT / "accelerate_configs/multi_cpu.yaml")]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled", "SIDE": side}
    with tempfile.TemporaryDirectory() as folder:
        command = [*prefix, *launcher, str(Path(__file__).absolute())]
        subprocess.run(command, check=True, cwd=folder, env=environment)
        return float(Path(folder, "seconds").read_text())


def race(title: str, prefix: list[str]) -> None:
    tried = {str(size): seconds_a_step(str(size), prefix) for size in BUCKETS_MB}
    best = min(tried, key=tried.__getitem__)
    turns = [[seconds_a_step(side, prefix) for side in ("Lockstep", best)] for _ in range(TURNS)]
    ratios = sorted(theirs / ours for ours, theirs in turns)
    print_row("Link", "Lockstep (s)", "Accelerate (s)", "Its bucket (MB)", "Ratio", "From", "To")
    seconds = map(median, zip(*turns, strict=True))
    print_row(title, *seconds, best, median(ratios), ratios[0], ratios[-1])


def slow() -> None:
    race("1 Gbit/s", ["unshare", "--net", "bash", "-c", SLOW_LINK, "_"])


def fast() -> None:
    race("Loopback", [])


if __name__ == "__main__":
    if "SIDE" in os.environ:
        as_one_process(os.environ["SIDE"])
    else:
        choose(slow, fast)
