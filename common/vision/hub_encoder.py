"""A vision model of transformers as an image encoder, with its own preprocessing."""

import inspect
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import InterpolatingOnCpu
from common.core.errors import UserError, first_line, suggest
from common.core.evaluation import evaluating
from common.models import pretrained
from common.vision.encoders import ImageEncoder, pooled_with_middle
from common.vision.files import Framing

# What a pretrained backbone's own processor does to an image.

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
    side = crop_size = pixels(resize)
    crops = isinstance(resize, dict) and bool(resize.get("shortest_edge"))
    if share := preprocessing.get("crop_pct"):  # ConvNeXt's way, which ResNet shares
        crops = crop_size < 384
        side = int(crop_size / share) if crops else crop_size
    elif preprocessing.get("do_center_crop") and preprocessing.get("crop_size"):
        crop_size = min(side, pixels(preprocessing["crop_size"]))
        crops = crops or isinstance(resize, int)
    size = size or crop_size
    resample = preprocessing.get("resample", 2)
    return Framing(size, round(side * size / crop_size), "crop" if crops else "squash", resample)


# A vision model of transformers as an image encoder, with its own preprocessing.

RGB = [0, 1, 2]
PATCH_DEPTHS = (1 / 3, 2 / 3, 1)


@dataclass(frozen=True)
class Tokens:
    """How a family lays out its last hidden state, and sums it up."""

    leading: int
    """The tokens before the patches: the class token, and any registers."""
    pooling: str
    """`class`, `mean`, or a key of `FAMILY_POOLING`."""
    is_channels_last: bool = False
    leads_only_last: bool = False
    """Whether the earlier layers come without the leading tokens, as timm's do."""
    favours_centre: bool = False
    """Whether a layer's patches are also pooled with those in the middle weighed most."""

    @classmethod
    def first_or_mean(cls, network: Any) -> "Tokens":
        """Tell only whether the network has a class token."""
        names = {name.rpartition(".")[2] for name, _ in network.named_parameters()}
        return cls(1, "class") if {"cls_token", "class_embedding"} & names else cls(0, "mean")

    @classmethod
    def of(cls, network: Any) -> "Tokens":
        """Find out how a network lays out its tokens."""
        plain = cls.first_or_mean(network)
        config = network.config
        if model := getattr(network, "timm_model", None):
            pooling = "mean" if getattr(model, "global_pool", "") == "avg" else plain.pooling
            leading = getattr(model, "num_prefix_tokens", plain.leading)
            return cls(
                leading, pooling, getattr(model, "output_fmt", "") == "NHWC", leading > 0, True
            )
        is_distilled = any("distillation_token" in name for name, _ in network.named_parameters())
        leading = plain.leading + is_distilled + getattr(config, "num_register_tokens", 0)
        family = config.model_type.removesuffix("_vision_model")
        return cls(
            leading, family if family in FAMILY_POOLING else plain.pooling, favours_centre=True
        )


FAMILY_POOLING: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "beit": lambda network, places: network.pooler(places),
    "clip": lambda network, places: network.post_layernorm(places[:, 0]),
    "convnext": lambda network, places: network.layernorm(places.mean(1)),
    "convnextv2": lambda network, places: network.layernorm(places.mean(1)),
    "siglip": lambda network, places: network.head(places),
}


