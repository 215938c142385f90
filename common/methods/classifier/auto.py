"""What the classifier's `auto` preset chooses."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from common.audio import auto as audio
from common.core.console import flag
from common.data.cells import is_number
from common.data.reading import Reading, training_reading
from common.data.rows import Row
from common.data.sources.rows_by_split import training_rows
from common.data.tables.labels import NoWeight
from common.methods.classifier.data.hints import make_hints
from common.methods.classifier.modalities.detection import modality_name, open_modality
from common.methods.classifier.ridge.solving import MOST_SOLVED_CLASSES
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import read_labelled
from common.series.io.hints import row_labels
from common.settings.config import Choice
from common.vision import auto as vision
from common.vision.data.files import IMAGES

FEWEST_FOR_A_NETWORK = 2000
"""Below this a network usually adds little to the fixed features, at many times their cost."""
FEWEST_TO_TUNE = 2000
"""Below this, more views are the better use of the time, and too few can be spared to validate."""
PASSES_IN_A_STEP = 3
"""What a forward and a backward pass cost, in forward passes."""
OF_THE_SERIES_NETWORK = ("width", "distortion", "patience", "init_from")
OF_THE_SOUND_NETWORK = ("width", "init_from")


def choose(config: InputSettings, given: Collection[str]) -> Choice:
    reading = training_reading(config)
    kind = modality_name(config)
    if kind == "series":
        return _for_series(config, given, reading)
    if kind != "images":
        return _as_given(config, given) or _for_sounds(config, given)
    hints = make_hints(config, reading)
    rows = training_rows(config, IMAGES, reading, hints.target)
    choice = _as_given(config, given) or _for_images(config, given, rows)
    try:
        labels = [label for label, _ in map(row_labels(rows, hints), rows)]
    except NoWeight:
        labels = [own for own, _ in map(row_labels(rows, replace(hints, are_numbers=True)), rows)]
    return vision.with_harmless_views(choice, config, given, [row.file for row in rows], labels)


def _as_given(config: InputSettings, given: Collection[str]) -> Choice | None:
    """Return the choice for images or sounds that `--init-from` or `--head` has made."""
    if "init_from" in given and "head" in given:
        return Choice({"freeze_backbone": config.head == "ridge"}, "the network of --init-from.")
    if "init_from" in given or (
        config.head == "linear" and "head" in given and config.pretrained_part
    ):
        return Choice.small(f"{flag('init_from' if 'init_from' in given else 'head')} is given")
    return None


def _for_series(config: InputSettings, given: Collection[str], reading: Reading) -> Choice:
    if "network" in given:
        if config.network in ("residual", "inception"):
            return Choice.small(f"--network is {config.network}")
        return Choice({}, f"--network {config.network}, as given.")
    if own := [name for name in OF_THE_SERIES_NETWORK if name in given]:
        return Choice.small(f"{flag(own[0])} is given")
    modality = open_modality(config)
    parts, scheme = read_labelled(config, modality, reading)
    if len(scheme.classes) > MOST_SOLVED_CLASSES:
        return Choice.small(f"{len(scheme.classes):,} classes are too many to solve a head for")
    count = len(parts["train"])
    if count < FEWEST_FOR_A_NETWORK:
        return Choice(
            {"network": "fixed"},
            f"--network fixed. With {count:,} series, a ridge head on fixed features usually beats "
            "a trained network.",
        )
    return Choice(
        {"network": "blend"},
        f"--network blend. {count:,} series are enough to train a network beside fixed features.",
    )


def _for_images(config: InputSettings, given: Collection[str], rows: Sequence[Row]) -> Choice:
    images = vision.image_statistics([row.file for row in rows])
    if small := vision.small_if_better(config, given, images):
        return small
    classes = {row.columns.get("label", row.folder) for row in rows}
    if config.stream or (len(classes) > MOST_SOLVED_CLASSES and not _are_measured(classes)):
        return vision.without_features_kept(config, given, images)
    settings: dict[str, Any] = vision.frozen_backbone(config, given, images) | {"head": "ridge"}
    backbone = settings.get("backbone", config.backbone)
    reason = (
        f"{images.count:,} photographs of about {images.side} pixels get a ridge head on {backbone}"
    )
    says_what_learns = {"freeze_backbone", "lora_rank", "tune_blocks"} & set(given)
    if images.count < FEWEST_TO_TUNE or says_what_learns:
        return Choice(settings, f"{reason}, from {settings['views']} more views of each.")
    size = settings.get("image_size") or config.image_size or vision.SIZES[-1]
    epochs = images.passes(size) / PASSES_IN_A_STEP
    settings |= {"views": 0, "freeze_backbone": False}
    settings["steps"] = max(100, round(epochs * images.count / config.batch_size))
    return Choice(settings, f"{reason}, which is then tuned, as there are enough of them.")


def _are_measured(labels: Collection[str]) -> bool:
    return all(map(is_number, labels)) and any("." in label for label in labels)


def _for_sounds(config: InputSettings, given: Collection[str]) -> Choice:
    named = config.pretrained_part or ("small" if {"encoder", "backbone"} & set(given) else None)
    if small := audio.small_if_asked(named, given, OF_THE_SOUND_NETWORK):
        return small
    settings = {"freeze_backbone": True} | ({} if named else {"encoder": audio.ENCODER})
    if config.stream:
        return Choice(settings, f"sounds train a head on the frozen {named or audio.ENCODER}.")
    return Choice(
        settings | {"head": "ridge"},
        f"sounds get a ridge head on several layers of {named or audio.ENCODER}.",
    )
