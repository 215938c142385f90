"""Scoring a file of captions against a file of references."""

from collections import Counter
from pathlib import Path

from common.core.csv_output import unescape_cell
from common.core.errors import UserError, first_few
from common.core.evaluation import Report
from common.core.storage import check_output, expand_home
from common.data.files import local_file, normalise_path
from common.data.opening import missing_path_message
from common.data.tables import find_column
from common.data.targets import caption_columns
from common.methods.captioning.layouts import captions_in, clip_name, read_rows
from common.methods.captioning.meaning import SentenceSimilarity
from common.methods.captioning.metrics import caption_metrics

CANDIDATE_COLUMNS = ("caption_predicted", "candidate", "prediction", "caption")


def score_files(candidates: Path, references: Path, sentence_model: str = "none") -> Report:
    hypotheses, expected = (
        _candidates(expand_home(candidates)),
        _references(expand_home(references)),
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


def check_candidates_file(path: Path, data: str) -> Path:
    """Call `check_output`, and also refuse to replace a table of references."""
    path = check_output(path, ".csv", [data])
    try:
        rows = read_rows(local_file(path, path.name))
    except UserError:
        return path
    if any(map(caption_columns, rows)):
        raise UserError(f"--output {path} holds reference captions. Choose another name.")
    return path


def _rows(path: Path) -> list[tuple[str, dict[str, str]]]:
    if not path.exists():
        raise UserError(missing_path_message(str(path)))
    if not (rows := read_rows(local_file(path, path.name))):
        raise UserError(f"{path} has no rows. Give a table with a row for each clip.")
    if not all(map(clip_name, rows)):
        raise UserError(f"{path} has a row without a file_name. Fill it in, or remove the row.")
    return [(normalise_path(unescape_cell(clip_name(row))), row) for row in rows]


def _candidates(path: Path) -> dict[str, str]:
    rows = _rows(path)
    if not (column := find_column(rows[0][1], CANDIDATE_COLUMNS)):
        raise UserError(f"{path} has no caption_predicted column. Give a file from `caption`.")
    if twice := [name for name, count in Counter(name for name, _ in rows).items() if count > 1]:
        raise UserError(
            f"{path} has several captions for {first_few(twice)}. Keep one for each clip."
        )
    return {name: unescape_cell(row.get(column, "")) for name, row in rows}


def _references(path: Path) -> dict[str, list[str]]:
    """Read references in columns, as Clotho has them, or in rows, as AudioCaps does."""
    references: dict[str, list[str]] = {}
    for name, row in _rows(path):
        if captions := captions_in(row, caption_columns(row)):
            references.setdefault(name, []).extend(captions)
    if not references:
        raise UserError(f"{path} has no references. Put them in columns caption_1, caption_2, ...")
    return references
