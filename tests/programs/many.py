"""Train a list of runs in one launch, since starting processes takes longer than the runs do."""

import json
import sys
from pathlib import Path

import torch

from common import fit
from common.cli.catalogue import load_recipe
from common.training import recorder

# Pictures would take as long as the training, and no weight or metric depends on them.
recorder.History.draw = lambda history, overview: None
recorder.write_samples = lambda folder, samples: {}

for job in json.loads(Path(sys.argv[1]).read_text()):
    torch.set_default_dtype(torch.float64 if job["double"] else torch.float32)
    torch.use_deterministic_algorithms(False)
    recipe, _ = load_recipe(job["recipe"])
    fit(recipe.parse(job["flags"]), recipe.build)
