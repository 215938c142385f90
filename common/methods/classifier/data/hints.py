"""The parts that the classifier's settings describe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from common.audio.windows import check_windows
from common.data.reader_options import Hints
from common.data.reading import Reading
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.settings import InputSettings


def make_hints(config: InputSettings, reading: Reading, classes: Sequence[str] = ()) -> Hints:
    return Hints(
        input_key=config.input_key,
        label_key=config.label_key or config.label_column,
        group_column=config.group_column,
        separators=config.label_separators,
        channel_axis=config.channel_axis,
        classes=classes,
        reading=reading,
        are_numbers=config.labels == "regression",
        rows=config.rows,
        id_column=config.id_column,
        time_column=config.time_column,
        window=config.window,
        stride=config.stride,
        resamples=config.resample,
        background=config.background,
    )


def hints_for_new_data(
    config: InputSettings, scheme: LabelScheme, reading: Reading, named: Mapping[str, Any]
) -> Hints:
    """Return a trained run's hints, with the settings that a command has `named` in their place."""
    named = {**named, "label_key": named.get("label_key") or reading.options.label_column}
    named = {name: value for name, value in named.items() if value is not None}
    if "window" in named:
        named.setdefault("stride", None)
    check_windows(named.get("window", config.window), named.get("stride"))
    keys = [value for value in named.values() if isinstance(value, str)]
    hints = make_hints(config.model_copy(update=named), reading, scheme.classes)
    required = [*keys, *(part for key in keys for part in key.split(","))]
    return replace(hints, required=required, are_numbers=scheme.mode == "regression")
