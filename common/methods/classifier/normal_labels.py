"""Which labels mean normal, for `--labels normal`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.cells import label_key
from common.data.examples import Example, ExampleSet
from common.methods.classifier.labels import LabelScheme

NORMAL = "normal"
NORMAL_WORDS = re.compile(
    r"normal|nominal|good|ok|okay|pass|healthy|intact|regular|background|io|"
    r"(no|non)(anomaly|defect|defective|fault|faulty)|(anomaly|defect|fault)free"
)
FAULT_WORDS = re.compile(
    r".*(anomal|abnormal|defect|fault|fail|broken|outlier|attack).*|bad|ng|nok"
)
FAULT_COLUMNS = (
    "anomaly", "is_anomaly", "anomalous", "fault", "is_fault", "faulty", "defect", "is_defect",
    "defective", "failure", "outlier", "is_outlier", "attack",
)  # fmt: skip
NO = ("0", "0.0", "false", "no")


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", label_key(name))


def _names(example: Example) -> list[str]:
    return [name for name, weight in example.label.items() if name and weight]


@dataclass(frozen=True)
class Normal(LabelScheme):
    """There are no classes. A label only tells, for the figures, whether an example is normal."""

    normal_labels: Sequence[str] = ()
    """Those of the training examples or, where they have none, the name of their folder."""

    @classmethod
    def of(cls, train: ExampleSet, source: str, column: str) -> "Normal":
        """Take every training label for normal, unless the labels plainly say otherwise."""
        names = sorted({name for example in train for name in _names(example)})
        says_fault = bool(FAULT_WORDS.fullmatch(_key(column)))
        plain = [
            n for n in names if NORMAL_WORDS.fullmatch(_key(n)) or (says_fault and _key(n) in NO)
        ]
        if names:
            return cls([], "normal", plain or names)
        return cls([], "normal", [PurePath(source).stem, *NO])

    def is_anomaly(self, example: Example) -> bool:
        """Whether an example has a label that does not mean normal."""
        normal = set(map(_key, self.normal_labels))
        keys = map(_key, _names(example))
        return any(key not in normal and not NORMAL_WORDS.fullmatch(key) for key in keys)

    def normal_ones(self, train: ExampleSet) -> ExampleSet:
        """Return the training examples that are not labelled as faults."""
        if faults := [example for example in train if self.is_anomaly(example)]:
            names = sorted({name for example in faults for name in _names(example)})
            notice(
                f"Left out {len(faults):,} training examples labelled {first_few(names, 3)}, since "
                f"{first_few(self.normal_labels, 3)} is what is normal."
            )
        return ExampleSet(example for example in train if not self.is_anomaly(example))

    def usable(self, examples: ExampleSet, what: str) -> ExampleSet:
        """Keep all. One without a label is normal, as is what lies between a table's faults."""
        is_anomaly = list(map(self.is_anomaly, examples))
        names = sorted({name for example in examples for name in _names(example)})
        if (
            all(is_anomaly)
            and len(names) > 1
            and not any(map(FAULT_WORDS.fullmatch, map(_key, names)))
        ):
            raise UserError(
                f"None of the labels of {what} is known to mean normal: {first_few(names)}. Call "
                f"the normal ones {NORMAL}, or as the training examples are called."
            )
        return ExampleSet(
            example if is_one else replace(example, label={NORMAL: 1.0})
            for example, is_one in zip(examples, is_anomaly, strict=True)
        )

    def truth(self, examples: ExampleSet, extra: Sequence[str] = ()) -> np.ndarray:
        """Return whether each example is an anomaly."""
        return np.array(list(map(self.is_anomaly, examples)))

    def spelled(self, examples: ExampleSet) -> ExampleSet:
        return examples

    def unseen(self, examples: ExampleSet) -> list[str]:
        return []

    def strata(self, examples: ExampleSet) -> list[int]:
        return [0] * len(examples)
