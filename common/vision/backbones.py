"""Making the backbone and the augmentation that the settings, a run or an export describe."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from common.core.errors import UserError, first_line
from common.data.reading import training_reading
from common.data.sources.opening import open_source
from common.data.sources.rows_by_split import all_rows
from common.data.splits.names import split_of_path
from common.models import pretrained
from common.models.exported import (
    WEIGHTS,
    first_misfit,
    read_known_format,
    read_weights,
    refuse_nan,
    with_todays_names,
)
from common.models.pretrained import add_adapters, merge_adapters
from common.models.sharing import local_path
from common.settings.config import Config
from common.settings.sections import ReadingSettings
from common.vision import mobilenet
from common.vision.adapted import ADAPTED, AdaptedEncoder
from common.vision.augmentation import Augmentation
from common.vision.banded import BANDED, BandedEncoder
from common.vision.encoders import ImageEncoder, ResNet, SmallResNet
from common.vision.files import IMAGES, Bands
from common.vision.hub_encoder import HubImageEncoder, locate_backbone
from common.vision.inputs import measure_bands
from common.vision.joined import JOINED, JoinedEncoder
from common.vision.settings import BUILT_IN, FrameSettings, ImageSettings

# Making a backbone: from its name, from a trained run, or again from its description.

PREFIX = "encoder."


def built_in(name: str, size: int | None, width: int) -> dict[str, Any]:
    """Describe a network that starts from nothing. Its layers follow the size it is made for."""
    return {"built_in": name, "width": width, "made_for": size or (32 if name == "small" else 224)}


def remade(described: Mapping[str, Any], size: int | None) -> ImageEncoder:
    """Make the network that an encoder's `assets` describe, with fresh weights."""
    size = size or described.get("size")
    name = described.get("built_in")
    encoder: ImageEncoder
    if ADAPTED in described:
        encoder = AdaptedEncoder(remade(described[ADAPTED], size), described["adapter_size"])
    elif JOINED in described:
        first, second = described[JOINED]
        encoder = JoinedEncoder(remade(first, size), remade(second, None))
    elif BANDED in described:
        encoder = BandedEncoder(remade(described[BANDED], size), Bands(**described["bands"]))
    elif name == mobilenet.NAME:
        encoder = mobilenet.MobileNet(size)
    elif name:
        made_for = described["made_for"]
        width = described["width"]
        encoder = (
            SmallResNet(made_for, width) if name == "small" else ResNet(made_for, int(name[-2:]))
        )
        if size and size != made_for:
            encoder.frame(replace(encoder.framing, size=size, side=size))
            encoder.measure()
    else:
        return _with_size(HubImageEncoder.remake(described, size), described.get("size"))
    encoder.assets = described
    return encoder


def _with_size(encoder: ImageEncoder, size: int | None) -> ImageEncoder:
    encoder.assets = {**encoder.assets, "size": size} if size else encoder.assets
    return encoder


def load_pretrained(
    name: str, size: int | None, follows_processor: bool = True, flag: str = "--backbone"
) -> ImageEncoder:
    """Load a backbone by its name, its Hub id, its folder, or the run that trained it."""
    if folder := run_model(name, flag):
        return _of_run(folder, size, f"{flag} {name}")
    if name == mobilenet.NAME:
        return mobilenet.MobileNet.load(size)
    located = locate_backbone(name, (*BUILT_IN, mobilenet.NAME))
    return HubImageEncoder.load(located, size, follows_processor)


def run_model(name: str, flag: str = "--backbone") -> Path | None:
    """Return the `model/` that a name stands for, if it is a run's or a shared model's."""
    path = local_path(name)
    if folder := next((f for f in (path / "model", path) if (f / "model.json").is_file()), None):
        return folder
    if (path / "run.json").is_file() or (path.resolve().parent.parent / "run.json").is_file():
        raise UserError(
            f"{flag} {name} has no model/ of its own. Name a run that has ended or is paused."
        )
    return None


