"""Scanning a long sound block by block: first for where anything sounds, then for what."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.ndimage import uniform_filter1d

from common.audio.band import BAND_HERTZ
from common.audio.files import AUDIO, stream_audio
from common.audio.inputs import decode_sound
from common.audio.silence import FRAME, band_powers, is_sounding
from common.core.errors import UserError
from common.data.files.listing import File, Unreadable
from common.data.layout.stretches import Stretch, seconds_of
from common.data.sources.rows_by_split import all_rows, read_source
from common.methods.classifier.data.items import Item
from common.methods.classifier.events.recordings import (
    OUTLINE_POINTS,
    LongRecording,
    Scan,
    labelled_events,
)
from common.methods.classifier.modalities.audio import AudioModality
from common.methods.classifier.predictor import ClassifierPredictor
from common.series.io.hints import Hints, row_stretches

STRIDE, BRIDGED, LONGEST_PAUSE, SHORTEST_HEARD, BRIEF = 0.25, 0.25, 0.6, 0.3, 0.8
"""As fractions of a window. Sounds are heard together across a pause of `BRIDGED`, and those of one
class are one event across `LONGEST_PAUSE`."""
SOUND_MARGIN, SILENCE_PENALTY, UNMATCHED_MARGIN = 0.75, 1.35, 3.0
"""Of novelty. The last is for a model without `--match-length`, to which other lengths are new."""
CORE_POWER = 0.01


def sound_recordings(
    predictor: ClassifierPredictor, source: str, hints: Hints, silence_db: float | None
) -> Iterator[LongRecording]:
    target = replace(hints.target, takes_stretches=True)
    rows = all_rows(read_source(source, AUDIO, hints.reading, target))
    rows = sorted(rows, key=lambda row: row.place)
    for row, stretches in zip(rows, row_stretches(rows, hints), strict=True):
        recording = sound_recording(predictor, row.file, hints, stretches, silence_db)
        yield replace(recording, name=row.listed_name)


def usual_seconds(predictor: ClassifierPredictor) -> float:
    longest = predictor.config.crop_seconds
    return min(longest, predictor.assets.get("usual_seconds", longest))


def sound_recording(
    predictor: ClassifierPredictor,
    file: File,
    hints: Hints,
    stretches: Sequence[Stretch] = (),
    silence_db: float | None = None,
) -> LongRecording:
    modality, labelled = predictor.modality, []
    assert isinstance(modality, AudioModality)
    rate, seconds = 2 * BAND_HERTZ * modality.slow_down, hints.window or usual_seconds(predictor)
    window = max(FRAME, round(seconds * rate))
    stride = max(FRAME, round((hints.stride or STRIDE * seconds) * rate))
    for own in stretches:
        start, end = (round(np.nan_to_num(seconds_of(t)) * rate) for t in (own.start, own.end))
        labelled += labelled_events(predictor, range(start, end), own.label)
    scan = partial(_scan, modality, file, rate, window, stride, silence_db)
    return LongRecording(file.name, lambda at: f"{at / rate:.2f}", labelled, scan)


def _blocks(file: File, rate: int) -> Iterator[np.ndarray]:
    try:
        yield from stream_audio(Path(file.where) if file.is_on_disk else file.read(), rate)
    except Unreadable as error:
        raise BadRecording(file.where, f"{file.where} {error}.") from None


class BadRecording(UserError):
    def __init__(self, where: str, problem: str) -> None:
        super().__init__(problem)
        self.where = where


def _scan(
    modality: AudioModality,
    file: File,
    rate: int,
    window: int,
    stride: int,
    silence_db: float | None,
) -> Scan:
    powers = band_powers(_blocks(file, rate))
    length, stretches = (
        len(powers) * FRAME,
        _stretches(
            is_sounding(powers, silence_db, modality.assets.get("quietest_db")), BRIDGED * window
        ),
    )
    runs = [_windows(stretch, window, stride) for stretch in stretches]
    is_looped = "shortest_frames" in modality.assets
    shortest = round(SHORTEST_HEARD * window)
    heard = [_widened(own, shortest, length) for run in runs for own in run]
    margin = SOUND_MARGIN if is_looped else UNMATCHED_MARGIN

    def ways(wave: np.ndarray) -> list[tuple[Item, float]]:
        """A brief sound's clips may be cut close, or filled up with silence. Try those too."""
        waves = [(wave, margin)]
        if len(core := _core(wave)) < len(wave) != window and is_looped:
            waves.append((core, margin))
        if len(wave) < BRIEF * window:  # silence alone makes it look more familiar
            waves.append((np.pad(wave, (0, window - len(wave))), margin - SILENCE_PENALTY))
        decoded = ((decode_sound((w.clip(-1, 1), rate), 0, modality.decode), m) for w, m in waves)
        return [(Item(file.name, {}, "", [mels], 0), margin) for mels, margin in decoded]

    examples = map(ways, _cut(_blocks(file, rate), heard))
    whole = powers.sum(1)
    peaks = np.maximum.reduceat(whole, np.arange(0, len(whole), 1 + len(whole) // OUTLINE_POINTS))
    outline = 10 * np.log10(peaks.clip(min=1e-9))[:, None]
    return Scan(runs, examples, length, outline, round(LONGEST_PAUSE * window))


def _core(wave: np.ndarray) -> np.ndarray:
    """Return a wave without its faint ends, or all of it if those are short."""
    power = uniform_filter1d(np.square(wave), 64)
    loud = np.flatnonzero(power >= CORE_POWER * power.max())
    core = wave[loud[0] : loud[-1] + 1]
    return core if FRAME <= len(core) < 0.95 * len(wave) else wave


def _stretches(sounding: np.ndarray, bridged: float) -> list[range]:
    """Return the samples of each run of sounding frames, across short pauses."""
    places = np.flatnonzero(sounding) * FRAME
    runs = np.split(places, np.flatnonzero(np.diff(places) > FRAME + bridged) + 1)
    return [range(run[0], run[-1] + FRAME) for run in runs if len(run)]


def _windows(stretch: range, size: int, stride: int) -> list[range]:
    """Cover a stretch exactly. One that is hardly longer than a window is heard at once."""
    if len(stretch) <= size + max(stride // 2, 4 * FRAME):
        return [stretch]
    count = 1 + math.ceil((len(stretch) - size) / stride)
    starts = np.linspace(stretch.start, stretch.stop - size, count).astype(int).tolist()
    return [range(start, start + size) for start in starts]


def _widened(places: range, least: int, length: int) -> range:
    spare = max(0, least - len(places)) // 2
    return range(max(0, places.start - spare), min(length, places.stop + spare))


def _cut(blocks: Iterator[np.ndarray], wanted: Sequence[range]) -> Iterator[np.ndarray]:
    """Yield these samples, which start in order, and hold little more than one of them."""
    held, first = np.zeros(0, np.float32), 0
    for places in wanted:
        while first + len(held) < places.stop:
            spent = int(np.clip(places.start - first, 0, len(held)))
            held, first = np.concatenate([held[spent:], next(blocks)]), first + spent
        yield held[max(0, places.start - first) : places.stop - first]
