"""The classifier's network: an encoder for the kind of data, and a linear head."""

from typing import Any

import torch
from torch import Tensor, nn

from common.data.cache.features import FeatureCache
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.modalities.interface import Modality, examples_at_once


class Classifier(nn.Module):
    """Gives the logits of a batch."""

    def __init__(self, standardise: nn.Module, encoder: Any, head: nn.Module) -> None:
        super().__init__()
        self.standardise, self.encoder, self.head = standardise, encoder, head

    def forward(self, values: Tensor, *, encoded: bool = False, **mask: Tensor) -> Tensor:
        """Return (batch, classes) logits. With `encoded`, `values` are the encoder's features."""
        features = values if encoded else self.encoder(self.standardise(values), **mask)
        return self.head(features)


def encoder_cache(model: Classifier, modality: Modality, items: Labelled) -> FeatureCache:
    """Return the cache of a frozen encoder's features, for examples that are not augmented."""
    frozen = nn.ModuleList([model.standardise, model.encoder])

    def encode(rows: list[int], device: torch.device) -> Tensor:
        batch = {n: t.to(device) for n, t in modality.batch(items.take(rows), None).items()}
        return model.encoder(model.standardise(batch.pop("values")), **batch)

    digests, sizes = [item.digest for item in items], [item.size for item in items]
    settings, at_once = repr([modality.identity, modality.assets]), examples_at_once(modality)
    return FeatureCache(frozen, settings, digests, sizes, encode, at_once=at_once)
