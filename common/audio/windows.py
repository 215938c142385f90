"""Cutting a long recording's spectrogram into windows of so many seconds."""

from dataclasses import dataclass
from typing import Any

from common.core.errors import UserError

EDGE_FRAMES = 2


@dataclass(frozen=True)
class SoundWindow:
    """A window of a long sound: its frames, and its times as text."""

    frames: range
    start: str
    end: str
    """In seconds, as they are written."""


def check_windows(window: float | None, stride: float | None) -> None:
    """Refuse a `--window` and a `--stride` that do not go together."""
    if stride is not None and window is None:
        raise UserError("--stride needs a --window.")
    if 0 in (window, stride):
        raise UserError("--window and --stride must be greater than 0.")


def sound_windows(
    frames: int, frames_per_second: float, seconds: float, stride_seconds: float | None
) -> list[SoundWindow]:
    """Return windows up to the recording's end. The last may be shorter, but not a mere sliver."""
    size, stride = (
        max(1, round(s * frames_per_second)) for s in (seconds, stride_seconds or seconds)
    )
    starts = list(range(0, max(1, frames - size + 1), stride))
    is_left_over = frames - (starts[-1] + max(size, stride)) > max(1, size // 10)
    if is_left_over:
        starts.append(starts[-1] + stride)
    runs = [range(start, min(frames, start + size)) for start in starts]
    return [
        SoundWindow(run, *(f"{i / frames_per_second:.2f}" for i in (run.start, run.stop)))
        for run in runs
    ]


def even_parts(frames: int, limit: int) -> list[range]:
    """Cut into as few parts of about the same length as have at most `most` frames each."""
    count = max(1, -(-frames // max(1, limit)))
    return [range(frames * i // count, frames * (i + 1) // count) for i in range(count)]


def looping(frames: Any, window: int, shortest: int, maximum: Any = max) -> tuple[Any, Any]:
    """Return how many frames to drop at each end of a sound, and the length to loop it to.

    Its last window then has `shortest` frames. Its ends go since they click where it was cut, which
    a window of a longer sound does not. An export gives a symbolic length, and torch's `maximum`.
    """
    edge = EDGE_FRAMES - maximum(0, EDGE_FRAMES - frames // 8)
    return edge, frames + maximum(0, shortest - 1 - (frames - 1) % window)
