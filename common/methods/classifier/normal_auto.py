"""What `auto` chooses for `--labels normal`: the encoder, a picture's frame, and any windows."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from common.audio.files import AUDIO, stream_audio
from common.audio.settings import small_if_asked
from common.core.console import quietly
from common.core.errors import UserError
from common.data.examples import ExampleSet
from common.data.files.listing import File, Unreadable
from common.data.reading import Reading, training_reading
from common.data.sources.rows_by_split import training_rows
from common.data.stream.examples import sample_files
from common.encoding.modality import LONG_RECORDING
from common.methods.classifier.options import make_reader_options
from common.methods.classifier.settings import InputSettings
from common.modalities import modality_name, open_modality
from common.models.pretrained import require
from common.settings.config import Choice
from common.vision import auto as vision
from common.vision.backbones import load_pretrained
from common.vision.files import IMAGES

SIDES = {"quick": 224, "standard": 336, "best": 448}
"""A frame has the area of such a square, and the pictures' own proportions."""
ENOUGH_RECORDINGS = 20
"""Fewer are cut into windows."""
SHORTEST_WINDOW, LONGEST_WINDOW = 16, 128
LONGEST_SERIES = 10_000
LONGEST_WINDOW_SECONDS = 5
LONGEST_SOUND_SECONDS = 30
SOUNDS_MEASURED = 8
MEASURING_RATE = 8000


def choose_for_normal(config: InputSettings, given: Collection[str]) -> Choice:
    """Look at the data, and pick what suits learning from normal examples alone."""
    for_kind = {"series": _for_series, "audio": _for_sounds, "images": _for_images}
    return for_kind[modality_name(config)](config, given, training_reading(config))


def _for_images(config: InputSettings, given: Collection[str], reading: Reading) -> Choice:
    if "backbone" in given:
        return Choice({}, f"normal pictures are compared by the patches of {config.backbone}.")
    rows = training_rows(config, IMAGES, reading, make_reader_options(config, reading).target)
    images = vision.image_statistics([row.file for row in rows])
    backbone = vision.default_backbone(config)
    require(
        lambda: load_pretrained(backbone, vision.SIZES[0] if backbone in vision.DINOV2 else None)
    )
    settings: dict[str, Any] = {"backbone": backbone}
    if not {"image_size", "image_width"} & set(given):
        side = min(
            SIDES[config.effort], vision.ENLARGEMENT * math.sqrt(images.side * images.longer_side)
        )
        side = max(side, vision.SIZES[0])
        height, width = (
            vision.PATCH * max(2, round(side * images.aspect**power / vision.PATCH))
            for power in (-0.5, 0.5)
        )
        settings |= {"image_size": height} | ({"image_width": width} if width != height else {})
    return Choice(settings, f"normal pictures are compared by the patches of {backbone}.")


def _for_series(config: InputSettings, given: Collection[str], reading: Reading) -> Choice:
    settings = config.defaults_for("series")
    reason = "normal series are compared by their fixed features"
    if config.window or not config.data:
        return Choice(settings, f"{reason}.")
    rows = sum(lengths := _lengths(config, reading))
    window = int(np.clip(round(math.sqrt(rows)), SHORTEST_WINDOW, LONGEST_WINDOW))
    is_few = len(lengths) < ENOUGH_RECORDINGS or np.median(lengths) > LONGEST_SERIES
    if not (lengths and is_few and np.median(lengths) >= LONG_RECORDING * window):
        return Choice(settings, f"{reason}.")
    settings |= {"window": window, "stride": window // 4}
    return Choice(settings, f"{reason}, in windows of {window} rows.")


def _lengths(config: InputSettings, reading: Reading) -> list[int]:
    """Return about how many rows each recording has, or nothing if none can be cut.

    Any table can be cut, so one with a whole series in each row is looked for first.
    """
    lengths = [len(example.values) for example in _look_at(config, reading)]
    if len(lengths) >= ENOUGH_RECORDINGS and min(lengths) == max(lengths) >= SHORTEST_WINDOW:
        return lengths
    windows = _look_at(config.model_copy(update={"window": SHORTEST_WINDOW}), reading).windows
    return list({window.recording: window.places.stop for window in windows if window}.values())


def _look_at(config: InputSettings, reading: Reading) -> ExampleSet:
    options = make_reader_options(config, reading.for_a_look())
    examples = ExampleSet()
    with quietly(), suppress(UserError):  # training reports it
        for source in config.data_sources:
            examples += open_modality(config).read(source, options).get("train", [])
    return examples


def _for_sounds(config: InputSettings, given: Collection[str], reading: Reading) -> Choice:
    settings: dict[str, Any] = {}
    if not config.pretrained_part:
        settings["encoder"] = config.defaults_for("sounds")["encoder"]
        small_if_asked(None, given, (), settings["encoder"])
    encoder = config.pretrained_part or settings["encoder"]
    reason = f"normal sounds are compared by several layers of {encoder}"
    if config.window:
        return Choice(settings, f"{reason}.")
    rows = training_rows(config, AUDIO, reading, make_reader_options(config, reading).target)
    files = sample_files([row.file for row in rows], SOUNDS_MEASURED)
    seconds = float(np.median(list(map(_seconds, files))))
    window = int(np.clip(len(rows) * seconds / (2 * ENOUGH_RECORDINGS), 1, LONGEST_WINDOW_SECONDS))
    is_few = len(rows) < ENOUGH_RECORDINGS or seconds > LONGEST_SOUND_SECONDS
    if not (is_few and seconds >= 2 * LONG_RECORDING * window):
        return Choice(settings, f"{reason}.")
    return Choice(settings | {"window": window}, f"{reason}, in windows of {window} s.")


def _seconds(file: File) -> float:
    with suppress(Unreadable):  # training reports it
        return sum(map(len, stream_audio(file.read(), MEASURING_RATE))) / MEASURING_RATE
    return 0.0
