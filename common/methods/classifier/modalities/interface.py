"""What the classifier needs of a kind of example."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import nn

from common.core.batches import TensorDict
from common.core.samples import Sample
from common.data.cache.features import IMAGES_AT_ONCE
from common.methods.classifier.data.items import Item, Labelled
from common.series.io.hints import Hints

Generators = Sequence[np.random.Generator] | None
"""One for each example in training, and None otherwise."""


class Modality(Protocol):
    """One kind of example, made from the settings and from any export's assets."""

    assets: dict[str, Any]
    usual_steps: int
    identity: str
    """Names all that a batch depends on, besides the examples' content."""

    def read(self, source: str, hints: Hints) -> dict[str, Labelled]: ...

    def check(self, items: Labelled) -> None:
        """Refuse new examples that are unlike those of training."""

    def networks(self, train: Labelled | None) -> tuple[nn.Module, Any]:
        """Make the module that standardises the values, and the encoder behind it."""

    def fixed_features(self, train: Labelled | None, seed: int) -> Any:
        """Make the encoder whose `groups` gives a solved head its named groups of features."""

    def batch(self, items: Labelled, generators: Generators, defer: bool = False) -> TensorDict: ...

    def augments(self, train: Labelled) -> bool:
        """Whether an example may look different each time."""

    def show(self, items: Sequence[Item], titles: Sequence[str]) -> Sample: ...

    def sizes(self, items: Labelled) -> list[str]:
        """Describe the examples' sizes, for `inspect`."""


def examples_at_once(modality: Modality) -> int:
    """Return a feature cache's `at_once`. Only images all have one size, and need no padding."""
    return IMAGES_AT_ONCE if modality.assets["modality"] == "images" else 1
