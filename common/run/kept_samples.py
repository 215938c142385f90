"""Keeping the samples of a long run to a number that does not grow."""

import re
import shutil
from pathlib import Path

MOST_KEPT, NEWEST_KEPT = 50, 10


def thin_samples(run: Path, step: int, best_step: int | None) -> None:
    """Remove the samples that leave the smallest gap. The first, the best and the newest stay."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "samples").iterdir())
    steps = sorted(own for name in names if name and (own := int(name[1])) <= step)
    if len(steps) <= MOST_KEPT:
        return
    places = [at for at in range(1, len(steps) - NEWEST_KEPT) if steps[at] != best_step]
    spare = min(places, key=lambda at: steps[at + 1] - steps[at - 1])
    shutil.rmtree(run / "samples" / f"step-{steps[spare]:08d}", ignore_errors=True)
