"""The captioner's commands: `caption`, `score` and `evaluate`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from common.audio.windows import check_windows
from common.core.console import notice
from common.core.devices import default_device
from common.core.errors import UserError, first_few
from common.core.evaluation import Report, print_metrics
from common.core.outputs import Outputs
from common.core.samples import write_samples
from common.core.storage import expand_home
from common.data.cells import find_column
from common.data.files.listing import local_file, normalise_path
from common.data.layout.captions import captions_in
from common.data.layout.targets import caption_columns
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS, file_columns
from common.data.sources.opening import missing_path_message
from common.data.sources.rows_by_split import choose_split, each_source
from common.data.tables.formats import read_any_table
from common.methods.captioning.data import Clips
from common.methods.captioning.inference import CaptionPredictor
from common.methods.captioning.inputs import CLIPS_PLAYED
from common.methods.captioning.metrics import SENTENCE_MODEL, SentenceSimilarity, caption_metrics
from common.models.exported import Exported
from common.models.trained_on import not_trained_on

# Scoring a file of captions against a file of references.

CLIP_COLUMNS = (*FILE_COLUMNS, "fname", "audio", "audio_path", "youtube_id")
CANDIDATE_COLUMNS = ("caption_predicted", "candidate", "prediction", "caption")


def score_files(
    candidates: Path, references: Path, reading: Reading, sentence_model: str = "none"
) -> Report:
    """Score a file of captions against a file of references."""
    hypotheses = _candidates(expand_home(candidates), reading)
    expected = _references(expand_home(references), reading)
    problems = [
        f"{path} has no caption for {len(absent):,} clips: {first_few(absent, 20)}."
        for path, captions, other in (
            (candidates, hypotheses, expected),
            (references, expected, hypotheses),
        )
        if (absent := [name for name in other if name not in captions])
    ]
    if problems:
        raise UserError(f"{' '.join(problems)} Both files must list the same clips.")
    texts = list(hypotheses.values()), [expected[name] for name in hypotheses]
    return Report(
        caption_metrics(*texts)
        | SentenceSimilarity(sentence_model).metrics(*texts, default_device())
    )


def _table(path: Path, reading: Reading) -> list[dict[str, str]]:
    table = read_any_table(local_file(path, path.name), reading.options, lambda _: False)
    if table.guess:
        notice(table.guess)
    return table.rows


def _rows(path: Path, reading: Reading) -> list[tuple[str, dict[str, str]]]:
    """Return each row with the name of its clip."""
    if not path.exists():
        raise UserError(missing_path_message(str(path)))
    if not (rows := _table(path, reading)):
        raise UserError(f"{path} has no rows. Give a table with a row for each clip.")
    if not (column := find_column(rows[0], file_columns(reading, CLIP_COLUMNS))):
        raise UserError(
            f"{path} has no header with a file_name column. Add one, or give --file-column."
        )
    if not all(row.get(column) for row in rows):
        raise UserError(f"{path} has a row without a file_name. Fill it in, or remove the row.")
    return [(normalise_path(row[column]), row) for row in rows]


def _candidates(path: Path, reading: Reading) -> dict[str, str]:
    rows = _rows(path, reading)
    if not (column := find_column(rows[0][1], CANDIDATE_COLUMNS)):
        raise UserError(f"{path} has no caption_predicted column. Give a file from `caption`.")
    if twice := [name for name, count in Counter(name for name, _ in rows).items() if count > 1]:
        raise UserError(
            f"{path} has several captions for {first_few(twice)}. Keep one for each clip."
        )
    return {name: row.get(column, "") for name, row in rows}


def _references(path: Path, reading: Reading) -> dict[str, list[str]]:
    """Read references in columns, as Clotho has them, or in rows, as AudioCaps does."""
    references: dict[str, list[str]] = {}
    for name, row in _rows(path, reading):
        if captions := captions_in(row, caption_columns(row)):
            references.setdefault(name, []).extend(captions)
    if not references:
        raise UserError(f"{path} has no references. Put them in columns caption_1, caption_2, ...")
    return references


# The captioner's commands: `caption`, `score` and `evaluate`.

SAMPLE_FILES = [
    "captions.csv",
    "pictures.png",
    *(f"clip-{n}.wav" for n in range(1, CLIPS_PLAYED + 1)),
]
DataPaths = Annotated[
    list[str],
    Option(help="A recording or picture, or a folder or zip of them. It may be repeated."),
]
DataPath = Annotated[
    str, Option(help="A recording or picture, or a folder or zip of them, as for training.")
]
Beams = Annotated[int | None, Option(min=1, help="The beam's width. 1 is greedy search.")]
NoRepeat = Annotated[int | None, Option(min=0, help="No run of so many tokens is said twice.")]
Seconds = Annotated[float | None, Option(min=0.1, help="A longer clip is captioned in parts.")]
WindowSeconds = Annotated[
    float | None, Option(min=0, help="Caption every segment of so many seconds.")
]
StrideSeconds = Annotated[float | None, Option(min=0, help="Seconds from one window to the next.")]
SentenceModel = Annotated[str, Option(help="The model behind sentence_similarity, or none.")]


def caption(
    saved: Exported[Any],
    reading: Reading,
    outputs: Outputs,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .csv file.")],
    beams: Beams = None,
    no_repeat: NoRepeat = None,
    max_seconds: Seconds = None,
    window: WindowSeconds = None,
    stride: StrideSeconds = None,
) -> None:
    """Write a caption for each file, in the form that DCASE asks for, or for each window."""
    check_windows(window, stride)
    sources = each_source(data)
    output = outputs.file(output, ".csv")
    changes = {"beams": beams, "no_repeat": no_repeat, "max_seconds": max_seconds}
    predictor = CaptionPredictor(saved, reading, **changes)
    clips = Clips(
        replace(clip, name=prefix + clip.name)
        for source, prefix in sources
        for clip in predictor.reader.each_once(source)
    )
    if window:
        clips = predictor.inputs.windows(clips, window, stride)
    reading.refuse_unused_options()
    header = ("file_name", "start", "end") if window else ("file_name",)
    rows = (
        (clip.name, clip.window.start, clip.window.end, text) if clip.window else (clip.name, text)
        for clip, text in zip(clips, predictor.captions_of(clips), strict=True)
    )
    outputs.write_csv(output, (*header, "caption_predicted"), rows)
    notice(f"Wrote {len(clips):,} captions to {output}.")


def score(
    reading: Reading,
    candidates: Annotated[Path, Option(help="A CSV with file_name and caption_predicted.")],
    references: Annotated[Path, Option(help="A CSV with file_name and caption_1, caption_2, ...")],
    sentence_model: SentenceModel = SENTENCE_MODEL,
) -> None:
    """Print BLEU-1 to 4, ROUGE-L, CIDEr-D and the similarity of meaning as JSON."""
    print_metrics(score_files(candidates, references, reading, sentence_model))


def evaluate(
    saved: Exported[Any],
    reading: Reading,
    outputs: Outputs,
    data: DataPath,
    caption_column: Annotated[str | None, Option(help="The captions' column.")] = None,
    beams: Beams = None,
    no_repeat: NoRepeat = None,
    max_seconds: Seconds = None,
    samples: Annotated[Path | None, Option(help="A folder for a table of captions.")] = None,
    sentence_model: SentenceModel = SENTENCE_MODEL,
) -> None:
    """Caption the data, and print the loss and the caption metrics as JSON."""
    samples = samples and outputs.folder(samples, "--samples", SAMPLE_FILES, [data])
    changes = {"beams": beams, "no_repeat": no_repeat, "max_seconds": max_seconds}
    caption_column = caption_column or reading.options.label_column
    predictor = CaptionPredictor(
        saved, reading, caption_column=caption_column, sentence_model=sentence_model, **changes
    )
    reader = predictor.reader
    clips = reader.captioned(choose_split(reader.find(data), "test", data), data)
    reading.refuse_unused_options()
    clips = clips.take(not_trained_on(saved, [clip.digest for clip in clips]))
    report = predictor.writer.evaluate(predictor.model, predictor.evaluator, clips)
    if samples:
        write_samples(samples, report.samples, outputs.write)
    print_metrics(report)


COMMANDS = caption, score, evaluate
