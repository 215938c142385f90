"""Tasks for Label Studio, with a model's guesses as their predictions."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from typer import Option

from common.core.errors import UserError
from common.core.outputs import Outputs
from common.data.examples import Example
from common.encoding.modality import Modality

LabelStudioFile = Annotated[
    Path | None, Option(help="A .json file of tasks with the guesses, to import in Label Studio.")
]


def tasks_file(path: Path | None, outputs: Outputs) -> Path | None:
    """Claim the file of `--label-studio`, if it is asked for."""
    return path and outputs.file(path, ".json", "--label-studio")


def check_has_files(modality: Modality) -> None:
    """Refuse data whose examples Label Studio cannot open."""
    if not modality.names_are_files:
        raise UserError("--label-studio is for pictures and sounds. Leave it out.")


def tasks_of(
    modality: Modality,
    examples: Sequence[Example],
    guesses: Sequence[str],
    confidences: Sequence[float | str],
) -> bytes:
    """Return the tasks. Label Studio serves their files from `--data`, as its document root."""
    key = "audio" if modality.is_sound else "image"
    tasks = []
    for example, guess, confidence in zip(examples, guesses, confidences, strict=True):
        url = "/data/local-files/?d=" + quote(example.name, errors="surrogateescape")
        kind = "labels" if example.window else "choices"
        value: dict[str, object] = {kind: guess.split(";")}
        if window := example.window:
            value |= {"start": float(window.start), "end": float(window.end)}
        result = {"from_name": "label", "to_name": key, "type": kind, "value": value}
        prediction = {"model_version": "lockstep", "score": confidence, "result": [result]}
        tasks.append({"data": {key: url}, "predictions": [prediction] if guess else []})
    return json.dumps(tasks, indent=1).encode()
