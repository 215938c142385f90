"""Prints the threads that the main process has for work done once, and afterwards."""

import os

import torch

from common import Config
from common.core.evaluation import Evaluator
from common.distributed.processes import Processes

processes = Processes(Config())
evaluator, found = Evaluator(processes.device, 0, processes), []
for exact in (False, True):
    processes.configure(Config(exact=exact))
    found += [evaluator.once(torch.get_num_threads), torch.get_num_threads()]
os.environ["OMP_NUM_THREADS"] = "99"  # as if the user had chosen them
processes.configure(Config())
print(f"Of {processes.count} processes: {[*found, evaluator.once(torch.get_num_threads)]}")
processes.watchdog.close()
