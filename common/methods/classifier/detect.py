"""The command `detect`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from common.audio.scanning import BadRecording
from common.core.console import notice
from common.core.csv_output import escape_cell
from common.core.errors import UserError
from common.core.outputs import Outputs
from common.data.reading import Reading
from common.data.sources.rows_by_split import each_source
from common.embedding.commands import Stride, WindowSize
from common.encoding.modality import LongRecording
from common.methods.classifier.events import Detected, Timeline, coverage, detected, long_recordings
from common.methods.classifier.inference import ClassifierPredictor
from common.methods.classifier.options import (
    DataPaths,
    Force,
    IdColumn,
    InputKey,
    TimeColumn,
)
from common.methods.classifier.result_tables import EVENT_HEADER, event_rows
from common.methods.classifier.settings import InputSettings
from common.models.exported import Exported

AUDACITY_ENDING = ".txt"
RAVEN_ENDING = ".Table.1.selections.txt"
RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)",
    "High Freq (Hz)", "Annotation",
)  # fmt: skip


def detect(
    saved: Exported[InputSettings],
    reading: Reading,
    outputs: Outputs,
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
        Option(
            max=0, help="Skip what is quieter. By default, noise below all that training heard."
        ),
    ] = None,
    input_key: InputKey = None,
    id_column: IdColumn = None,
    time_column: TimeColumn = None,
    window: WindowSize = None,
    stride: Stride = None,
    force: Force = False,
) -> None:
    """Write the events of long sounds or logger files with their times, and draw a timeline."""
    predictor = ClassifierPredictor(saved)
    is_sound = predictor.modality.is_sound
    if not predictor.modality.has_events or predictor.scheme.mode == "regression":
        raise UserError("detect needs a model of sounds or series, and no numbers. Use predict.")
    if not is_sound and (audacity or raven or silence_db is not None):
        raise UserError("--audacity, --raven and --silence-db are for sounds. Leave them out.")
    output = outputs.file(output, ".csv")
    picture = outputs.claim(output.with_suffix(".png"))
    audacity = audacity and outputs.folder(audacity, "--audacity", data=data)
    raven = raven and outputs.folder(raven, "--raven", data=data)
    cutting = dict(id_column=id_column, time_column=time_column, window=window, stride=stride)
    options = predictor.reader_options(reading, input_key=input_key, **cutting)
    recordings = [
        replace(recording, name=prefix + recording.name)
        for source, prefix in each_source(data)
        for recording in long_recordings(predictor, source, options, silence_db, force)
    ]
    reading.refuse_unused_options()
    for folder, ending in ((audacity, AUDACITY_ENDING), (raven, RAVEN_ENDING)):
        for name in [recording.name for recording in recordings]:
            if folder:
                outputs.claim(_track_path(folder, name, ending), name, is_editable=True)

    found = _detect_each(predictor, recordings, reading)
    rows = [row for one in found for row in event_rows(one)]
    outputs.write_csv(output, EVENT_HEADER, rows)
    outputs.write(picture, Timeline(found, "dB" if is_sound else "").render())
    highest_hertz = 8000 * saved.assets.get("slow_down", 1)
    for detection in found:
        if audacity:
            labels = [(*detection.times(event), event.label) for event in detection.events]
            outputs.write(_track_path(audacity, detection.name, AUDACITY_ENDING), _tabbed(labels))
        if raven:
            selections = [
                (number, "Spectrogram 1", 1, *detection.times(event), 0, highest_hertz, event.label)
                for number, event in enumerate(detection.events, start=1)
            ]
            text = _tabbed([RAVEN_COLUMNS, *selections])
            outputs.write(_track_path(raven, detection.name, RAVEN_ENDING), text)
    notice(
        f"Wrote {len(rows):,} events to {output}, and a timeline to {picture}. {coverage(found)}"
    )


def _detect_each(
    predictor: ClassifierPredictor, recordings: Sequence[LongRecording], reading: Reading
) -> list[Detected]:
    """Scan the recordings. A bad one stops the command, unless `--skip-bad-files` is given."""
    found = []
    bad = {}
    for recording in recordings:
        try:
            found.append(detected(predictor, recording))
        except BadRecording as error:
            reading.set_aside({error.where: str(error)}, has_others=True)
            bad[error.where] = str(error)
    reading.set_aside({} if found else bad, has_others=False)
    return found


def _track_path(folder: Path, recording: str, ending: str) -> Path:
    """Name a track after its recording, without what would lead elsewhere or cannot be written."""
    forbidden = r'[<>:"|?*\\\x00-\x1f]|^\.+$'
    path = folder.joinpath(*(re.sub(forbidden, "_", part) for part in recording.split("/") if part))
    return path.with_name(path.stem + ending)


def _tabbed(rows: Sequence[Sequence[object]]) -> str:
    lines = ("\t".join(" ".join(escape_cell(cell).split()) for cell in row) for row in rows)
    return "".join(f"{line}\n" for line in lines)
