"""Exits straight after a message, while gloo's threads get the CPU last, as on a busy machine."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from torch import distributed

from common import Config
from common.distributed.processes import Processes


class SlowShutdown:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)


processes = Processes(Config())
processes.watchdog.close()
kept = distributed.group.WORLD, SlowShutdown()  # DDP keeps the group too

cores = sorted(os.sched_getaffinity(0))
late = 0
for thread in Path("/proc/self/task").iterdir():
    with suppress(ProcessLookupError, FileNotFoundError):  # a thread may end meanwhile
        os.sched_setaffinity(int(thread.name), {cores[processes.rank % len(cores)]})
        if "gloo_runloop" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
            late += 1
assert late
sys.setswitchinterval(1)
print(f"One of {processes.count} processes.", flush=True)
for _ in range(4):
    processes.on_main(int)
