"""What `lockstep doctor` launches: it starts as a run does, and writes down what it got."""

import os
import sys
from pathlib import Path

import torch

from common.cli.exit_status import exit_status
from common.core.devices import bf16_advice, has_fast_bf16
from common.core.environment import usable_cores
from common.core.storage import write_json
from common.distributed.accelerator import describe
from common.distributed.processes import Processes
from common.settings.config import Config


def main() -> None:
    """Start the processes as a run would, and write down what they got."""
    processes = Processes(Config())
    joined = processes.sum(torch.ones((), device=processes.device))
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    found = describe(processes.accelerator) | {
        "processes": int(joined),
        "cores": usable_cores(),
        "gpus": torch.accelerator.device_count(),
        "has_fast_bf16": has_fast_bf16(),
        "bf16_advice": bf16_advice(processes.device),
        "compilation": "none" if backend == "no" else f"torch.compile with {backend}",
        "accumulation": int(os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", 1)),
        "elastic": "TORCHELASTIC_RUN_ID" in os.environ,
    }
    processes.on_main(lambda: write_json(Path(sys.argv[1]), found))
    processes.watchdog.close()


if __name__ == "__main__":
    with exit_status():
        main()
