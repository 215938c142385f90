"""Image files of any size and mode, as upright RGB pictures of one shape."""

import io
import re
import sys
import threading
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from common.core.errors import first_line
from common.data.files.listing import Unreadable, diagnose
from common.data.reading import FULL_RANGE
from common.data.rows import Kind
from common.data.tables.numbers import ABSURD

READABLE = (".jpg", ".png", ".webp", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".avif")
PORTABLE = (".ppm", ".pgm", ".pbm")
IMAGES = Kind("image", (*READABLE, *PORTABLE, ".heic", ".heif"))
# Pillow would also hand PostScript to another program, whatever the file is called.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "HEIF")
MAX_PIXELS = 250_000_000
NEARLY_WHITE = 200
MAX_CLIPPED = 0.25
"""An image is refused if more of it lies a whole range's width outside the range."""
BANDS = "bands"
_raising_limit = threading.Lock()

Range = tuple[float, float]


@dataclass(frozen=True)
class Framing:
    """An image is stored as a square of `side`. Unaugmented, a network sees its middle `size`."""

    size: int
    side: int
    fit: Literal["squash", "crop", "whole"] = "squash"
    resample: int = Image.Resampling.BICUBIC.value
    width: int | None = None
    """For a frame that is no square. `size` and `side` are then both its height."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of what a network sees."""
        return self.size, self.width or self.size, 3

    @property
    def identity(self) -> str:
        """For the cache: all that `decode_image` depends on, its version included."""
        return f"images 3 {self}"

    def fitted(self, image_fit: str, width: int | None = None) -> "Framing":
        """Return the framing for `--image-fit`, where this one is the backbone's own."""
        if image_fit == "whole":
            return replace(self, side=self.size, fit="whole", width=width)
        return replace(self, side=self.size, fit="squash", width=width) if width else self

    def prepare(self, image: Image.Image, pixel_range: Range | None) -> np.ndarray:
        """Bring an image of any mode to uint8 (side, side, 3)."""
        return self.store(as_rgb(image, pixel_range, shows_white=self.fit == "whole"))

    def store(self, image: Image.Image) -> np.ndarray:
        """Resize an RGB image to uint8 (side, side, 3)."""
        if self.fit == "whole":
            return self._padded(image)
        shortest = min(image.size)
        side = self.side
        if self.fit == "squash":
            return np.asarray(image.resize((self.width or side, side), self.resample))
        width, height = (int(side * length / shortest) for length in image.size)
        # These margins put the middle `size` where transformers' centre crop has it.
        left, top = ((length - self.size) // 2 - self._margin for length in (width, height))
        scales = (image.width / width, image.height / height) * 2
        box = np.multiply((left, top, left + side, top + side), scales).clip(0, image.size * 2)
        return np.asarray(image.resize((side, side), self.resample, tuple(box)))

    def _padded(self, image: Image.Image) -> np.ndarray:
        """Keep all of the image and its proportions, on the usual colour of its own edge."""
        frame = self.width or self.side, self.side
        room, length = min(zip(frame, image.size, strict=True), key=lambda pair: pair[0] / pair[1])
        width, height = (max(1, round(room * side / length)) for side in image.size)
        pixels = np.asarray(image.resize((width, height), self.resample))
        if (width, height) == frame:
            return pixels
        edge = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
        padded = np.full(self.shape, np.median(edge, axis=0), np.uint8)
        top = (frame[1] - height) // 2
        left = (frame[0] - width) // 2
        padded[top : top + height, left : left + width] = pixels
        return padded

    def middle(self, stored: np.ndarray) -> np.ndarray:
        """(batch, side, side, 3) -> (batch, size, size, 3)."""
        (height, width, _) = self.shape
        margin = self._margin
        return np.ascontiguousarray(stored[:, margin : margin + height, margin : margin + width])

    @property
    def _margin(self) -> int:
        return (self.side - self.size) // 2


def decode_image(content: bytes, framing: Framing, pixel_range: Range | None = None) -> np.ndarray:
    """Decode an image file as uint8 RGB, resized for a network."""
    return framing.prepare(
        open_raw_image(content, 4 * max(framing.side, framing.width or 0)), pixel_range
    )


def open_image(content: bytes, at_least: int | None = None) -> Image.Image:
    """Decode the first frame as RGB, to look at it. A deep one is scaled by its own values."""
    image = open_raw_image(content, at_least)
    values = deep_values(image) if is_deep(image) else np.zeros(1)
    return as_rgb(image, (min(0, values.min()), max(1, values.max())), shows_white=True)


def is_deep(image: Image.Image) -> bool:
    """Whether an image has more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def open_raw_image(content: bytes, at_least: int | None = None) -> Image.Image:
    """Decode the first frame. A large JPEG is decoded at a fraction that keeps `at_least`."""
    Image.init()
    if content[4:8] == b"ftyp":
        import pi_heif

        pi_heif.register_heif_opener()
    try:
        image = _open_of_any_size(content)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if at_least:
            image.draft(None, (at_least, at_least))
        if bands := _pages(image) or _deep_colours(image, content):
            return _merged([ImageOps.exif_transpose(band) for band in bands])
        return ImageOps.exif_transpose(image)
    except Unreadable:
        raise
    except UnidentifiedImageError:
        raise Unreadable(diagnose(content[:64], "an image")) from None
    except Image.DecompressionBombError:
        raise Unreadable(f"has more than {MAX_PIXELS // 10**6} million pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise Unreadable(f"is damaged or cut short ({first_line(error)})") from None


def _pages(image: Image.Image) -> list[Image.Image]:
    """Return a TIFF's pages as its colours, if it has several. Smaller ones are previews."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return []
    size = image.size
    same = (page for page in ImageSequence.Iterator(image) if page.size == size)
    pages = [page.copy() for page in islice(same, 4)]
    image.seek(0)
    if len(pages) > 3 or (len(pages) > 1 and any(len(page.getbands()) > 1 for page in pages)):
        raise Unreadable(
            "has several pages, and only two or three grey ones can be an image's colours (save "
            "each page as a file, or the three that matter, or their projection)"
        )
    return [*pages, Image.new(pages[0].mode, size)][:3] if len(pages) > 1 else []


def _deep_colours(image: Image.Image, content: bytes) -> list[Image.Image]:
    """Return the three bands of 48-bit colour.

    Pillow keeps each sample's high byte. Told the other byte order, it keeps the low one.
    """
    tiles = getattr(image, "tile", [])
    modes = [tile[3] if isinstance(tile[3], str) else (tile[3] or [""])[0] for tile in tiles]
    if not (modes and all(re.fullmatch(r"RGB[AX]?;16[BLN]", str(mode)) for mode in modes)):
        return []
    is_big = modes[0][-1] == "B" or (modes[0][-1] == "N" and sys.byteorder == "big")
    swapped = modes[0][:-1] + "LB"[not is_big]
    other = _open_of_any_size(content)
    other.tile = [  # type: ignore[attr-defined]
        tile._replace(args=swapped if isinstance(tile[3], str) else (swapped, *tile[3][1:]))
        for tile in tiles
    ]
    high, low = (
        np.asarray(ImageOps.exif_transpose(picture), np.uint16) for picture in (image, other)
    )
    return [Image.fromarray(256 * high[..., i] + low[..., i]) for i in range(3)]


def _merged(bands: list[Image.Image]) -> Image.Image:
    """Make one image of three bands. Pillow has no deep colour, so the first carries them all."""
    merged = (
        bands[0].copy()
        if is_deep(bands[0])
        else Image.merge("RGB", [b.convert("L") for b in bands])
    )
    merged.info[BANDS] = bands
    return merged


def _open_of_any_size(content: bytes) -> Image.Image:
    """Open an image even beyond Pillow's limit, which would refuse a phone's 200 megapixels."""
    formats = [name for name in FORMATS if name in Image.OPEN]
    with _raising_limit:
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            image = Image.open(io.BytesIO(content), formats=formats)
            pixels = image.width * image.height
            if image.format == "TIFF" and limit and limit < pixels <= MAX_PIXELS:
                image.load()  # which checks the limit again
            return image
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def as_rgb(image: Image.Image, pixel_range: Range | None, shows_white: bool) -> Image.Image:
    """`pixel_range` is black and white in an image of over 8 bits.

    What is transparent becomes white. With `shows_white`, it becomes black behind a white figure.
    """
    if is_deep(image):  # Pillow's own conversion clips these at 255
        values = deep_values(image)
        low, high = pixel_range or _own_range(values, image.mode == "F")
        if pixel_range == FULL_RANGE and image.mode == "F":  # which is no range for floats
            low = min(0, values.min())
            high = max(1, values.max())
        if np.mean(np.abs(values - (low + high) / 2) > 1.5 * (high - low)) > MAX_CLIPPED:
            raise Unreadable(
                f"has values up to {values.max():.5g}, far outside the training images' range of "
                f"{low:g} to {high:g} (if it has more bits, name them with --pixel-bits)"
            )
        image = Image.fromarray(
            ((values.clip(low, high) - low) * 255 / (high - low)).round().astype(np.uint8)
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        colour = "black" if shows_white and _is_white_figure(np.asarray(image)) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, colour), image)
    return image.convert("RGB")