def _of_run(folder: Path, size: int | None, given: str) -> ImageEncoder:
    described = read_known_format(folder / "model.json", given).get("assets", {}).get("backbone")
    if described is None:
        raise UserError(f"{given} has no image encoder. Name a run that was trained on images.")
    settings = yaml.safe_load((folder / "config.yaml").read_bytes())
    own_size = settings["image_size"]
    described = described or built_in(settings["backbone"], own_size, settings["width"])
    encoder = remade({**described, "size": own_size} if own_size else described, size)
    if rank := settings.get("lora_rank"):
        add_adapters(encoder, rank)
    weights = read_weights(folder / WEIGHTS)
    refuse_nan(weights, folder / WEIGHTS)
    encoder_weights = {
        n.removeprefix(PREFIX): tensor for n, tensor in weights.items() if n.startswith(PREFIX)
    }
    try:
        encoder.load_state_dict(with_todays_names(encoder_weights, encoder))
    except RuntimeError as error:
        raise UserError(
            f"{given} has an encoder that its own script has changed ({first_misfit(error)}). "
            "Give it to that script as --init-from."
        ) from None
    merge_adapters(encoder)
    for part in encoder.modules():
        if isinstance(part, ImageEncoder):
            part.is_trained = True
    return encoder.requires_grad_(True)


def size_of_run(name: str, flag: str = "--backbone") -> int | None:
    """Return the image size that a run's encoder knows, or None if `name` is no run."""
    folder = run_model(name, flag)
    return _of_run(folder, None, f"{flag} {name}").framing.size if folder else None


# The parts that the image settings describe: the backbone, the augmentation and the reader.


def make_image_encoder(
    config: ImageSettings, assets: Mapping[str, Any] | None = None
) -> ImageEncoder:
    """Make the backbone. With an export's `assets` nothing is downloaded, and it has no weights."""
    encoder = _backbone(config, assets)
    width = config.image_width if isinstance(config, FrameSettings) else None
    if not assets and (bands := bands_of_data(config)):
        if not (known := encoder.framing.bands):
            encoder = BandedEncoder(encoder, bands)
        elif config.bands != "all" and list(known.numbers) != bands.numbers:
            raise UserError(f"--backbone {config.backbone} has its own bands. Leave out --bands.")
    framing = encoder.framing.fitted(config.image_fit, width)
    if config.fast_jpeg:
        framing = replace(framing, jpeg_margin=1)
    encoder.frame(replace(framing, drops_bands=config.bands == "rgb"))
    if width:
        try:
            encoder.measure()
        except (RuntimeError, ValueError, AssertionError) as error:
            raise UserError(
                f"--backbone {config.backbone} cannot take --image-width {width}: "
                f"{first_line(error)}. Leave that out."
            ) from None
    return encoder


def bands_of_data(config: ReadingSettings) -> Bands | None:
    """Measure the bands on the first `--data`, without its validation and test folders."""
    if config.bands == "rgb" or not (isinstance(config, Config) and config.data):
        return None
    reading = training_reading(config)

    def measure() -> Bands | None:
        source = open_source(config.data_sources[0], IMAGES, reading)
        if source.dataset:
            files = [row.file for row in source.dataset.get("train") or all_rows(source.dataset)]
        else:
            files = [file for file in source.files if file.suffix in IMAGES.suffixes]
            files = [f for f in files if split_of_path(f.name) not in ("val", "test")] or files
        return measure_bands(config.bands, files, reading)

    return reading.once(("bands", config.bands), measure)


def _backbone(config: ImageSettings, assets: Mapping[str, Any] | None) -> ImageEncoder:
    if described := assets and assets.get("backbone"):
        return remade(described, config.image_size)
    if config.backbone in BUILT_IN:
        if config.second_backbone:
            raise UserError("--second-backbone needs a pretrained --backbone beside it.")
        return remade(built_in(config.backbone, config.image_size, config.width), None)
    encoder = load_pretrained(config.backbone, config.image_size, config.follow_processor)
    if name := config.second_backbone:
        encoder = JoinedEncoder(encoder, load_pretrained(name, None, flag="--second-backbone"))
    if config.keep_statistics:
        pretrained.freeze_statistics(encoder)
    return encoder


def make_augmentation(config: ImageSettings, size: int) -> Augmentation:
    """Return the augmentation that the settings describe, for views of this size."""
    augment = Augmentation(
        size,
        min_crop=config.min_crop,
        flip=config.flip,
        warp=config.warp,
        jitter=config.jitter,
        greyscale=config.greyscale,
        blur=config.blur,
    )
    if isinstance(config, FrameSettings):
        return replace(augment, width=config.image_width, erase=config.erase)
    return augment
