"""Images as a program has them, brought to exactly what training would make of their files."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from common.core.errors import WrongInput
from common.data.files.listing import Unreadable
from common.data.reading import FULL_RANGE
from common.models.prediction import as_array, as_list, content_of, name_of
from common.vision.data.files import IMAGES, Framing, Range, decode_image

EXPECTED = "a path, bytes, a PIL image, or a uint8 array of (height, width, 3) from 0 to 255"
CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ImageInputs:
    framing: Framing
    pixel_range: Range | None

    @classmethod
    def of(cls, framing: Framing, assets: Mapping[str, Any]) -> "ImageInputs":
        stored = assets.get("pixel_range")
        return cls(framing, (stored[0], stored[1]) if stored else None)

    def each(self, inputs: Any) -> list[Any]:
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
        stored = np.stack([self.framing.store(Image.fromarray(own)) for own in coarse])
        return [[part] for part in torch.from_numpy(self.framing.middle(stored)).split([2, 1, 3])]
