"""Bringing pictures to one range of values: a set's files, and what a program gives."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from common.core.errors import UserError, WrongInput
from common.data.cache.decoded import Decode
from common.data.files.listing import File, Unreadable
from common.data.reading import FULL_RANGE, Reading
from common.data.stream.examples import sample_files
from common.models.prediction import as_array, as_list, content_of, name_of
from common.vision.files import (
    IMAGES,
    Bands,
    Framing,
    Range,
    decode_image,
    deep_values,
    first_colours,
    is_deep,
    measured_colours,
    open_raster,
    open_raw_image,
    raster_of,
)
from common.vision.tiff import Raster

# One range for all of a set's images of more than 8 bits, such as a 12-bit camera's.

PROBED = 12
MEASURED = 400


def image_decoder(framing: Framing, files: Sequence[File], reading: Reading) -> tuple[Decode, str]:
    """Return the function that decodes these files, and its identity for the cache.

    The training images settle the range. No other image depends on the files beside it.
    """
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit
    bits = reading.options.pixel_bits
    named = (0.0, 2.0**bits - 1) if bits else None
    if framing.bands:
        reading.report.may_measure_pixels = False  # each band has a range of its own
    if reading.report.may_measure_pixels and not reading.report.pixel_range:
        reading.report.pixel_range = found = named or measure_range(files, framing.drops_bands)
        if found:
            reading.note(f"Pixels: values from {found[0]:g} to {found[1]:g} become black to white.")
    if reading.report.may_measure_pixels and any(map(_has_pages, sample_files(files, PROBED))):
        reading.note("Pixels: the pages of a TIFF are its red, green and blue.")
    reading.report.may_measure_pixels = False
    pixel_range = named or reading.report.pixel_range
    identity = f"{framing.identity} {pixel_range}"
    return partial(decode_image, framing=framing, pixel_range=pixel_range), identity


def measure_range(files: Sequence[File], drops_bands: bool = False) -> Range | None:
    """Return the range of the deep images among evenly spaced files, or None if there are none."""
    extremes_of = partial(_extremes, drops_bands=drops_bands)
    if not any(map(extremes_of, sample_files(files, PROBED))):
        return None
    found = list(filter(None, map(extremes_of, sample_files(files, MEASURED))))
    if not found:
        return None
    lows, highs, are_whole = zip(*found, strict=True)
    low = min(0.0, *lows)
    high = max(1.0, *highs)
    if all(are_whole) and low == 0:
        high = 2.0 ** int(high).bit_length() - 1  # what the camera's bits can hold
    return low, high


def _extremes(file: File, drops_bands: bool) -> tuple[float, float, bool] | None:
    """Return a deep image's lowest and highest values, without hot pixels, and if all are whole."""
    if file.suffix in (".jpg", ".jpeg", ".webp", ".gif"):
        return None
    try:
        as_photograph = first_colours if drops_bands else measured_colours
        if not is_deep(image := open_raw_image(file.read(), None, as_photograph)):
            return None
        values = deep_values(image)
    except Unreadable:
        return None
    low, high = np.quantile(values, (0.0001, 0.9999), method="nearest")
    return float(low), float(high), image.mode != "F"


def _has_pages(file: File) -> bool:
    raster = _tiff_raster(file)
    return bool(raster and raster.has_pages)


def _tiff_raster(file: File) -> Raster | None:
    with suppress(Unreadable):  # training reports it
        if file.suffix in (".tif", ".tiff"):
            return open_raster(file.read())
    return None


# Pictures with more bands than red, green and blue, such as a satellite's or a microscope's.

MAX_BANDS = 24
VALUES_OF_A_FILE = 4096
CLIPPED = 0.001
"""The share of a band's values that lie beyond its black, and beyond its white."""


def measure_bands(asked: str, files: Sequence[File], reading: Reading) -> Bands | None:
    """Return the bands that `--bands` means in these files, or None if they are photographs."""
    if asked == "all":
        counts = [
            raster.band_count for f in sample_files(files, PROBED) if (raster := _tiff_raster(f))
        ]
        if 2 * sum(count > 3 for count in counts) <= min(len(files), PROBED):
            return None
    samples = defaultdict(list)
    for file in sample_files(files, MEASURED):
        with suppress(Unreadable):  # training reports it
            raster = open_raster(file.read())
            step = math.ceil(math.sqrt(raster.values[..., 0].size / VALUES_OF_A_FILE))
            some = replace(raster, values=raster.values[::step, ::step])
            values = np.where(some.is_missing, np.nan, some.values).astype(np.float32)
            samples[values.shape[2]].append(values.reshape(-1, values.shape[2]))
    if not samples:
        return None
    count = max(samples, key=lambda count: len(samples[count]))
    numbers = list(range(1, count + 1)) if asked == "all" else list(map(int, asked.split(",")))
    if max(numbers) > count:
        raise UserError(f"--bands cannot be {asked}: the images have the bands 1 to {count}.")
    if len(numbers) > MAX_BANDS:
        raise UserError(
            f"The images have {count} bands or pages, and at most {MAX_BANDS} are learned from. "
            "Pick those that matter with --bands, such as 4,3,2."
        )
    values = np.concatenate(samples[count])
    ranges = [_band_range(values[:, number - 1]) for number in numbers]
    taken = f"all {count}" if asked == "all" else f"{asked} of {count}"
    reading.note(
        f"Bands: {taken} are learned from, in threes, each in its own range. Sheets show the first "
        "three. --bands picks others."
    )
    return Bands(count, numbers, ranges)


