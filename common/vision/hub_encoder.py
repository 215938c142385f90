"""A vision model of transformers as an image encoder, with its own preprocessing."""

import inspect
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from common.core.errors import UserError, first_line, suggest
from common.models import pretrained
from common.vision.data.files import Framing
from common.vision.encoders import ImageEncoder


class HubImageEncoder(ImageEncoder):
    def __init__(self, network: Any, preprocessing: Mapping[str, Any], size: int | None) -> None:
        normalises = preprocessing.get("do_normalize", True)
        mean, std = (preprocessing.get(name, 0.5) for name in ("image_mean", "image_std"))
        super().__init__(_framing(preprocessing, size), *((mean, std) if normalises else (0, 1)))
        if any(name.startswith("pooler.") for name, _ in network.named_parameters()):
            network.pooler = None  # unused here, and random where the file has none
        self.network = network
        self.assets = {"model": pretrained.describe_model(network), "preprocessing": preprocessing}
        resizes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        resizes |= network.config.model_type.startswith(("clip", "siglip"))
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        names = [name.rpartition(".")[2] for name, _ in network.named_parameters()]
        self._has_class_token = bool({"cls_token", "class_embedding"} & set(names))
        self.measure()

    @classmethod
    def load(cls, name: str, size: int | None) -> "HubImageEncoder":
        with pretrained.loading(name, "--backbone") as transformers:
            network = pretrained.load_model(transformers.AutoModel, name)
            network = getattr(network, "vision_model", network)  # CLIP and its kin have two towers
            if network.main_input_name != "pixel_values":
                raise UserError(f"--backbone {name} is not an image model. Choose one that is.")
            if network.config.model_type == "timm_wrapper":  # which has no processor's file
                preprocessing = _timm_preprocessing(network.config.pretrained_cfg)
            else:
                # The processor's class would need torchvision; its settings say all that matters.
                preprocessing, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        try:
            return cls(network, preprocessing, size)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"--backbone {name} cannot take these images: {first_line(error)}. Try its own "
                f"size, by leaving out --image-size."
            ) from None

    @classmethod
    def remake(cls, assets: Mapping[str, Any], size: int | None) -> "HubImageEncoder":
        network = pretrained.remake_model("AutoModel", assets["model"])
        return cls(network, assets["preprocessing"], size)

    def places(self, x: Tensor) -> Tensor:
        return _as_places(self.network(pixel_values=x, **self._options).last_hidden_state)

    def groups(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the class token, mean and spread of several layers.

        The last layer tells what a thing is, and earlier ones still know its colour and texture.
        """
        options = self._options | {"output_hidden_states": True}
        outputs = self.network(pixel_values=self.normalised(pixels), **options)
        states = pretrained.some_layers([_as_places(state) for state in outputs.hidden_states])
        if not self._has_class_token:
            return pretrained.pooled_layers(states)
        tokens = {f"layer {depth}/class": state[:, 0] for depth, state in states.items()}
        return tokens | pretrained.pooled_layers({at: own[:, 1:] for at, own in states.items()})

    def pool(self, places: Tensor) -> Tensor:
        return places[:, 0] if self._has_class_token else places.mean(1)

    def layers(self) -> list[nn.Module]:
        return pretrained.layers_of(self.network)


def _as_places(hidden: Tensor) -> Tensor:
    return hidden.flatten(2).transpose(1, 2) if hidden.ndim == 4 else hidden


def locate_backbone(name: str, built_in: tuple[str, ...]) -> str:
    """Return a backbone's folder or Hub id. It may be a name of timm's, like convnext_tiny."""
    may_be_timms = bool(re.fullmatch(r"(timm/)?[a-z][\w.]*", name)) and not Path(name).is_dir()
    if may_be_timms and find_spec("timm"):
        import timm

        if (
            timm.is_model(name)
            and (found := timm.models.get_pretrained_cfg(name))
            and found.hf_hub_id
        ):
            return found.hf_hub_id
    elif may_be_timms and re.search(r"[/_.\d]", name):
        raise UserError(
            f"--backbone {name} looks like one of timm's models, which need timm: pip install timm."
            f"{suggest(name, built_in)}"
        )
    return pretrained.locate(name, "--backbone", built_in)


def _timm_preprocessing(settings: Mapping[str, Any]) -> dict[str, Any]:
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


def _framing(preprocessing: Mapping[str, Any], size: int | None) -> Framing:
    """Return the processor's resize and centre crop, scaled to `size` if one is asked for."""

    def pixels(value: Any) -> int:
        is_number = isinstance(value, int)
        return value if is_number else value.get("shortest_edge") or value.get("height") or 224

    resize = preprocessing.get("size", 224)
    side = own = pixels(resize)
    crops = isinstance(resize, dict) and "shortest_edge" in resize
    if share := preprocessing.get("crop_pct"):  # ConvNeXt's way, which ResNet shares
        crops = own < 384
        side = int(own / share) if crops else own
    elif preprocessing.get("do_center_crop") and "crop_size" in preprocessing:
        own = min(side, pixels(preprocessing["crop_size"]))
        crops = crops or isinstance(resize, int)
    size = size or own
    resample = preprocessing.get("resample", 2)
    return Framing(size, round(side * size / own), "crop" if crops else "squash", resample)
