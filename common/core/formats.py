"""The format of the run folders and models that this release writes."""

from pathlib import Path
from typing import Any

from common.core.errors import UserError
from common.core.storage import read_json

FORMAT = 3


def read_known_format(file: Path, run: Path | str) -> dict[str, Any]:
    """Return a run.json or model.json of this format or an earlier one. Messages name `run`."""
    record = read_json(file)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise UserError(f"{run} holds something other than a Lockstep run. Choose another folder.")
    if record["format"] > FORMAT:
        raise UserError(
            f"{run} has format {record['format']}, newer than this Lockstep reads. Upgrade it."
        )
    return record
