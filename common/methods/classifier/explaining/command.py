"""The command `explain`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from common.core.console import notice
from common.core.outputs import Outputs
from common.core.progress import progress
from common.data.reading import Reading
from common.methods.classifier.explaining.kinds import PLACE_COLUMNS, explanation_of
from common.methods.classifier.options import (
    DataPaths,
    Force,
    IdColumn,
    InputKey,
    Stride,
    TimeColumn,
    WindowSize,
    read_in_order,
)
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported


def explain(
    saved: Exported[InputSettings],
    reading: Reading,
    outputs: Outputs,
    data: DataPaths,
    output: Annotated[Path, Option(help="A folder for the pictures and importance.csv.")],
    input_key: InputKey = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
    force: Force = False,
) -> None:
    """Show what decided each prediction: a region, a time and band, or a channel and moment."""
    output = outputs.folder(output, names=["importance.csv"], data=data)
    predictor = ClassifierPredictor(saved)
    reading.is_inspected = True  # so that an image keeps its file, which has its size
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    hints = predictor.hints(reading, input_key=input_key, **cutting)
    items = read_in_order(predictor.modality, data, replace(hints, keeps_recordings=True))
    if not force:
        predictor.modality.check(items)
    pictures = []
    for number, item in enumerate(items, start=1):
        stem = re.sub(r"\W+", "-", item.title)[-60:].strip("-")
        pictures.append(f"{number:0{len(str(len(items)))}}-{stem}.png")
        outputs.claim(output / pictures[-1], item.title)
    rows: list[tuple[object, ...]] = []
    with progress("Explaining", len(items), transient=True) as show:
        for number, (item, picture) in enumerate(zip(items, pictures, strict=True), start=1):
            explanation = explanation_of(predictor, item)
            outputs.write(output / picture, explanation.render())
            label = explanation.answer.label
            rows += [(item.name, label, *cell, picture) for cell in explanation.cells()]
            show(number, "")
    places = PLACE_COLUMNS[saved.assets["modality"]]
    outputs.write_csv(
        output / "importance.csv", ("name", "label", *places, "importance", "picture"), rows
    )
    notice(f"Wrote {len(items):,} pictures and importance.csv to {output}.")
