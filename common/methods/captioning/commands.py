"""The captioner's commands: `caption`, `score` and `evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from common.audio.windows import check_windows
from common.core.console import notice
from common.core.evaluation import print_metrics
from common.core.outputs import Outputs
from common.core.samples import write_samples
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split, each_source
from common.methods.captioning.evaluation.meaning import SENTENCE_MODEL
from common.methods.captioning.evaluation.scoring import score_files
from common.methods.captioning.evaluation.writer import CLIPS_PLAYED
from common.methods.captioning.predictor import CaptionPredictor
from common.models.exported import Exported
from common.models.trained_on import not_trained_on

SAMPLE_FILES = ["captions.csv", *(f"clip-{n}.wav" for n in range(1, CLIPS_PLAYED + 1))]
DataPaths = Annotated[
    list[str], Option(help="A recording, or a folder or zip of them. It may be repeated.")
]
DataPath = Annotated[str, Option(help="A recording, or a folder or zip of them, as for training.")]
Beams = Annotated[int | None, Option(min=1, help="The beam's width. 1 is greedy search.")]
NoRepeat = Annotated[int | None, Option(min=0, help="No run of so many tokens is said twice.")]
Seconds = Annotated[float | None, Option(min=0.1, help="A longer clip is captioned in parts.")]
WindowSeconds = Annotated[
    float | None, Option(min=0, help="Caption every stretch of so many seconds.")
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
    """Write a caption for each recording, in the form that DCASE asks for, or for each window."""
    check_windows(window, stride)
    sources = each_source(data)
    output = outputs.file(output, ".csv")
    changes = {"beams": beams, "no_repeat": no_repeat, "max_seconds": max_seconds}
    predictor = CaptionPredictor(saved, reading, **changes)
    reader = predictor.reader
    clips = [
        replace(clip, name=prefix + clip.name)
        for source, prefix in sources
        for clip in (reader.windows(source, window, stride) if window else reader.each_once(source))
    ]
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
    """Caption the recordings, and print the loss and the caption metrics as JSON."""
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
