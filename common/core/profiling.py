"""`--profile`: a trace of a few steps, and where their time goes."""

import os
import time
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from pathlib import Path
from typing import Any

import torch

from common.core.console import notice
from common.core.storage import replacing

PHASES = {
    "data": "waiting for the batch, and copying it to the device",
    "forward": "the model and the loss",
    "backward": "the gradient",
    "sync": "exchanges between processes, and waiting for the slowest",
    "optimizer": "the finite check, clipping and the update",
}
WARM_UP_STEPS = 3
STEPS = 5


class Profile:
    """Traces `STEPS` steps after a warm-up, or as many as come before the run ends."""

    running: "Profile | None" = None

    def __init__(self, device: torch.device, first_step: int, last_step: int) -> None:
        first = max(first_step, min(first_step + WARM_UP_STEPS, last_step - STEPS + 1))
        self.device = device
        self.wanted = range(first, min(first + STEPS, last_step + 1))
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steps: list[int] = []
        self._open: list[tuple[str, Any]] = []
        self._since = 0.0
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces its start and its stop
        self._profiler = torch.profiler.profile(record_shapes=True)

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Start or go on tracing, if this step is one of those wanted."""
        if number in self.wanted:
            if not self.steps:
                self._profiler.start()
            self.steps.append(number)
            Profile.running = self
        try:
            yield
        finally:
            Profile.running = None

    def enter(self, name: str) -> None:
        self._count()
        self._open.append((name, torch.profiler.record_function(name).__enter__()))

    def leave(self) -> None:
        self._count()
        self._open.pop()[1].__exit__(None, None, None)

    def _count(self) -> None:
        """Add the time since the last change to the innermost phase."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        now = time.perf_counter()
        if self._open:
            self.seconds[self._open[-1][0]] += now - self._since
        self._since = now

    def report(self, trace: Path) -> None:
        """Write the trace, and print where the steps' time went."""
        if not self.steps:
            return
        self._profiler.stop()
        with replacing(trace) as partial:
            self._profiler.export_chrome_trace(str(partial))
        total = sum(self.seconds.values())
        count = len(self.steps)
        lines = [
            f"  {name:<10}{1000 * seconds / count:9.1f} ms {seconds / total:5.0%}  {PHASES[name]}"
            for name, seconds in self.seconds.items()
        ]
        title = f"A step takes {1000 * total / count:.1f} ms while it is traced"
        span = f"(steps {self.steps[0]} to {self.steps[-1]}, process 0):"
        notice("\n".join([f"{title} {span}", *lines, f"Open {trace} in Perfetto for the detail."]))


class phase(ContextDecorator):
    """Counts what happens inside as one of `PHASES`, while a profile runs."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        if Profile.running:
            Profile.running.enter(self.name)

    def __exit__(self, *_: object) -> None:
        if Profile.running:
            Profile.running.leave()
