"""`metrics.jsonl`, and the curves drawn from it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.core.storage import json_numbers, write_file, writing
from common.run import curves


class History:
    """The log of metrics. Opening it drops what a killed run logged after its checkpoint."""

    def __init__(self, run: Path, last_step: int) -> None:
        self.run, self.path = run, run / "metrics.jsonl"
        rows = [row for row in read_rows(self.path) if last_step and row["step"] <= last_step]
        write_file(self.path, "".join(json.dumps(row) + "\n" for row in rows))

    def append(self, row: Mapping[str, float]) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(json_numbers(row)) + "\n")

    def sync(self) -> None:
        """Flush the rows to the disk, so that a checkpoint is never ahead of them."""
        with writing(self.path), self.path.open("a") as file:
            os.fsync(file.fileno())

    def untrained(self) -> dict[str, float]:
        """Return what was measured before the first step, if anything."""
        row = next((row for row in read_rows(self.path) if row["step"] == 0), {})
        return {name: value for name, value in row.items() if "/" in name and value is not None}

    def draw(self) -> None:
        """Draw a panel for each metric, with training and validation together."""
        if panels := curves.panels_by_split(read_rows(self.path)):
            write_file(self.run / "samples" / "curves.png", curves.draw(panels))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read the whole rows of a file whose last line may be torn."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows
