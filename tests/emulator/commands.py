"""Run a list of `lockstep` commands on the emulated device, and write what each one cost.

python tests/emulator/commands.py PLAN.json COSTS.json
"""

import cuda  # isort: skip

import json
import os
import shlex
import sys
from pathlib import Path

cuda.install()

import torch

from common.cli.catalogue import load_recipe
from common.core.outputs import Outputs
from common.methods.captioning import writer
from common.methods.captioning.model import Captioner
from common.methods.classifier import linear_probe
from common.tools.export import export
from common.training import loader as workers
from common.training import recorder
from common.training import step as turns

recorder.History.draw = lambda history, overview: None
workers.PINS_IN_A_THREAD = False  # torch's thread for that would ask the driver
costs = []


def counted(owner, name, key):
    real = getattr(owner, name)

    def call(*arguments):
        before, where = cuda.counts.copy(), cuda.syncs.copy()
        result = real(*arguments)
        costs[-1].setdefault(key, []).append(
            {**(cuda.counts - before), "where": cuda.syncs - where}
        )
        return result

    setattr(owner, name, call)


def counting_tokens(real):
    def decode_step(*arguments):
        cuda.counts["tokens"] += 1
        return real(*arguments)

    return decode_step


def noting_shapes(real):
    def forward(model, sound, mask, tokens, *rest):
        costs[-1].setdefault("shapes", []).append([*sound.shape, *tokens.shape])
        return real(model, sound, mask, tokens, *rest)

    return forward


Captioner.forward = noting_shapes(Captioner.forward)
counted(turns.Turns, "take", "steps")
counted(linear_probe, "_start", "probes")
counted(writer, "beam_search", "searches")
Captioner.decode_step = counting_tokens(Captioner.decode_step)

for command in json.loads(Path(sys.argv[1]).read_text()):
    recipe, *arguments = shlex.split(command)
    cuda.notes.clear()
    costs.append({"command": command})
    torch.set_float32_matmul_precision("highest")  # as in a new process
    torch.use_deterministic_algorithms(False)
    before = cuda.counts.copy()
    if recipe == "export":
        export(Path(arguments[0]), Path(arguments[1]), Outputs())
    else:
        load_recipe(recipe)[0].main(arguments, "lockstep")
    costs[-1]["total"] = cuda.counts - before
    costs[-1]["notes"] = dict(+cuda.notes)
if os.environ.get("RANK", "0") == "0":
    Path(sys.argv[2]).write_text(json.dumps(costs, indent=1))
