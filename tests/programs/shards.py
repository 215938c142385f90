"""One step in bf16 under FSDP2: what share of the decoder's blocks this process then holds."""

import json
import re
import sys
from pathlib import Path

from common import UserError
from common.cli.catalogue import load_recipe
from common.distributed.processes import Processes
from common.training.learner import Learner
from common.training.loader import LocalBatches
from common.training.start import build_task
from common.training.step import train_step

recipe, _ = load_recipe("captioning")
config = recipe.parse(["--batch-size", "4"])
processes = Processes(config)
task = build_task(config, recipe.build, processes)
blocks = list(task.blocks.parameters())
whole = sum(parameter.numel() for parameter in blocks)
learner = Learner(config, task, processes)
assert not train_step(learner, LocalBatches(task, config, 2, processes)[1]).skipped
held = {
    "weights": [parameter.to_local() for parameter in task.blocks.parameters()],
    "gradients": [parameter.grad for parameter in blocks],
    "moments": [learner.optimizer.state[parameter]["exp_avg"] for parameter in blocks],
}
shares = {name: sum(t.numel() for t in tensors) / whole for name, tensors in held.items()}

refused = []
for name, flags in [
    ("vae", ""),
    *(("captioning", f) for f in ("--exact", "--ema 0.9", "--optimizer adafactor")),
]:
    recipe, _ = load_recipe(name)
    try:
        build_task(recipe.parse(flags.split()), recipe.build, processes)
    except UserError as error:
        refused.append(re.search(r"supported with ([^,.]*)", str(error))[1])
Path(sys.argv[1], f"{processes.rank}.json").write_text(
    json.dumps({"held": shares, "refused": refused})
)
processes.watchdog.close()
