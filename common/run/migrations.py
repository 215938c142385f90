"""Reading the run.json and model.json of any format. No other module knows an earlier one.

A record is migrated in memory. It reaches the disk in the new format only when its run goes on.

Format 1 names no script. Its runs come in two kinds: those with `reading: 2` found labels and
splits by today's rules, and the others by fewer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.core.console import shell_word
from common.core.errors import UserError
from common.core.storage import read_json

FORMAT = 2
SIXTEEN_BITS = [0.0, 65535.0]
"""The pixel range of deep images, before it was measured."""


def read_record(file: Path, run: Path) -> dict[str, Any]:
    """Return a run.json or model.json in today's format. `run` is how messages name it."""
    record = read_json(file)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{run} holds something other than a Lockstep run. Choose another folder.")
    if record["format"] > FORMAT:
        raise UserError(
            f"{run} has format {record['format']}, newer than this Lockstep reads. Upgrade it."
        )
    if record["format"] == 1:
        migrate = _run_of_format_1 if file.name == "run.json" else _model_of_format_1
        record = migrate(record) | {"format": 2, "script": None}
    return record


def _run_of_format_1(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("finds_frozen", None)
    if record.pop("reading", 1) == 1:
        record |= {"keeps_all_samples": True, "pixel_range": SIXTEEN_BITS, "earlier_readers": True}
    return record


def _model_of_format_1(record: dict[str, Any]) -> dict[str, Any]:
    reads_images = record.get("recipe") in ("classifier", "moco", "retrieval")
    if reads_images and isinstance(record.get("assets"), dict):
        record["assets"].setdefault("pixel_range", SIXTEEN_BITS)
    return record


@contextmanager
def explaining_earlier_readers(record: dict[str, Any], run: Path) -> Iterator[None]:
    """Add a likely cause, and a way on, when a run cannot resume on data that it once read."""
    try:
        yield
    except UserError as error:
        if not record.get("earlier_readers"):
            raise
        raise UserError(
            f"{error}\nAn earlier Lockstep started this run, and found labels and splits by fewer "
            "rules. If the files are the same, they now read otherwise, as `inspect` shows. The "
            f"model still works. To go on from its weights, give --init-from {shell_word(run)} and "
            "another --output."
        ) from None
