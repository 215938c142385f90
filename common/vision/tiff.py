"""TIFF files as arrays of bands, through tifffile."""

import io
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.data.files.listing import Unreadable

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_PIXELS = 250_000_000
MAX_VALUES = 4 * MAX_PIXELS
GREY, RGB = 1, 2
"""The photometric interpretations whose samples are plain values."""
PREMULTIPLIED, STRAIGHT = 1, 2
"""The kinds of extra sample that are called alpha."""
ORIENTATION, GDAL_NODATA = 274, 42113


@dataclass(frozen=True)
class Raster:
    """A picture's bands."""

    values: np.ndarray
    """(height, width, bands)."""
    nodata: float | None = None
    """The value that the file declares to be no measurement."""
    alpha: int = 0
    """What the last band is said to be: `PREMULTIPLIED`, `STRAIGHT`, or 0 for a measurement."""
    has_pages: bool = False

    @property
    def is_missing(self) -> np.ndarray:
        """Which values are no measurements."""
        is_missing = ~np.isfinite(self.values)
        if self.nodata is not None:
            with np.errstate(over="ignore"):
                is_missing |= self.values == self.nodata
        return is_missing

    @property
    def has_mask(self) -> bool:
        """Whether the last band is transparency. Many programs call an infrared band alpha too."""
        if not self.alpha or self.values.shape[2] not in (2, 4):
            return False
        last = self.values[..., -1]
        opaque = np.iinfo(last.dtype).max if last.dtype.kind in "ui" else 1
        return bool(np.mean((last == 0) | (last == opaque)) > 0.5 or last.min() == last.max())

    @property
    def band_count(self) -> int:
        """How many bands hold measurements."""
        return self.values.shape[2] - self.has_mask


def read_tiff(content: bytes) -> Raster | None:
    """Return the bands of a TIFF, which are its samples or its pages. Smaller pages are previews.

    Other files give None, as do TIFFs whose colours need converting: by a palette, or from CMYK.
    """
    if not content.startswith(SIGNATURES):
        return None
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its errors are raised too
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        every: Any = file.pages
        first = every[0]
        pages: list[Any] = [
            page for page in every if page.shape == first.shape and not page.keyframe.is_mask
        ]
        if len(pages) > 1 and first.samplesperpixel > 1:
            raise Unreadable("has several pages in colour (save each page as a file)")
        if first.photometric not in (GREY, RGB) or first.bitspersample < 8:
            return None
        if first.imagewidth * first.imagelength > MAX_PIXELS:
            raise Unreadable(f"has more than {MAX_PIXELS // 10**6} million pixels")
        if first.size * max(1, len(pages)) > MAX_VALUES:
            raise Unreadable(f"has more than {MAX_VALUES // 10**6:,} million values")
        arrays = [_channels_last(page.asarray(squeeze=False)) for page in pages or [first]]
        nodata = None
        with suppress(ValueError):
            nodata = float(first.tags.valueof(GDAL_NODATA, ""))
        values = _upright(np.concatenate(arrays, axis=2), first.tags.valueof(ORIENTATION, 1))
        return Raster(values, nodata, int((first.extrasamples or [0])[-1]), len(pages) > 1)


def _channels_last(values: np.ndarray) -> np.ndarray:
    """(planes, depth, height, width, samples) -> (height, width, bands)."""
    return values.transpose(2, 3, 0, 1, 4).reshape(*values.shape[2:4], -1)


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values
