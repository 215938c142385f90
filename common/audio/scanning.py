"""Scanning a long sound block by block: first for where anything sounds, then for what."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import scipy

from common.audio.energy import FRAME, band_powers, is_above_silence
from common.audio.files import cut_stream, stream_audio
from common.audio.inputs import decode_sound
from common.core.errors import UserError
from common.data.cache.decoded import Decode
from common.data.examples import Example
from common.data.files.listing import File, Unreadable
from common.data.layout.segments import Segment, seconds_of
from common.encoding.modality import OUTLINE_POINTS, LongRecording, Scan

STRIDE, BRIDGED, LONGEST_PAUSE, SHORTEST_HEARD, BRIEF = 0.25, 0.25, 0.6, 0.3, 0.8
"""As fractions of a window. Sounds are heard together across a pause of `BRIDGED`, and those of one
class are one event across `LONGEST_PAUSE`."""
SOUND_MARGIN, SILENCE_PENALTY, UNMATCHED_MARGIN = 0.75, 1.35, 3.0
"""Of novelty. The last is for a model without `--match-length`, to which other lengths are new."""
CORE_POWER = 0.01
OVERHANG = 3 * FRAME
"""How far a sound's first or last window may reach into the silence beside it."""


@dataclass(frozen=True)
class SoundScanner:
    """Cuts what sounds in a recording into windows like a model's training examples."""

    decode: Decode
    rate: int
    window_seconds: float
    stride_seconds: float | None
    silence_db: float | None
    quietest_db: float | None
    """The level of the quietest class that training heard."""
    is_looped: bool
    """Whether the model has `--match-length`."""

    def recording(self, file: File, segments: Sequence[Segment] = ()) -> LongRecording:
        """Return a recording with its labelled segments. It is read only when it is scanned."""
        labelled = []
        for segment in segments:
            seconds = np.nan_to_num([seconds_of(segment.start), seconds_of(segment.end)])
            labelled.append((range(*(round(time * self.rate) for time in seconds)), segment.label))
        scan = partial(self._scan, file)
        return LongRecording(file.name, lambda sample: f"{sample / self.rate:.2f}", labelled, scan)

    def _scan(self, file: File) -> Scan:
        rate = self.rate
        window = max(FRAME, round(self.window_seconds * rate))
        stride = max(FRAME, round((self.stride_seconds or STRIDE * self.window_seconds) * rate))
        powers = band_powers(_blocks(file, rate))
        length = len(powers) * FRAME
        segments = _segments(
            is_above_silence(powers, self.silence_db, self.quietest_db), BRIDGED * window
        )
        runs = [_windows(segment, window, stride) for segment in segments]
        shortest = round(SHORTEST_HEARD * window)
        heard = [_widened(places, shortest, length) for run in runs for places in run]
        margin = SOUND_MARGIN if self.is_looped else UNMATCHED_MARGIN

        def ways(wave: np.ndarray) -> list[tuple[Example, float]]:
            """A brief sound's clips may be cut close, or filled up with silence. Try those too."""
            waves = [(wave, margin)]
            faint = len(wave) - len(core := _core(wave))
            if faint and (len(wave) != window or faint <= OVERHANG) and self.is_looped:
                waves.append((core, margin))
            if len(wave) < BRIEF * window:  # silence alone makes it look more familiar
                waves.append((np.pad(wave, (0, window - len(wave))), margin - SILENCE_PENALTY))
            decoded = ((decode_sound((w.clip(-1, 1), rate), 0, self.decode), m) for w, m in waves)
            return [(Example(file.name, {}, "", [mels], 0), margin) for mels, margin in decoded]

        examples = map(ways, cut_stream(_blocks(file, rate), heard))
        whole = powers.sum(1)
        peaks = np.maximum.reduceat(
            whole, np.arange(0, len(whole), 1 + len(whole) // OUTLINE_POINTS)
        )
        outline = 10 * np.log10(peaks.clip(min=1e-9))[:, None]
        return Scan(runs, examples, length, outline, round(LONGEST_PAUSE * window))


def _blocks(file: File, rate: int) -> Iterator[np.ndarray]:
    try:
        yield from stream_audio(Path(file.where) if file.is_on_disk else file.read(), rate)
    except Unreadable as error:
        raise BadRecording(file.where, f"{file.where} {error}.") from None


class BadRecording(UserError):
    """A recording cannot be decoded. `--skip-bad-files` goes on without it."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(problem)
        self.where = where


def _core(wave: np.ndarray) -> np.ndarray:
    """Return a wave without its faint ends, or all of it if those are short."""
    power = scipy.ndimage.uniform_filter1d(np.square(wave), 64)
    loud = np.flatnonzero(power >= CORE_POWER * power.max())
    core = wave[loud[0] : loud[-1] + 1]
    return core if FRAME <= len(core) < 0.95 * len(wave) else wave


def _segments(non_silent: np.ndarray, bridged: float) -> list[range]:
    """Return the samples of each run of sounding frames, across short pauses."""
    places = np.flatnonzero(non_silent) * FRAME
    runs = np.split(places, np.flatnonzero(np.diff(places) > FRAME + bridged) + 1)
    return [range(run[0], run[-1] + FRAME) for run in runs if len(run)]


def _windows(segment: range, size: int, stride: int) -> list[range]:
    """Cover a segment exactly. One that is hardly longer than a window is heard at once."""
    if len(segment) <= size + max(stride // 2, 4 * FRAME):
        return [segment]
    count = 1 + math.ceil((len(segment) - size) / stride)
    starts = np.linspace(segment.start, segment.stop - size, count).astype(int).tolist()
    return [range(start, start + size) for start in starts]


def _widened(places: range, least: int, length: int) -> range:
    spare = max(0, least - len(places)) // 2
    return range(max(0, places.start - spare), min(length, places.stop + spare))
