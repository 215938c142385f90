"""A recipe's table of defaults, which follow the data and `--effort`, and never the hardware."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from common.settings.config import Config

TIMES_LONGER_AT_BEST = 4
MIN_TO_VALIDATE = 100
"""Fewer held-out examples cannot show whether fine-tuning has gained anything."""
VALIDATIONS = 8
PATIENCE = 4
MANY_EXAMPLES = "1,000 or more examples"
"""The row of a table of defaults for data on which `auto` fine-tunes."""
LARGEST_BATCH = 512
"""It gives each of eight GPUs 64 examples."""
LAYER_GROUPS = 4
SAY_WHAT_LEARNS = {"freeze_backbone", "lora_rank", "tune_blocks"}


@dataclass(frozen=True)
class ByEffort:
    """A default that is another at `--effort best`."""

    standard: Any
    best: Any

    def __str__(self) -> str:
        return f"{self.standard} ({self.best} at --effort best)"


@dataclass(frozen=True)
class FromData:
    """A default that `auto` measures on the data. The text says how, for the help."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Length:
    """A default for `--steps`: so many `epochs`, and at least `min_steps`."""

    min_steps: int
    epochs: float
    small_data_epochs: int = 0
    """The epochs of data for which they take at most five times `min_steps`."""

    def quick_steps(self, examples: float, batch_size: int) -> int:
        """Return the steps at `--effort quick`, which no other effort goes below."""
        steps = int(self.small_data_epochs * examples // batch_size)
        return min(5 * self.min_steps, max(self.min_steps, steps))

    def steps(self, examples: float, config: "EffortSettings") -> int:
        """Return the steps for so many examples, at the settings' effort and batch size."""
        steps = self.quick_steps(examples, config.batch_size)
        if config.effort == "quick":
            return steps
        steps = max(steps, math.ceil(self.epochs * examples / config.batch_size))
        return steps * TIMES_LONGER_AT_BEST if config.effort == "best" else steps

    def __str__(self) -> str:
        if not self.epochs:
            return f"{self.min_steps:,}"
        epochs = f"{self.epochs:g}"
        if self.small_data_epochs:
            epochs += f" to {self.small_data_epochs}"
        return f"{epochs} epoch{'s' * (epochs != '1')} but at least {self.min_steps:,}"


@dataclass(frozen=True)
class GrowingBatch:
    """A default for `--batch-size`, which doubles while that leaves the run `min_steps`."""

    smallest: int
    min_steps: int

    def size(self, examples_seen: int) -> int:
        """Return the batch size of a run that sees so many examples in all."""
        size = self.smallest
        while size < LARGEST_BATCH and examples_seen >= 2 * size * self.min_steps:
            size *= 2
        return size

    def __str__(self) -> str:
        return f"{self.smallest}, doubled up to {LARGEST_BATCH} while {self.min_steps} steps remain"


class EffortSettings(Config):
    """The settings of a recipe that has a table of defaults."""

    title = "Length"
    defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Each case in words -> its defaults. `--help` and the manual are made from this table."""

    reads_in_parallel = True

    effort: Literal["quick", "standard", "best"] = "standard"
    """`quick` takes minutes on any data, `standard` grows with it, `best` is a GPU's night."""

    @property
    def reads_only_batches(self) -> bool:
        """Whether `auto` leaves out a linear probe, which would read much of a stream first."""
        return self.stream and self.effort == "quick"

    def cases(self, given: Collection[str]) -> list[str]:
        """Name the rows of `defaults` that the other settings call for. A later one wins."""
        return []

    def defaults_for(self, *cases: str) -> dict[str, Any]:
        """Return these rows' values at this effort, without those that depend on the data."""
        values = {}
        for case in cases:
            for name, value in self.defaults[case].items():
                if isinstance(value, ByEffort):
                    values[name] = value.best if self.effort == "best" else value.standard
                elif not isinstance(value, FromData | Length | GrowingBatch):
                    values[name] = value
        return values

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        return self.defaults_for(*self.cases(given))

    def default_steps(self, case: str, examples: float) -> int:
        """Return the steps that a row of `defaults` gives so many examples."""
        steps = self.defaults[case]["steps"]
        return steps.steps(examples, self) if isinstance(steps, Length) else steps

    def fine_tunes(self, given: Collection[str], examples: int) -> bool:
        """Whether to fine-tune after the probe: where validation can tell if that gains."""
        if self.effort == "quick" or SAY_WHAT_LEARNS.intersection(given):
            return False
        fraction = 0.1 if self.val_data or self.val_fraction is None else self.val_fraction
        return fraction * examples >= MIN_TO_VALIDATE

    def fine_tuning_plan(self, examples: int) -> dict[str, Any]:
        """Return the batch size, rate and length of fine-tuning on so many examples.

        The rate grows as the batch's square root, which suits Adam (Malladi et al. 2022). `best`
        always takes the largest batch, but only a rate that its data bears.
        """
        batch = self.defaults[MANY_EXAMPLES]["batch_size"]
        if "batch_size" in self.model_fields_set:
            return self.fine_tuning_schedule(self.default_steps(MANY_EXAMPLES, examples))
        smallest = self.model_copy(update={"batch_size": batch.smallest})
        steps = smallest.default_steps(MANY_EXAMPLES, examples)
        examples_seen = steps * batch.smallest
        size = batch.size(examples_seen)
        rate = self.defaults["fine-tuning"]["lr"] * math.sqrt(size / batch.smallest)
        if self.effort == "best":
            size = LARGEST_BATCH
        if size == batch.smallest or "steps" in self.model_fields_set:
            return self.fine_tuning_schedule(steps)
        steps = max(min(steps, batch.min_steps), math.ceil(examples_seen / size))
        grown = {"batch_size": size, "lr": float(f"{rate:.2g}"), "layer_groups": LAYER_GROUPS}
        return grown | self.fine_tuning_schedule(steps)

    def fine_tuning_schedule(self, steps: int) -> dict[str, Any]:
        """Return the length of a fine-tuning that ends early once it no longer gains."""
        if "steps" in self.model_fields_set or "epochs" in self.model_fields_set:
            return {}
        every = max(10, math.ceil(steps / VALIDATIONS))
        patience = PATIENCE if self.fold is None else None  # a fold must not choose its own weights
        return {"steps": steps, "eval_every": every, "patience": patience}
