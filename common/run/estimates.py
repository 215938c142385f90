"""intervals.json: each split's headline figure with its interval, and its examples' scores."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from common.core.headline import Estimate
from common.core.storage import write_file

FILE = "intervals.json"


def write_estimates(run: Path, estimates: Mapping[str, Estimate]) -> None:
    """Write the file, or remove one that belongs to earlier weights."""
    if estimates:
        write_file(run / FILE, json.dumps({split: vars(e) for split, e in estimates.items()}))
    else:
        (run / FILE).unlink(missing_ok=True)


def read_estimates(run: Path) -> dict[str, Estimate]:
    """Return a run's estimates by split. An earlier release's run has none."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        return {split: Estimate(**e) for split, e in json.loads((run / FILE).read_bytes()).items()}
    return {}
