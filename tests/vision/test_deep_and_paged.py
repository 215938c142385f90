"""48-bit colour, a TIFF's pages and a phone's HEIC keep what they show."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.data.files.listing import File, Unreadable
from common.vision.files import Framing, decode_image, deep_values, open_raw_image
from common.vision.inputs import measure_range

VALUES = np.random.default_rng(0).integers(4096, size=(8, 8, 3)).astype(np.uint16)


def png_of_48_bits(values):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tiff_of_48_bits(values, is_deflated):
    body = values.astype("<u2").tobytes()
    body = zlib.compress(body) if is_deflated else body
    tags = {256: 8, 257: 8, 258: 16, 259: 8 if is_deflated else 1, 262: 2, 273: 122, 277: 3}
    tags |= {278: 8, 279: len(body)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + body


def tiff_of_pages(pages):
    first, *others = map(Image.fromarray, pages)
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        png_of_48_bits(VALUES),
        tiff_of_48_bits(VALUES, False),
        tiff_of_48_bits(VALUES, True),
        tiff_of_pages(VALUES.transpose(2, 0, 1)),
    ],
    ids=["png", "tiff", "deflated", "pages"],
)
def test_twelve_bit_colour_fills_the_range(content):
    assert (deep_values(open_raw_image(content)) == VALUES).all()
    pixel_range = measure_range([File("a.tif", "a.tif", "", lambda: content)])
    assert (
        decode_image(content, Framing(8, 8), pixel_range) == (VALUES / 4095 * 255).round()
    ).all()


def test_a_stack_is_refused_among_photographs_and_a_preview_is_no_page():
    page = (VALUES[..., 0] // 16).astype(np.uint8)
    with pytest.raises(Unreadable, match="has 5 bands"):
        decode_image(tiff_of_pages([page] * 5), Framing(8, 8))
    assert (
        decode_image(tiff_of_pages([page, page[::2, ::2]]), Framing(8, 8)) == page[..., None]
    ).all()


def test_heic():
    """The file is generated: its left half is red, and its right half blue."""
    pixels = decode_image(Path(__file__).with_name("red_and_blue.heic").read_bytes(), Framing(8, 8))
    np.testing.assert_allclose(pixels[4, [0, 7]], [(255, 0, 0), (0, 0, 255)], atol=8)
