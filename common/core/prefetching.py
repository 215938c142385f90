"""Loading the batches of a pass over the data ahead of their use, in threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Self

import torch

from common.core.devices import DeviceTransfer, moved, pinned
from common.core.environment import cores_of_this_process

MAX_LOADERS = 12
"""Of one process: training's worker processes, or the threads of any other pass."""

Rows = Sequence[int]


class Prefetcher:
    """Gives `load(rows)` on the device, while threads load the batches that follow in the `plan`.

    Threads are enough, since decoding and copying release the interpreter's lock. Batches of the
    plan may be skipped, and rows that are not in it are loaded when they are asked for.
    """

    def __init__(self, load: Callable[[Rows], Any], plan: Sequence[Rows], device: torch.device):
        self._load = load
        self._plan = plan if len(plan) > 1 else []
        self._place_of = {tuple(rows): place for place, rows in enumerate(self._plan)}
        self._device = device
        self._transfer = DeviceTransfer(device)
        cores = torch.get_num_threads() if device.type == "cpu" else cores_of_this_process()
        self._threads = min(MAX_LOADERS, cores)
        self._pool = ThreadPoolExecutor(self._threads, "loader")
        self._loading: dict[int, Future[Any]] = {}
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __call__(self, rows: Rows) -> Any:
        batch = self._loaded(rows)
        if self._device.type == "cpu":  # which computes what is `Deferred`, with all its threads
            return moved(batch, self._device)
        return self._transfer(batch)

    def _loaded(self, rows: Rows) -> Any:
        place = self._place_of.get(tuple(rows))
        if place is None:
            return self._load(rows)
        for skipped in [other for other in self._loading if other < place]:
            self._loading.pop(skipped).cancel()
        for ahead in range(place, min(len(self._plan), place + self._threads + 1)):
            if ahead not in self._loading:
                self._loading[ahead] = self._pool.submit(
                    copy_context().run, self._load_in_thread, self._plan[ahead]
                )
        return self._loading.pop(place).result()

    def _load_in_thread(self, rows: Rows) -> Any:
        if self._gpu is None:
            return self._load(rows)
        torch.cuda.set_device(self._gpu)  # or pinning would open a context on the first GPU
        return pinned(self._load(rows))


def may_defer(device: torch.device) -> bool:
    """Whether a `Prefetcher` for this device takes a `Deferred`, which needs float64."""
    return device.type in ("cpu", "cuda")
