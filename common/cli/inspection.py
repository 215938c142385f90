"""`inspect`: what a recipe would train on, without training."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from common.core.batches import Examples
from common.core.console import notice, printable
from common.core.errors import Unavailable
from common.core.randomness import seed_everything
from common.core.storage import write_file
from common.data.files.listing import check_result
from common.data.reading import training_reading, with_reading
from common.data.splits.folds import folding
from common.data.summary import report
from common.run.script import Script
from common.settings.config import Config
from common.training.complete_settings import completed
from common.training.loading.loader import batch_of
from common.training.task import Task

C = TypeVar("C", bound=Config)

EXAMPLES_SHOWN = 12


def inspect_data(config: C, build: Callable[[C], Task]) -> None:
    """Print the report, and draw the first batch. A run folder as `--output` is left alone."""
    asked = Path(config.output or "")
    picture = (
        asked if asked.suffix.lower() == ".png" else Path("runs", f"{config.recipe}-batch.png")
    )
    config = with_reading(config, Script.of(type(config), build).program, is_inspected=True)
    reading = training_reading(config)
    picture = check_result(picture, ".png", config.data_sources, reading)
    config = _completed_if_possible(config)
    seed_everything(torch.device("cpu"), config.seed, "build")
    with folding(config):
        task = build(config)
    lines = list(report(reading))
    lines.append(f"\nAn epoch has {task.train_size:,} examples.")
    if task.data.preview:
        indices = list(batch_of(task, config, 1))[:EXAMPLES_SHOWN]
        sample = task.data.preview(Examples(indices, range(len(indices)), 1, config.seed))
        write_file(picture, sample.render())
        lines.append(f"The start of the first batch, with its augmentation: {picture}")
    print(printable("\n".join(lines).lstrip()))


def _completed_if_possible(config: C) -> C:
    """Complete the settings. What the data holds can be told without a pretrained part."""
    try:
        return completed(config)
    except Unavailable as error:
        notice(f"Training would stop: {error} This report is of that preset.")
        return completed(config.model_copy(update={"preset": "small"}))
