"""`find-lr`: suggest a learning rate, and draw the test that it comes from."""

import json
from collections.abc import Callable
from typing import TypeVar

from common.cli.inspection import picture_path
from common.core.console import is_first_process, notice
from common.core.outputs import Outputs
from common.settings.config import Config
from common.training.probes.lr_finder import range_test
from common.training.task import Task

C = TypeVar("C", bound=Config)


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
