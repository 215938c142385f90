"""Image files of any size and mode, as upright RGB squares."""

import io
import threading
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from common.core.errors import first_line
from common.data.files.listing import Unreadable, diagnose
from common.data.reading import FULL_RANGE
from common.data.rows import Kind
from common.data.tables.outliers import ABSURD

READABLE = (".jpg", ".png", ".webp", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".avif")
PORTABLE = (".ppm", ".pgm", ".pbm")
# These count as images too, so that they are reported and not silently left out.
NEEDS_CONVERTING = (".heic", ".heif")
IMAGES = Kind("image", READABLE + PORTABLE + NEEDS_CONVERTING)
# Pillow would also hand PostScript to another program, whatever the file is called.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
MOST_PIXELS = 250_000_000
_raising_limit = threading.Lock()

Range = tuple[float, float]


@dataclass(frozen=True)
class Framing:
    """An image is stored as a square of `side`. Unaugmented, a network sees its middle `size`."""

    size: int
    side: int
    fit: Literal["squash", "crop"] = "squash"
    resample: int = Image.Resampling.BICUBIC.value

    @property
    def identity(self) -> str:
        """For the cache: all that `decode_image` depends on, its version included."""
        return f"images 1 {self}"

    def store(self, image: Image.Image) -> np.ndarray:
        """Resize an image to uint8 (side, side, 3)."""
        shortest, side = min(image.size), self.side
        if self.fit == "squash":
            return np.asarray(image.resize((side, side), self.resample))
        width, height = (int(side * length / shortest) for length in image.size)
        # These margins put the middle `size` where transformers' centre crop has it.
        left, top = ((length - self.size) // 2 - self._margin for length in (width, height))
        scales = (image.width / width, image.height / height) * 2
        box = np.multiply((left, top, left + side, top + side), scales).clip(0, image.size * 2)
        return np.asarray(image.resize((side, side), self.resample, tuple(box)))

    def middle(self, stored: np.ndarray) -> np.ndarray:
        """(batch, side, side, 3) -> (batch, size, size, 3)."""
        inside = slice(self._margin, self._margin + self.size)
        return np.ascontiguousarray(stored[:, inside, inside])

    @property
    def _margin(self) -> int:
        return (self.side - self.size) // 2


def decode_image(content: bytes, framing: Framing, pixel_range: Range | None = None) -> np.ndarray:
    return framing.store(open_image(content, 4 * framing.side, pixel_range))


def open_image(
    content: bytes, at_least: int | None = None, pixel_range: Range | None = None
) -> Image.Image:
    """Decode the first frame as RGB. `pixel_range` is black and white in one of over 8 bits."""
    return as_rgb(open_raw_image(content, at_least), pixel_range)


def is_deep(image: Image.Image) -> bool:
    """Whether an image has more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def open_raw_image(content: bytes, at_least: int | None = None) -> Image.Image:
    """Decode the first frame. A large JPEG is decoded at a fraction that keeps `at_least`."""
    Image.init()
    try:
        image = _open_of_any_size(content)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if at_least:
            image.draft(None, (at_least, at_least))
        return ImageOps.exif_transpose(image)
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp":
            raise Unreadable("is HEIC, which Pillow cannot read (export it as JPEG)") from None
        raise Unreadable(diagnose(content[:64], "an image")) from None
    except Image.DecompressionBombError:
        raise Unreadable(f"has more than {MOST_PIXELS // 10**6} million pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise Unreadable(f"is damaged or cut short ({first_line(error)})") from None


def _open_of_any_size(content: bytes) -> Image.Image:
    """Open an image even beyond Pillow's limit, which would refuse a phone's 200 megapixels."""
    formats = [name for name in FORMATS if name in Image.OPEN]
    with _raising_limit:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = Image.open(io.BytesIO(content), formats=formats)
            pixels = image.width * image.height
            if image.format == "TIFF" and limit and limit < pixels <= MOST_PIXELS:
                image.load()  # which checks the limit again
            return image
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def as_rgb(image: Image.Image, pixel_range: Range | None) -> Image.Image:
    if is_deep(image):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
        if (peak := np.abs(values).max()) >= ABSURD:
            raise Unreadable(f"has the value {peak:.3g}, beside which all else would be black")
        low, high = min(0, values.min()), max(1 if image.mode == "F" else 65535, values.max())
        if pixel_range and pixel_range != FULL_RANGE:
            low, high = pixel_range
        image = Image.fromarray(
            ((values.clip(low, high) - low) * 255 / (high - low)).round().astype(np.uint8)
        )
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
