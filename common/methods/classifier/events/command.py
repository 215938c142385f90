"""The command `detect`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from common.core.console import notice
from common.core.csv_output import escape_cell, write_csv
from common.core.errors import UserError
from common.core.storage import check_output_folder, write_file
from common.data.files.listing import check_result
from common.data.reading import Reading
from common.data.sources.rows_by_split import each_source
from common.methods.classifier.events.recordings import detected
from common.methods.classifier.events.scoring import long_recordings
from common.methods.classifier.events.sounds import BadRecording
from common.methods.classifier.events.timeline import Detected, Timeline
from common.methods.classifier.options import (
    DataPaths,
    Force,
    IdColumn,
    InputKey,
    Stride,
    TimeColumn,
    WindowSize,
)
from common.methods.classifier.predictor import ClassifierPredictor
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported

RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)",
    "High Freq (Hz)", "Annotation",
)  # fmt: skip


def detect(
    saved: Exported[InputSettings],
    reading: Reading,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .csv file. The timeline is a .png beside it.")],
    audacity: Annotated[
        Path | None, Option(help="A folder for each sound's labels for Audacity.")
    ] = None,
    raven: Annotated[
        Path | None, Option(help="A folder for each sound's selections for Raven.")
    ] = None,
    silence_db: Annotated[
        float | None,
        Option(max=0, help="Skip what is quieter. By default, the recording's own noise."),
    ] = None,
    input_key: InputKey = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
    force: Force = False,
) -> None:
    """Write the events of long sounds or logger files with their times, and draw a timeline."""
    output, is_sound = (
        check_result(output, ".csv", data, reading),
        saved.assets["modality"] == "audio",
    )
    if saved.assets["modality"] == "images" or saved.assets["labels"] == "regression":
        raise UserError("detect needs a model that knows classes of sounds or series. Use predict.")
    if not is_sound and (audacity or raven or silence_db is not None):
        raise UserError("--audacity, --raven and --silence-db are for sounds. Leave them out.")
    audacity, raven = (folder and check_output_folder(folder, data) for folder in (audacity, raven))
    predictor = ClassifierPredictor(saved)
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    hints, found, bad = predictor.hints(reading, input_key=input_key, **cutting), [], {}
    for source, prefix in each_source(data):
        for recording in long_recordings(predictor, source, hints, silence_db, force):
            try:
                found.append(replace(detected(predictor, recording), name=prefix + recording.name))
            except BadRecording as error:
                reading.set_aside({error.where: str(error)}, has_others=True)
                bad[error.where] = str(error)
    reading.set_aside({} if found else bad, has_others=False)
    reading.refuse_unused_options()
    rows = [(own.name, *own.times(e), e.label, e.confidence) for own in found for e in own.events]
    write_csv(output, ("name", "start", "end", "label", "confidence"), rows)
    write_file(output.with_suffix(".png"), Timeline(found, "dB" if is_sound else "").render())
    for own in found:
        if audacity:
            _write_track(audacity, own, ".txt", [(*own.times(e), e.label) for e in own.events])
        if raven:
            highest = 8000 * saved.assets.get("slow_down", 1)
            numbered = enumerate(own.events, start=1)
            selections = [
                (n, "Spectrogram 1", 1, *own.times(e), 0, highest, e.label) for n, e in numbered
            ]
            _write_track(raven, own, ".Table.1.selections.txt", [RAVEN_COLUMNS, *selections])
    notice(
        f"Wrote {len(rows):,} events to {output}, and a timeline to {output.with_suffix('.png')}."
    )


def _write_track(
    folder: Path, recording: Detected, ending: str, rows: Sequence[Sequence[object]]
) -> None:
    """Write cells with tabs between them, under the recording's own name."""
    parts = [re.sub(r"[^\w .()-]|^\.+$", "_", part) for part in recording.name.split("/") if part]
    path = folder.joinpath(*parts)
    lines = ("\t".join(" ".join(escape_cell(cell).split()) for cell in row) for row in rows)
    write_file(path.with_name(path.stem + ending), "".join(f"{line}\n" for line in lines))