def _band_range(values: np.ndarray) -> list[float]:
    values = values[np.isfinite(values)]
    if not len(values):
        return [0.0, 1.0]
    low, high = np.quantile(values, (CLIPPED, 1 - CLIPPED), method="nearest").tolist()
    if low == high:  # a band that is empty but for a few spots
        low, high = float(values.min()), float(values.max())
    return [low, high if high > low else low + max(1.0, abs(low))]


# Images as a program has them, brought to exactly what training would make of their files.

EXPECTED = "a path, bytes, a PIL image, or a uint8 array of (height, width, 3) from 0 to 255"
CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ImageInputs:
    """Decodes a program's pictures as training did its files."""

    framing: Framing
    pixel_range: Range | None

    @classmethod
    def of(cls, framing: Framing, assets: Mapping[str, Any]) -> "ImageInputs":
        """Take the range of the pixels from an export's `assets`."""
        stored = assets.get("pixel_range")
        return cls(framing, (stored[0], stored[1]) if stored else None)

    def each(self, inputs: Any) -> list[Any]:
        """Return one picture or many as a list."""

        def is_one(value: Any) -> bool:
            shape = getattr(value, "shape", ())
            is_array = isinstance(value, np.ndarray | Tensor) and len(shape) in (2, 3)
            return isinstance(value, Image.Image) or hasattr(value, "read") or is_array

        return as_list(inputs, is_one)

    def decode(self, source: Any, number: int) -> np.ndarray:
        """Return uint8 (side, side, 3)."""
        name = name_of(source, number)
        try:
            if (content := content_of(source)) is not None:
                return decode_image(content, self.framing, self.pixel_range)
            if self.framing.bands:
                return self.framing.prepare_bands(self._raster(source, name))
            if isinstance(source, Image.Image):
                image = ImageOps.exif_transpose(source)
            else:
                image = self._from_array(as_array(source), name)
            return self.framing.prepare(image, self.pixel_range)
        except Unreadable as error:
            raise WrongInput(f"{name} {error}. Expected {EXPECTED}.") from None

    def _raster(self, source: Any, name: str) -> Raster:
        if isinstance(source, Image.Image):
            return raster_of(ImageOps.exif_transpose(source))
        array = as_array(source)
        if not (isinstance(array, np.ndarray) and array.ndim in (2, 3) and array.size):
            raise WrongInput(f"{name} is no file, and no array of (height, width, bands).")
        return Raster(np.atleast_3d(array))

    def _from_array(self, array: Any, name: str) -> Image.Image:
        if not isinstance(array, np.ndarray):
            raise WrongInput(f"{name} is a {type(array).__name__}. Expected {EXPECTED}.")
        is_channels_last = array.ndim == 3 and array.shape[2] in CHANNELS
        if not array.size or not (array.ndim == 2 or is_channels_last):
            is_turned = array.ndim == 3 and array.shape[0] in CHANNELS
            hint = " Put the channels last." if is_turned else ""
            raise WrongInput(f"{name} has the shape {array.shape}. Expected {EXPECTED}.{hint}")
        array = array[..., 0] if array.shape[2:] == (1,) else array
        if array.dtype == np.uint8:
            return Image.fromarray(np.ascontiguousarray(array))
        if self.pixel_range and array.ndim == 2 and array.dtype.kind in "uif":
            is_scaled_down = array.max() <= 1 < self.pixel_range[1] and array.dtype.kind == "f"
            if not is_scaled_down:  # like the deep images that the model was trained on
                is_whole = self.pixel_range == FULL_RANGE
                return Image.fromarray(array.astype(np.int32 if is_whole else np.float32))
        is_unit = array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1
        hint = " Multiply by 255, and convert to uint8." if is_unit else ""
        raise WrongInput(
            f"{name} is {array.dtype} from {array.min():.3g} to {array.max():.3g}. Expected "
            f"{EXPECTED}.{hint}"
        )

    @property
    def about(self) -> dict[str, Any]:
        """What an export's `predict.py` needs to do the same."""
        return asdict(self.framing) | {
            "pixel_range": self.pixel_range,
            "suffixes": list(IMAGES.suffixes),
        }

    def samples(self) -> list[list[Tensor]]:
        """Generate batches of smooth blotches, to trace and check an export with."""
        rng = np.random.default_rng(0)
        coarse = rng.integers(256, size=(6, 6, 6, 3), dtype=np.uint8)
        stored = np.stack([self.framing.store(Image.fromarray(blotches)) for blotches in coarse])
        threes = range(self.framing.shape[2] // 3)
        stored = np.concatenate([np.roll(stored, shift, axis=0) for shift in threes], axis=3)
        return [[part] for part in torch.from_numpy(self.framing.middle(stored)).split([2, 1, 3])]