def deep_values(image: Image.Image) -> np.ndarray:
    """Return the (height, width) or (height, width, 3) values of an image of more than 8 bits."""
    values = np.stack([np.asarray(band, np.float64) for band in image.info.get(BANDS, [image])], -1)
    values = np.nan_to_num(values if BANDS in image.info else values[..., 0], posinf=0, neginf=0)
    if (peak := np.abs(values).max()) >= ABSURD:
        raise Unreadable(f"has the value {peak:.3g}, beside which all else would be black")
    return values


def _own_range(values: np.ndarray, is_float: bool) -> Range:
    """Tell a deep image's range from itself, where the training images had 8 bits."""
    peak = float(values.max())
    if values.min() >= 0:
        if is_float and peak <= 1:
            return 0, 1
        if peak <= 255:
            return 0, 255
        for white in (4095, 65535):
            if white / 4 < peak <= white:
                return 0, white
    raise Unreadable(
        f"has values from {values.min():.5g} to {peak:.5g}, which do not show what white is, and "
        "the training images had 8 bits (name its bits with --pixel-bits, or convert it)"
    )


def _is_white_figure(pixels: np.ndarray) -> bool:
    """Whether most of what can be seen in (height, width, 4) would vanish on white."""
    is_seen = pixels[..., 3] > 0
    is_white = pixels[..., :3].min(axis=2) >= NEARLY_WHITE
    return bool(2 * (is_seen & is_white).sum() > is_seen.sum())
