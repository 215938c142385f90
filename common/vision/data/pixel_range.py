"""One range for all of a set's images of more than 8 bits, such as a 12-bit camera's."""

import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from PIL import Image

from common.data.cache.decoded import Decode
from common.data.files.listing import File, Unreadable
from common.data.reading import Reading
from common.data.stream.examples import sample_files
from common.vision.data.files import (
    Framing,
    Range,
    decode_image,
    deep_values,
    is_deep,
    open_raw_image,
)

PROBED, MEASURED = 12, 400


def image_decoder(framing: Framing, files: Sequence[File], reading: Reading) -> tuple[Decode, str]:
    """Return the function that decodes these files, and its identity for the cache.

    The training images settle the range. No other image depends on the files beside it.
    """
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have a limit
    bits = reading.options.pixel_bits
    named = (0.0, 2.0**bits - 1) if bits else None
    if reading.may_measure_pixels and not reading.pixel_range:
        reading.pixel_range = found = named or measure_range(files)
        if found:
            reading.note(f"Pixels: values from {found[0]:g} to {found[1]:g} become black to white.")
    if reading.may_measure_pixels and any(map(_has_pages, sample_files(files, PROBED))):
        reading.note("Pixels: the pages of a TIFF are its red, green and blue.")
    reading.may_measure_pixels = False
    pixel_range = named or reading.pixel_range
    identity = f"{framing.identity} {pixel_range}"
    return partial(decode_image, framing=framing, pixel_range=pixel_range), identity


def measure_range(files: Sequence[File]) -> Range | None:
    """Return the range of the deep images among evenly spaced files, or None if there are none."""
    if not any(map(_extremes, sample_files(files, PROBED))):
        return None
    found = [own for file in sample_files(files, MEASURED) if (own := _extremes(file))]
    if not found:
        return None
    lows, highs, are_whole = zip(*found, strict=True)
    low, high = min(0.0, *lows), max(1.0, *highs)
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
