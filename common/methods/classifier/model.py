"""The classifier's network: an encoder for the kind of data, and a linear head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from common.methods.classifier.dataset import Labelled
from common.methods.classifier.modalities import Modality


class Classifier(nn.Module):
    """Gives the logits of a batch. `train` is where a new network takes its statistics from."""

    def __init__(self, modality: Modality, classes: int, train: Labelled | None = None) -> None:
        super().__init__()
        self.standardise, self.encoder = modality.networks(train)
        self.head = nn.Linear(self.encoder.features, classes)

    def forward(self, values: Tensor, *, encoded: bool = False, **mask: Tensor) -> Tensor:
        """Return (batch, classes) logits. With `encoded`, `values` are the encoder's features."""
        features = values if encoded else self.encoder(self.standardise(values), **mask)
        return self.head(features)

    def encode_one(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Encode one row of a batch without its padding, as a batch of one."""
        unpadded = values if mask is None else values[mask]
        return self.encoder(self.standardise(unpadded[None]))

    def inputs_from_features(self, features: Sequence[Tensor]) -> dict[str, Any]:
        return {"values": torch.stack(list(features)), "encoded": True}
