"""The commands that every recipe has, `inspect` and `find-lr`. Neither leaves a run."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from common.core.batches import Examples
from common.core.console import is_first_process, notice, printable
from common.core.errors import Unavailable
from common.core.outputs import Outputs
from common.core.randomness import seed_everything
from common.data.reading import training_reading, with_reading
from common.data.splits.holding_out import folding
from common.data.summary import report
from common.run.script import Script
from common.settings.config import Config
from common.training.complete_settings import completed
from common.training.loader import batch_of
from common.training.rehearsal import range_test
from common.training.task import Task

# `inspect`: what a recipe would train on, without training.

C = TypeVar("C", bound=Config)

EXAMPLES_SHOWN = 12


def inspect_data(config: C, build: Callable[[C], Task], outputs: Outputs) -> None:
    """Print the report, and draw the first batch. A run folder as `--output` is left alone."""
    picture = picture_path(config, "batch", outputs)
    program = Script.of(type(config), build).program
    config = with_reading(config, program, is_inspected=True, results=outputs.named)
    reading = training_reading(config)
    config = _completed_if_possible(config)
    seed_everything(torch.device("cpu"), config.seed, "build")
    with folding(config):
        task = build(config)
    lines = list(report(reading))
    lines.append(f"\nAn epoch has {task.train_size:,} examples.")
    if task.data.preview:
        indices = list(batch_of(task, config, 1))[:EXAMPLES_SHOWN]
        sample = task.data.preview(Examples(indices, range(len(indices)), 1, config.seed))
        outputs.write(picture, sample.render())
        lines.append(f"The start of the first batch, with its augmentation: {picture}")
    print(printable("\n".join(lines).lstrip()))


def picture_path(config: Config, name: str, outputs: Outputs) -> Path:
    """Claim the .png that `--output` names, or else one in runs/."""
    asked = Path(config.output or "")
    if asked.suffix.lower() == ".png":
        return outputs.file(asked, ".png")
    return outputs.claim(Path("runs", f"{config.recipe}-{name}.png"))


def _completed_if_possible(config: C) -> C:
    """Complete the settings. What the data holds can be told without a pretrained part."""
    try:
        return completed(config)
    except Unavailable as error:
        notice(f"Training would stop: {error} This report is of that preset.")
        return completed(config.model_copy(update={"preset": "small"}))


# `find-lr`: suggest a learning rate, and draw the test that it comes from.


def find_lr(config: C, build: Callable[[C], Task], outputs: Outputs) -> None:
    """Print the rate as JSON. A run folder as `--output` is left alone."""
    picture = picture_path(config, "lr", outputs)
    test = range_test(config, build)
    if is_first_process():
        outputs.write(picture, test.draw())
        notice(f"The curve is in {picture}.")
        if not test.has_valley:
            notice("Warning: the loss has no clear valley, so this rate is only a guess.")
        print(json.dumps({"lr": test.suggestion}))
