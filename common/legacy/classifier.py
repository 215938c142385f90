"""Encoding one example of the classifier. `encoder_cache` in its `model.py` encodes batches."""

from torch import Tensor

from common.methods.classifier.model import Classifier


def encode_one(model: Classifier, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the (1, features) encoding of one row of a batch, without its padding."""
    unpadded = values if mask is None else values[mask]
    return model.encoder(model.standardise(unpadded[None]))
