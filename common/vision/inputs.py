"""Bringing pictures to one range of values: a set's files, and what a program gives."""

import io
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from common.core.errors import WrongInput
from common.data.cache.decoded import Decode
from common.data.files.listing import File, Unreadable
from common.data.reading import FULL_RANGE, Reading
from common.data.stream.examples import sample_files
from common.models.prediction import as_array, as_list, content_of, name_of
from common.vision.files import (
    IMAGES,
    Framing,
    Range,
    decode_image,
    deep_values,
    is_deep,
    open_raw_image,
)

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
    if reading.report.may_measure_pixels and not reading.report.pixel_range:
        reading.report.pixel_range = found = named or measure_range(files)
        if found:
            reading.note(f"Pixels: values from {found[0]:g} to {found[1]:g} become black to white.")
    if reading.report.may_measure_pixels and any(map(_has_pages, sample_files(files, PROBED))):
        reading.note("Pixels: the pages of a TIFF are its red, green and blue.")
    reading.report.may_measure_pixels = False
    pixel_range = named or reading.report.pixel_range
    identity = f"{framing.identity} {pixel_range}"
    return partial(decode_image, framing=framing, pixel_range=pixel_range), identity


def measure_range(files: Sequence[File]) -> Range | None:
    """Return the range of the deep images among evenly spaced files, or None if there are none."""
    if not any(map(_extremes, sample_files(files, PROBED))):
        return None
    found = [extremes for file in sample_files(files, MEASURED) if (extremes := _extremes(file))]
    if not found:
        return None
    lows, highs, are_whole = zip(*found, strict=True)
    low = min(0.0, *lows)
    high = max(1.0, *highs)
    if all(are_whole) and low == 0:
        high = 2.0 ** int(high).bit_length() - 1  # what the camera's bits can hold
    return low, high


def _extremes(file: File) -> tuple[float, float, bool] | None:
    """Return a deep image's lowest and highest values, without hot pixels, and if all are whole."""
    if file.suffix in (".jpg", ".jpeg", ".webp", ".gif"):
        return None
    try:
        if not is_deep(image := open_raw_image(file.read())):
            return None
        values = deep_values(image)
    except Unreadable:
        return None
    low, high = np.quantile(values, (0.0001, 0.9999), method="nearest")
    return float(low), float(high), image.mode != "F"


def _has_pages(file: File) -> bool:
    with suppress(Unreadable, OSError, Image.DecompressionBombError):
        if file.suffix in (".tif", ".tiff"):
            return getattr(
                Image.open(io.BytesIO(file.read()), formats=["TIFF"]), "is_animated", False
            )
    return False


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
            if isinstance(source, Image.Image):
                image = ImageOps.exif_transpose(source)
            else:
                image = self._from_array(as_array(source), name)
            return self.framing.prepare(image, self.pixel_range)
        except Unreadable as error:
            raise WrongInput(f"{name} {error}. Expected {EXPECTED}.") from None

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
        return [[part] for part in torch.from_numpy(self.framing.middle(stored)).split([2, 1, 3])]
