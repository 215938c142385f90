"""The tables of predictions and of events, which the commands write and the page offers."""

from collections.abc import Mapping
from typing import Any

from common.data.examples import Example
from common.methods.classifier.events import Detected
from common.methods.classifier.labels import LabelScheme

FAMILIARITY = ("unknown", "anomaly_score")
EVENT_HEADER = ("name", "start", "end", "label", "confidence")


def prediction_header(scheme: LabelScheme, has_windows: bool) -> list[str]:
    """Name the columns of `predict`."""
    header = ["name", "start", "end"] if has_windows else ["name"]
    if scheme.mode == "regression":
        header += scheme.classes
    elif scheme.classes:
        header += ["label", *(f"p_{name}" for name in scheme.classes), "confidence"]
    return [*header, *FAMILIARITY]


def prediction_row(example: Example, answer: Mapping[str, Any], has_windows: bool) -> list[object]:
    """Return an example's cells under that header."""
    cells: list[object] = [example.name]
    if has_windows:
        cells += [example.window.start, example.window.end] if example.window else ["", ""]
    if "label" in answer:
        cells += [answer["label"], *answer["probabilities"].values(), answer["confidence"]]
    elif "value" in answer:
        value = answer["value"]
        cells += value.values() if isinstance(value, dict) else [value]
    return [*cells, *("" if answer[name] is None else answer[name] for name in FAMILIARITY)]


def event_rows(found: Detected) -> list[tuple[object, ...]]:
    """Return a recording's rows under `EVENT_HEADER`."""
    return [(found.name, *found.times(e), e.label, e.confidence) for e in found.events]
