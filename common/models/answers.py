"""From a classifier's outputs to its answers. An export runs this too, so it needs no torch."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np


def favoured(probabilities: np.ndarray, favour: Sequence[float], is_multi: bool) -> np.ndarray:
    """Multiply each class's odds by its `favour`. Further columns stay as they are."""
    if not favour:
        return probabilities
    spare = probabilities.shape[-1] - len(favour)
    raised = probabilities * np.pad(favour, (0, spare), constant_values=1)
    return raised / (raised + 1 - probabilities) if is_multi else raised


def chosen_classes(row: np.ndarray, is_multi: bool) -> list[int]:
    """Return the class or classes that a row of favoured probabilities predicts."""
    return np.flatnonzero(row >= 0.5).tolist() if is_multi else [int(row.argmax())]


def answer_of(
    row: np.ndarray, novelty: float, classes: Sequence[str], labels: str, favour: Sequence[float]
) -> dict[str, Any]:
    """Describe one example's outputs. `labels` is the kind of label, and `novelty` may be NaN.

    The confidence is the label's probability or, of several labels, the least sure answer's.
    """
    if labels == "normal":
        return familiarity(novelty)
    by_class = dict(zip(classes, row.tolist(), strict=True))
    if labels == "regression":
        return {"value": row.item() if len(classes) == 1 else by_class, **familiarity(novelty)}
    is_multi = labels == "multi"
    chosen = chosen_classes(favoured(row, favour, is_multi), is_multi)
    if is_multi:
        confidence = np.where(np.isin(np.arange(len(row)), chosen), row, 1 - row).min()
    else:
        confidence = row[chosen[0]]
    return {
        "label": ";".join(classes[index] for index in chosen),
        "probabilities": by_class,
        "confidence": float(confidence),
        **familiarity(novelty),
    }


def familiarity(score: float) -> dict[str, Any]:
    """Describe an anomaly score, which is NaN where the model cannot give one."""
    if np.isnan(score):
        return {"unknown": None, "anomaly_score": None}
    return {"unknown": int(score > 0), "anomaly_score": float(score)}


def time_as_number(time: str) -> Any:
    """Return a time as a number, unless it is a date."""
    try:
        return json.loads(time)
    except ValueError:
        return time
