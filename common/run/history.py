"""`metrics.jsonl`, and the curves drawn from it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from common.core.samples import Sample
from common.core.storage import json_numbers, replacing, write_file, writing
from common.run import curves


class History:
    """The log of metrics. Opening it drops what a killed run logged after its checkpoint."""

    def __init__(self, run: Path, last_step: int) -> None:
        self.run, self.path = run, run / "metrics.jsonl"
        self._curves = curves.Curves()
        self._untrained: Mapping[str, Any] = {}
        with replacing(self.path) as partial, partial.open("wb") as file:
            for line, row in _lines(self.path):
                if last_step and row["step"] <= last_step:
                    file.write(line.rstrip() + b"\n")
                    self._note(row)
            file.flush()
            os.fsync(file.fileno())

    def _note(self, row: Mapping[str, Any]) -> None:
        self._curves.add(row)
        if row["step"] == 0 and not self._untrained:
            self._untrained = row

    def append(self, row: Mapping[str, float]) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(json.dumps(json_numbers(row)) + "\n")
        self._note(json_numbers(row))

    def sync(self) -> None:
        """Flush the rows to the disk, so that a checkpoint is never ahead of them."""
        with writing(self.path), self.path.open("a") as file:
            os.fsync(file.fileno())

    def untrained(self) -> dict[str, float]:
        """Return what was measured before the first step, if anything."""
        row = self._untrained
        return {name: value for name, value in row.items() if "/" in name and value is not None}

    def draw(self, overview: Callable[[], Sample] | None = None) -> None:
        """Draw a panel for each metric, with training and validation together, or the overview."""
        if panels := self._curves.by_split():
            picture = overview().render() if overview else curves.draw(panels)
            write_file(self.run / "samples" / "curves.png", picture)


def read_history(path: Path) -> list[dict[str, Any]]:
    """Read the whole rows of a file whose last line may be torn."""
    return list(each_row(path))


def each_row(path: Path) -> Iterator[dict[str, Any]]:
    return (row for _, row in _lines(path))


def _lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            yield line, row
