"""Yielding to other programs changes no bit. `benchmarks/busy_machine.py` measures its speed."""

import os
import subprocess
import sys
import time

import pytest
import torch

from common.distributed import busy_machine


def test_spinning_stops_while_others_work_and_no_bit_changes(monkeypatch):
    if busy_machine._gnu_openmp() is None:
        pytest.skip("torch does not use GNU OpenMP here")
    teams, hold_team = [], busy_machine._hold_team
    monkeypatch.setattr(busy_machine, "_hold_team", lambda *a: teams.append(a) or hold_team(*a))
    x = torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))
    torch.set_num_threads(max(2, len(os.sched_getaffinity(0))))
    try:
        expected, deadline = x.sum(), time.monotonic() + 60
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            with busy_machine.yielding_to_other_programs():
                while not teams and time.monotonic() < deadline:
                    time.sleep(0.05)
                sums = [x.sum() for _ in range(20)]
            other.kill()
    finally:
        torch.set_num_threads(1)
    assert teams and teams[0][2].is_set()
    assert all(total == expected for total in sums)
