"""What a pretrained backbone's own processor does to an image."""

import json
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from common.core.errors import UserError
from common.vision.data.files import Framing

COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (51, 102, 204)])


def measured_preprocessing(transformers: ModuleType, name: str) -> dict[str, Any]:
    """Return the processor's settings, with the mean, std and channel order that it really has.

    They are measured on plain colours, since families differ in ways that their files do not show:
    EfficientNet normalises twice, and MobileViT takes BGR.
    """
    processor = transformers.AutoImageProcessor.from_pretrained(
        name, backend="pil", trust_remote_code=False
    )
    pictures = [Image.new("RGB", (64, 64), tuple(colour)) for colour in COLOURS.tolist()]
    pixels = np.asarray(processor(pictures, return_tensors="np").get("pixel_values", ()), float)
    refusal = UserError(
        f"--backbone {name} has a processor that does more than resize and scale an image, which "
        "Lockstep cannot do for it. Choose another."
    )
    if pixels.ndim != 4 or pixels.shape[1] != 3:
        raise refusal
    black, *primaries, mixed = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    gains = np.array(primaries) - black  # (input channel, output channel)
    order = np.abs(gains).argmax(0)
    std = 1 / gains[order, range(3)]
    mean = -black * std
    if not np.allclose((COLOURS[-1, order] / 255 - mean) / std, mixed, rtol=1e-3, atol=1e-3):
        raise refusal
    return json.loads(processor.to_json_string()) | {
        "do_normalize": True,
        "image_mean": [float(f"{value:.5g}") for value in mean],
        "image_std": [float(f"{value:.5g}") for value in std],
        "channel_order": order.tolist(),
    }


def timm_preprocessing(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Translate timm's description of its preprocessing into transformers'."""
    size = settings["input_size"][-1]
    return {
        "size": {"shortest_edge": int(size / settings.get("crop_pct", 1.0))},
        "do_center_crop": True,
        "crop_size": size,
        "resample": 3 if settings.get("interpolation") == "bicubic" else 2,
        "image_mean": list(settings["mean"]),
        "image_std": list(settings["std"]),
    }


def framing_of(preprocessing: Mapping[str, Any], size: int | None) -> Framing:
    """Return the processor's resize and centre crop, scaled to `size` if one is asked for."""

    def pixels(value: Any) -> int:
        is_number = isinstance(value, int)
        return value if is_number else value.get("shortest_edge") or value.get("height") or 224

    resize = preprocessing.get("size", 224)
    side = own = pixels(resize)
    crops = isinstance(resize, dict) and bool(resize.get("shortest_edge"))
    if share := preprocessing.get("crop_pct"):  # ConvNeXt's way, which ResNet shares
        crops = own < 384
        side = int(own / share) if crops else own
    elif preprocessing.get("do_center_crop") and preprocessing.get("crop_size"):
        own = min(side, pixels(preprocessing["crop_size"]))
        crops = crops or isinstance(resize, int)
    size = size or own
    resample = preprocessing.get("resample", 2)
    return Framing(size, round(side * size / own), "crop" if crops else "squash", resample)