class HubImageEncoder(ImageEncoder):
    """A vision model of transformers, or of timm, as an image encoder."""

    def __init__(
        self, network: Any, preprocessing: Mapping[str, Any], size: int | None, tokens: Tokens
    ) -> None:
        normalises = preprocessing.get("do_normalize", True)
        mean, std = (preprocessing.get(name, 0.5) for name in ("image_mean", "image_std"))
        super().__init__(framing_of(preprocessing, size), *((mean, std) if normalises else (0, 1)))
        has_pooler = any(name.startswith("pooler.") for name, _ in network.named_parameters())
        if has_pooler and tokens.pooling != "beit":
            network.pooler = None  # unused here, and random where the file has none
        self._masks = network.config.model_type == "vit_mae"
        if self._masks:  # or it drops patches at random, in eval mode too
            network.config.mask_ratio = 0.0
        self.network = network
        self.tokens = tokens
        self._order = preprocessing.get("channel_order", RGB)
        self.assets = {
            "model": pretrained.describe_model(network),
            "preprocessing": preprocessing,
            "tokens": asdict(tokens),
        }
        resizes = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
        resizes |= network.config.model_type.startswith(("clip", "siglip"))
        self._options = {"interpolate_pos_encoding": True} if resizes else {}
        self.measure()

    @classmethod
    def load(cls, name: str, size: int | None, follows_processor: bool = True) -> "HubImageEncoder":
        with pretrained.loading(name, "--backbone") as transformers:
            network = pretrained.load_model(transformers.AutoModel, name, ["mask_token"])
            network = getattr(network, "vision_model", network)  # CLIP and its kin have two towers
            if network.main_input_name != "pixel_values":
                raise UserError(f"--backbone {name} is not an image model. Choose one that is.")
            if network.config.model_type == "timm_wrapper":  # which has no processor's file
                preprocessing = timm_preprocessing(network.config.pretrained_cfg)
            elif follows_processor:
                preprocessing = measured_preprocessing(transformers, name)
            else:
                preprocessing, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        tokens = Tokens.of(network) if follows_processor else Tokens.first_or_mean(network)
        try:
            encoder = cls(network, preprocessing, size, tokens)
        except (RuntimeError, ValueError, AssertionError, AttributeError, TypeError) as error:
            remedy = "Try its own size, by leaving out --image-size" if size else "Choose another"
            raise UserError(
                f"--backbone {name} cannot take these images: {first_line(error)}. {remedy}."
            ) from None
        encoder._check(name)
        return encoder

    @classmethod
    def remake(cls, assets: Mapping[str, Any], size: int | None) -> "HubImageEncoder":
        """Make the encoder that an export's `assets` describe, with fresh weights."""
        network = pretrained.remake_model("AutoModel", assets["model"])
        stored = assets.get("tokens")
        tokens = Tokens(**stored) if stored else Tokens.first_or_mean(network)
        return cls(network, assets["preprocessing"], size, tokens)

    def _check(self, name: str) -> None:
        """Refuse a model whose features of one image differ from call to call."""
        side = self.framing.size
        pixels = (torch.arange(side * side * 3) % 251).byte().view(1, side, side, 3)
        with evaluating(self), torch.random.fork_rng(devices=[]):
            first = self(pixels)
            second = self(pixels)
        if not torch.allclose(first, second, rtol=1e-3, atol=1e-5):
            raise UserError(f"--backbone {name} gives random features. Choose another.")

    @property
    def text_group(self) -> str | None:
        return "output" if self.tokens.pooling == "siglip" else None

    def normalised(self, pixels: Tensor) -> Tensor:
        return super().normalised(pixels if self._order == RGB else pixels[..., self._order])

    def _outputs(self, x: Tensor, **options: Any) -> Any:
        if self._masks:  # it orders its patches by this noise
            patches = math.prod(side // self.network.config.patch_size for side in x.shape[2:])
            options["noise"] = torch.arange(patches, device=x.device).to(x).expand(x.shape[0], -1)
        is_exact = x.is_cuda and torch.are_deterministic_algorithms_enabled()
        with InterpolatingOnCpu() if is_exact else nullcontext():  # the position embedding
            return self.network(pixel_values=x, **self._options, **options)

    def places(self, x: Tensor) -> Tensor:
        return self._last_places(self._outputs(x))

    def _last_places(self, outputs: Any) -> Tensor:
        hidden = outputs.last_hidden_state
        return hidden.flatten(1, 2) if self.tokens.is_channels_last else _as_places(hidden)

    def groups(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the class token, mean and spread of several layers.

        The last layer tells what a thing is, and earlier ones still know its colour and texture.
        """
        outputs = self._outputs(self.normalised(pixels), output_hidden_states=True)
        states = pretrained.some_layers([_as_places(state) for state in outputs.hidden_states])
        leading = self.tokens.leading
        groups = {}
        are_patches_alone = self.tokens.leads_only_last
        if are_patches_alone or self.tokens.pooling in FAMILY_POOLING:
            groups["output"] = self.pool(self._last_places(outputs))
        if are_patches_alone or not leading:
            return groups | self._pooled(states)
        groups |= {f"layer {depth}/class": state[:, 0] for depth, state in states.items()}
        patches = {depth: state[:, leading:] for depth, state in states.items()}
        return groups | self._pooled(patches)

    def whole_and_patches(self, pixels: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Put several layers side by side. Early ones see a scratch, and late ones a wrong part."""
        leading = self.tokens.leading
        if not leading or self.tokens.leads_only_last:
            return super().whole_and_patches(pixels)
        states = self._outputs(self.normalised(pixels), output_hidden_states=True).hidden_states
        depths = [round(share * (len(states) - 1)) for share in PATCH_DEPTHS]
        layers = [F.layer_norm(states[depth].float(), [self.features]) for depth in depths]
        tokens = torch.cat(layers, dim=2).to(self.mean.dtype)
        return {"class": tokens[:, 0]}, tokens[:, leading:]

    def _pooled(self, patches: Mapping[int, Tensor]) -> dict[str, Tensor]:
        (height, width, _) = self.framing.shape
        groups: dict[str, Tensor] = {}
        for states in pretrained.of_one_shape(patches):
            count = int(next(iter(states.values())).shape[1])
            rows = round(math.sqrt(count * height / width))
            is_grid = count % rows == 0 and (height != width or rows**2 == count)
            if self.tokens.favours_centre and is_grid:
                groups |= pooled_with_middle(states, rows)
            else:
                groups |= pretrained.pooled_layers(states)
        wholes = {name: group for name, group in groups.items() if name.endswith("/whole")}
        return {name: group for name, group in groups.items() if name not in wholes} | wholes

    def pool(self, places: Tensor) -> Tensor:
        if family_pooling := FAMILY_POOLING.get(self.tokens.pooling):
            return family_pooling(self.network, places)
        if self.tokens.pooling == "class":
            return places[:, 0]
        return places[:, self.tokens.leading :].mean(1)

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
            f"--backbone {name} looks like one of timm's models, which need timm, and a "
            "torchvision of the same build as torch. From the index that torch came from: pip "
            f"install --force-reinstall torch torchvision timm.{suggest(name, built_in)}"
        )
    return pretrained.locate(name, "--backbone", built_in)
