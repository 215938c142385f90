"""Keeping several CPU threads fast while other programs use the same cores.

Between two operations, OpenMP's threads wait for each other by spinning. That is fastest on an idle
machine. On a busy one they spin for a thread that is not even running, and training gets many times
slower than on one thread. Sleeping instead (OMP_WAIT_POLICY=PASSIVE) cures that, but costs up to a
quarter of the speed on an idle machine, and can be chosen only before torch is imported.

GNU OpenMP, which torch uses on Linux, all but stops spinning while it has more threads than the
machine has cores. So, while others are at work, an extra team of sleeping threads is kept alive.
The number of threads that compute stays the same, and so does every bit of their results.

This does not reach oneDNN's AVX-512 kernels for a convolution's weight gradient, which spin in a
barrier of their own. Other kernels would change the bits, and are slower on an idle machine.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

CHECK_SECONDS = 0.25
SPARE_CORES = 0.3
"""How much more than the free cores others may use before the machine counts as busy."""
CALM_CHECKS = 4
"""Spinning starts again after the machine has been calm at so many checks in a row."""


@contextmanager
def yielding_to_other_programs() -> Iterator[None]:
    """Watch the machine's load, and stop torch's threads from spinning while it is busy."""
    library = _gnu_openmp()
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if library is None or is_chosen or torch.get_num_threads() == 1:
        yield
        return
    done = threading.Event()
    arguments = library, torch.get_num_threads(), done
    watcher = threading.Thread(target=_watch, args=arguments, name="load watcher", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _gnu_openmp() -> ctypes.CDLL | None:
    """Return the library that runs torch's threads, if that is GNU OpenMP."""
    with suppress(OSError):
        library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        if hasattr(library, "GOMP_parallel"):
            return library
    return None


def _watch(library: ctypes.CDLL, threads: int, done: threading.Event) -> None:
    cores = sorted(os.sched_getaffinity(0))
    release: threading.Event | None = None
    calm_checks = 0
    before = _seconds_of_others(cores)
    while not done.wait(CHECK_SECONDS):
        now = _seconds_of_others(cores)
        is_busy = (now - before) / CHECK_SECONDS > len(cores) - threads + SPARE_CORES
        calm_checks = 0 if is_busy else calm_checks + 1
        before = now
        if is_busy and release is None:
            release = threading.Event()
            arguments = library, len(cores) + 1, release
            threading.Thread(target=_hold_team, args=arguments, daemon=True).start()
        elif release and calm_checks >= CALM_CHECKS:
            release.set()
            release = None
    if release:
        release.set()


def _seconds_of_others(cores: Sequence[int]) -> float:
    """Return the CPU time that all other processes have had on these cores so far."""
    times = psutil.cpu_times(percpu=True)
    used = (times[core] for core in cores if core < len(times))
    return sum(core.user + core.nice + core.system for core in used) - time.process_time()


def _hold_team(library: ctypes.CDLL, size: int, release: threading.Event) -> None:
    """Start a team of OpenMP threads with nothing to do. It lives as long as this thread."""
    library.GOMP_parallel(library.omp_get_thread_num, None, size, 0)
    release.wait()
