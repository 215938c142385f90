"""Scoring a file of captions against a file of references."""

from collections import Counter
from pathlib import Path

from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.evaluation import Report
from common.core.storage import expand_home
from common.data.cells import find_column
from common.data.files.listing import local_file, normalise_path
from common.data.layout.targets import caption_columns
from common.data.reading import Reading
from common.data.rows import FILE_COLUMNS, file_columns
from common.data.sources.opening import missing_path_message
from common.data.tables.formats import read_any_table
from common.methods.captioning.data.layouts import captions_in
from common.methods.captioning.evaluation.meaning import SentenceSimilarity
from common.methods.captioning.evaluation.metrics import caption_metrics

CLIP_COLUMNS = (*FILE_COLUMNS, "fname", "audio", "audio_path", "youtube_id")
CANDIDATE_COLUMNS = ("caption_predicted", "candidate", "prediction", "caption")


def score_files(
    candidates: Path, references: Path, reading: Reading, sentence_model: str = "none"
) -> Report:
    hypotheses, expected = (
        _candidates(expand_home(candidates), reading),
        _references(expand_home(references), reading),
    )
    problems = [
        f"{path} has no caption for {len(absent):,} clips: {first_few(absent, 20)}."
        for path, own, other in (
            (candidates, hypotheses, expected),
            (references, expected, hypotheses),
        )
        if (absent := [name for name in other if name not in own])
    ]
    if problems:
        raise UserError(f"{' '.join(problems)} Both files must list the same clips.")
    texts = list(hypotheses.values()), [expected[name] for name in hypotheses]
    return Report(caption_metrics(*texts) | SentenceSimilarity(sentence_model).metrics(*texts))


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
