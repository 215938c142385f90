"""The loss that a model of transformers computes by itself, and what that is a mean over."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from common.core.errors import UserError

IGNORED = -100


def own_loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    loss = getattr(model(**batch), "loss", None) if isinstance(batch, Mapping) else None
    if loss is None:
        raise UserError(
            "The model gave no loss. Give each batch the `labels` that it expects, or give "
            "dataset_task a `loss` function."
        )
    if _ctc_reduction(model) == "sum":
        return loss / len(batch["labels"])
    return loss


def _ctc_reduction(model: nn.Module) -> str | None:
    """A CTC model's loss is a sum or a mean over its examples, and never over tokens."""
    if any(type(part).__name__.endswith("ForCTC") for part in model.modules()):
        return getattr(getattr(model, "config", None), "ctc_loss_reduction", None)
    return None


def label_counter(model: nn.Module) -> Callable[[Any], float]:
    """Return the function that counts what the model's loss averages in a batch."""
    if _ctc_reduction(model):
        return lambda batch: len(batch["labels"])
    names = (kind.__name__ for part in model.modules() for kind in type(part).__mro__)
    predicts_next = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    config = getattr(model, "config", None)
    if any(hasattr(part, "generate") for part in model.modules()):  # such as one that sees images
        predicts_next = True
    return partial(_count, predicts_next and not getattr(config, "is_encoder_decoder", False))


def _count(skips_first: bool, batch: Any) -> float:
    """Count the labelled tokens, or the examples where there is no label for each token."""
    if not isinstance(batch, Mapping):
        return 0.0  # `own_loss` says what is wrong
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return next(len(value) for value in batch.values() if isinstance(value, Tensor))
    return float(((labels[..., 1:] if skips_first else labels) != IGNORED).sum())
