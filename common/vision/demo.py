"""The image demos' data: the 8 x 8 handwritten digits that scikit-learn ships.

They are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak.
"""

import io
from functools import cache, partial

import numpy as np
from PIL import Image

from common.core.randomness import generator
from common.data.files.listing import File
from common.data.rows import Row


def digit_rows() -> list[Row]:
    """Return 1,797 images of ten classes."""
    _, labels = _digits()
    return [_row(str(label), index, (index,)) for index, label in enumerate(labels)]


def number_rows(images_a_class: int = 16) -> list[Row]:
    """Return images of two digits side by side: a hundred classes, enough to hold some out."""
    _, labels = _digits()
    rng = generator(0, "numbers")
    members = [np.flatnonzero(labels == digit) for digit in range(10)]
    return [
        _row(f"{number:02d}", take, tuple(int(rng.choice(members[d])) for d in divmod(number, 10)))
        for number in range(100)
        for take in range(images_a_class)
    ]


@cache
def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return (255 - digits.images * 255 / 16).round().astype(np.uint8), digits.target


def _row(label: str, take: int, indices: tuple[int, ...]) -> Row:
    name = f"{label}/{take}.png"
    return Row(File(name, name, f"digits 1 {indices}", partial(_png, indices)), {}, label)


def _png(indices: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    Image.fromarray(np.hstack([_digits()[0][index] for index in indices])).save(file, "PNG")
    return file.getvalue()
