"""Windows of long recordings in a gallery: storing their times, and one hit for each event."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from common.data.reader_options import Window

NO_HIT = -1
CANDIDATES = 8
"""So many windows are looked at for each hit, since its neighbours in time rank next to it."""
WHOLE = Window("", range(0), "", "")


def distinct_hits(
    search: Callable[[int], tuple[Tensor, Tensor]], windows: Sequence[Window | None], top: int
) -> tuple[Tensor, Tensor]:
    """Return the scores and indices of `search(top)`, without windows that overlap a better hit.

    That is non-maximum suppression. A row with too few hits ends with `NO_HIT`.
    """
    if not any(windows):
        return search(top)
    scores, found = search(CANDIDATES * top)
    for row in found:
        kept: list[Window] = []
        for rank, window in enumerate(windows[index] for index in row.tolist()):
            if window and any(map(window.overlaps, kept)):
                row[rank] = NO_HIT
            elif window:
                kept.append(window)
    order = torch.argsort((found == NO_HIT).int(), stable=True)[:, :top]
    return scores.gather(1, order), found.gather(1, order)


def window_arrays(windows: Sequence[Window | None]) -> dict[str, np.ndarray]:
    """Return the arrays by which an .npz gives each row's place, if any row is a window."""
    if not any(windows):
        return {}
    filled = [window or WHOLE for window in windows]
    return {
        "recordings": np.array([window.recording for window in filled]),
        "places": np.array([(window.places.start, window.places.stop) for window in filled]),
        "starts": np.array([window.start for window in filled]),
        "ends": np.array([window.end for window in filled]),
    }


def stored_windows(arrays: Mapping[str, np.ndarray], count: int) -> list[Window | None]:
    """Read what `window_arrays` gave for `count` rows."""
    if "places" not in arrays:
        return [None] * count
    columns = (arrays[name].tolist() for name in ("recordings", "places", "starts", "ends"))
    return [
        Window(recording, range(*places), start, end) if recording else None
        for recording, places, start, end in zip(*columns, strict=True)
    ]
