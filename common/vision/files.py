"""Image files of any size and mode, as upright RGB pictures of one shape."""

import io
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from common.core.errors import first_line
from common.data.files.listing import Unreadable, diagnose
from common.data.reading import FULL_RANGE
from common.data.rows import Kind
from common.data.tables.numbers import ABSURD
from common.vision.tiff import MAX_PIXELS, PREMULTIPLIED, STRAIGHT, Raster, read_tiff

READABLE = (".jpg", ".png", ".webp", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".avif")
PORTABLE = (".ppm", ".pgm", ".pbm")
IMAGES = Kind("image", (*READABLE, *PORTABLE, ".heic", ".heif"))
# Pillow would also hand PostScript to another program, whatever the file is called.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "HEIF")
NEARLY_WHITE = 200
MAX_CLIPPED = 0.25
"""An image is refused if more of it lies a whole range's width outside the range."""
FAR_OUTSIDE = 20
"""A band's range is narrow, so a brighter scene may lie several of its widths from the middle."""
BANDS = "bands"
_raising_limit = threading.Lock()

Range = tuple[float, float]


@dataclass(frozen=True)
class Bands:
    """Which bands of its pictures a model takes, and each one's black and white."""

    count: int
    """How many bands the files have."""
    numbers: Sequence[int]
    """From 1, as GDAL counts them."""
    ranges: Sequence[Sequence[float]]

    @property
    def channels(self) -> int:
        """The bands are encoded in threes, and the last one is repeated to fill them."""
        return 3 * math.ceil(len(self.numbers) / 3)

    def pictures(self, raster: Raster) -> list[Image.Image]:
        """Return an RGB picture for each three bands. What is missing is black."""
        if self.count not in (raster.band_count, raster.values.shape[2]):
            raise Unreadable(
                f"has {raster.band_count} bands, and the training images have {self.count}"
            )
        picked = replace(raster, values=raster.values[..., [n - 1 for n in self.numbers]])
        low, high = np.array(self.ranges, np.float32).T
        values = np.where(picked.is_missing, low, picked.values).astype(np.float32)
        shares = (values - low) / (high - low)
        if np.mean(np.abs(shares - 0.5) > FAR_OUTSIDE) > 2 * MAX_CLIPPED:
            raise Unreadable(
                f"has values up to {values.max():.5g}, far outside the training images'"
            )
        pixels = (255 * shares.clip(0, 1)).round().astype(np.uint8)
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, self.channels - len(low))), "edge")
        return [Image.fromarray(three) for three in np.split(pixels, self.channels // 3, axis=2)]


@dataclass(frozen=True)
class Framing:
    """An image is stored as a square of `side`. Unaugmented, a network sees its middle `size`."""

    size: int
    side: int
    fit: Literal["squash", "crop", "whole"] = "squash"
    resample: int = Image.Resampling.BICUBIC.value
    width: int | None = None
    """For a frame that is no square. `size` and `side` are then both its height."""
    bands: Bands | None = None
    """For pictures that are more than red, green and blue."""
    drops_bands: bool = False
    """Whether every TIFF is taken for a photograph, as with `--bands rgb`."""
    jpeg_margin: int = 4
    """A large JPEG is decoded at no less than this many times the stored size."""

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "Framing":
        """Undo `dataclasses.asdict`. Other entries are ignored."""
        values = {field.name: about[field.name] for field in fields(cls)}
        values["bands"] = about["bands"] and Bands(**about["bands"])
        return cls(**values)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of what a network sees."""
        return self.size, self.width or self.size, self.bands.channels if self.bands else 3

    @property
    def identity(self) -> str:
        """For the cache: all that `decode_image` depends on, its version included."""
        return f"images 4 {self}"

    def fitted(self, image_fit: str, width: int | None = None) -> "Framing":
        """Return the framing for `--image-fit`, where this one is the backbone's own."""
        if image_fit == "whole":
            return replace(self, side=self.size, fit="whole", width=width)
        return replace(self, side=self.size, fit="squash", width=width) if width else self

    def prepare(self, image: Image.Image, pixel_range: Range | None) -> np.ndarray:
        """Bring an image of any mode to uint8 (side, side, 3)."""
        return self.store(as_rgb(image, pixel_range, shows_white=self.fit == "whole"))

    def prepare_bands(self, raster: Raster) -> np.ndarray:
        """Bring a picture's bands to uint8 (side, side, channels)."""
        assert self.bands
        return np.concatenate(list(map(self.store, self.bands.pictures(raster))), axis=2)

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
        padded = np.full((*self.shape[:2], 3), np.median(edge, axis=0), np.uint8)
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
    at_least = framing.jpeg_margin * max(framing.side, framing.width or 0)
    if framing.bands:
        return framing.prepare_bands(open_raster(content, at_least))
    as_photograph = first_colours if framing.drops_bands else _all_colours
    return framing.prepare(open_raw_image(content, at_least, as_photograph), pixel_range)


def open_raster(content: bytes, at_least: int | None = None) -> Raster:
    """Decode any image as its bands."""
    with _explaining_errors(content):
        if raster := read_tiff(content):
            return raster
    return raster_of(open_raw_image(content, at_least))


def raster_of(image: Image.Image) -> Raster:
    """Return the bands of one of Pillow's images."""
    if is_deep(image):
        return Raster(np.atleast_3d(deep_values(image)))
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Raster(np.atleast_3d(np.asarray(image)), alpha=STRAIGHT * ("A" in image.mode))


def measured_colours(raster: Raster) -> Image.Image:
    """Take the first three bands. Where a deep picture has no data, it is 0."""
    values = raster.values
    if values.dtype != np.uint8:
        values = np.where(raster.is_missing, 0, values)
    return first_colours(replace(raster, values=values, alpha=raster.alpha * raster.has_mask))


def _all_colours(raster: Raster) -> Image.Image:
    if raster.band_count > 3:
        raise Unreadable(
            f"has {raster.band_count} bands, and the training images have three at most (to take "
            "its first three, train with --bands rgb)"
        )
    return measured_colours(raster)


def first_colours(raster: Raster) -> Image.Image:
    """Take the first three bands, and any that is called alpha."""
    values = raster.values
    has_alpha = bool(raster.alpha) and values.shape[2] in (2, 4)
    if has_alpha and values.dtype == np.uint8:
        mode = "LA" if values.shape[2] == 2 else "RGBA"
        stored = mode[:-1] + "a" if raster.alpha == PREMULTIPLIED else mode
        return Image.frombytes(stored, values.shape[1::-1], values.tobytes()).convert(mode)
    values = values[..., : min(3, values.shape[2] - has_alpha)]
    if values.dtype != np.uint8:
        is_whole = values.dtype.kind in "ui" and np.abs(values).max() < 2**31
        values = values.astype(np.int32 if is_whole else np.float32)
    bands = [Image.fromarray(np.ascontiguousarray(band)) for band in values.transpose(2, 0, 1)]
    if len(bands) == 1:
        return bands[0]
    return _merged([*bands, Image.new(bands[0].mode, bands[0].size)][:3])


def open_image(content: bytes, at_least: int | None = None) -> Image.Image:
    """Decode the first frame as RGB, to look at it. A deep one is scaled by its own values."""
    image = open_raw_image(content, at_least)
    values = deep_values(image) if is_deep(image) else np.zeros(1)
    return as_rgb(image, (min(0, values.min()), max(1, values.max())), shows_white=True)


def is_deep(image: Image.Image) -> bool:
    """Whether an image has more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def open_raw_image(
    content: bytes,
    at_least: int | None = None,
    as_photograph: Callable[[Raster], Image.Image] = measured_colours,
) -> Image.Image:
    """Decode the first frame. A large JPEG is decoded at a fraction that keeps `at_least`."""
    Image.init()
    if content[4:8] == b"ftyp":
        import pi_heif

        pi_heif.register_heif_opener()
    with _explaining_errors(content):
        if raster := read_tiff(content):
            return as_photograph(raster)
        image = _open_of_any_size(content)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if at_least:
            image.draft(None, (at_least, at_least))
        if bands := _deep_colours(image, content):
            return _merged([ImageOps.exif_transpose(band) for band in bands])
        return ImageOps.exif_transpose(image)


@contextmanager
def _explaining_errors(content: bytes) -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except UnidentifiedImageError:
        raise Unreadable(diagnose(content[:512], "an image")) from None
    except Image.DecompressionBombError:
        raise Unreadable(f"has more than {MAX_PIXELS // 10**6} million pixels") from None
    except Exception as error:  # the decoders raise errors of many kinds
        raise Unreadable(f"is damaged or cut short ({first_line(error)})") from None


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
