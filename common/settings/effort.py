"""`--effort`: how much work the defaults do. It follows the data, and never the hardware."""

import math
from collections.abc import Collection
from typing import Any, Literal

from common.settings.config import Config

TIMES_LONGER_AT_BEST = 4
FEWEST_TO_VALIDATE = 100
"""Fewer held-out examples cannot show whether tuning has gained anything."""
FEWEST_TUNING_STEPS, VALIDATIONS, PATIENCE = 100, 8, 4
SAY_WHAT_LEARNS = {"freeze_backbone", "lora_rank", "tune_blocks"}


class EffortSettings(Config):
    title = "Length"

    effort: Literal["quick", "standard", "best"] = "standard"
    """`quick` takes minutes on any data, `standard` grows with it, `best` is a GPU's night."""

    @property
    def reads_only_batches(self) -> bool:
        """Whether `auto` leaves out a closed form, which would read much of a stream first."""
        return self.stream and self.effort == "quick"

    def steps_for(self, examples: float, fewest: int, epochs: float) -> int:
        """Return the `fewest` steps at `quick`, and else at least so many `epochs`."""
        if self.effort == "quick":
            return fewest
        steps = max(fewest, math.ceil(epochs * examples / self.batch_size))
        return steps * TIMES_LONGER_AT_BEST if self.effort == "best" else steps

    def tunes(self, given: Collection[str], examples: int) -> bool:
        """Whether to train on from a closed form: where validation can tell if that gains."""
        if self.effort == "quick" or SAY_WHAT_LEARNS.intersection(given):
            return False
        fraction = 0.1 if self.val_data or self.val_fraction is None else self.val_fraction
        return fraction * examples >= FEWEST_TO_VALIDATE

    def tuning_schedule(self, steps: int) -> dict[str, Any]:
        """Return the length of a tuning that ends early once it no longer gains."""
        if "steps" in self.model_fields_set or "epochs" in self.model_fields_set:
            return {}
        every = max(10, math.ceil(steps / VALIDATIONS))
        patience = PATIENCE if self.fold is None else None  # a fold must not choose its own weights
        return {"steps": steps, "eval_every": every, "patience": patience}
