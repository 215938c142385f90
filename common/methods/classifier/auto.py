"""What the classifier's `auto` preset chooses."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from common.audio import auto as audio
from common.audio.files import AUDIO
from common.core.console import flag, quietly
from common.core.evaluation import FEWEST_TO_CHOOSE_BY
from common.data.cells import is_number
from common.data.reading import Reading, training_reading
from common.data.rows import Row
from common.data.sources.rows_by_split import training_rows
from common.data.tables.labels import NoWeight
from common.methods.classifier.data.hints import make_hints
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.modalities.detection import modality_name, open_modality
from common.methods.classifier.ridge.solving import MOST_SOLVED_CLASSES
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import (
    can_leave_one_out,
    read_labelled,
    with_window_groups,
)
from common.series.io.hints import row_labels
from common.settings.config import Choice
from common.settings.effort import FEWEST_TUNING_STEPS, SAY_WHAT_LEARNS
from common.vision import auto as vision
from common.vision.data.files import IMAGES
from common.vision.harmless_views import is_one_of_each

FEWEST_AT_QUICK = vision.MANY_IMAGES
"""At `quick`, fewer examples get neither a network beside fixed features nor a tuned backbone."""
PASSES_IN_A_STEP = 3
"""What a forward and a backward pass cost, in forward passes."""
TUNING_EPOCHS = 3
FEWEST_FOR_A_NETWORK = 150
SHORT_TRY = {"give_up_at": 100, "eval_every": 100, "patience": 4}
"""A network that suits a small set better than fixed features do shows that within seconds."""
NETWORK_PATIENCE = 8
OF_THE_SERIES_NETWORK = ("width", "distortion", "patience", "init_from")
OF_THE_SOUND_NETWORK = ("width", "init_from")


def choose(config: InputSettings, given: Collection[str]) -> Choice:
    reading = training_reading(config)
    kind = modality_name(config)
    if kind == "series":
        return _for_series(config, given, reading)
    if kind != "images":
        return _as_given(config, given) or _for_sounds(config, given, reading)
    hints = make_hints(config, reading)
    rows = training_rows(config, IMAGES, reading, hints.target)
    try:
        labels = [label for label, _ in map(row_labels(rows, hints), rows)]
    except NoWeight:
        labels = [own for own, _ in map(row_labels(rows, replace(hints, are_numbers=True)), rows)]
    choice = _as_given(config, given) or _for_images(config, given, rows, is_one_of_each(labels))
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
    train = Labelled(item for item in parts["train"] if item.label)
    beside = f"--network blend. {len(train):,} series train a network beside the fixed features"
    if config.effort == "quick" and len(train) >= FEWEST_AT_QUICK:
        return Choice({"network": "blend"}, f"{beside}.")
    if config.tunes(given, len(train)) or config.effort == "best":
        patience = {} if config.fold is not None else {"patience": NETWORK_PATIENCE}
        return Choice({"network": "blend", **patience}, f"{beside}, while that gains.")
    if config.effort == "standard" and _can_judge_a_network(
        config, train, parts.get("val"), scheme
    ):
        reason = f"{beside}, if that clearly gains in {SHORT_TRY['give_up_at']} steps."
        return Choice({"network": "blend", **SHORT_TRY}, reason)
    return Choice(
        {"network": "fixed"},
        f"--network fixed. With {len(train):,} series, a ridge head on fixed features usually "
        "beats a trained network.",
    )


def _can_judge_a_network(
    config: InputSettings, train: Labelled, val: Labelled | None, scheme: LabelScheme
) -> bool:
    if len(train) < FEWEST_FOR_A_NETWORK or config.fold is not None:
        return False
    if val or config.val_fraction is not None:
        return (len(val) if val else len(train) * (config.val_fraction or 0)) >= FEWEST_TO_CHOOSE_BY
    with quietly():
        return can_leave_one_out(with_window_groups(scheme.usable(train, "them")), scheme)


def _for_images(
    config: InputSettings, given: Collection[str], rows: Sequence[Row], is_one_shot: bool
) -> Choice:
    images = vision.image_statistics([row.file for row in rows])
    if small := vision.small_if_better(config, given, images):
        return small
    classes = {row.columns.get("label", row.folder) for row in rows}
    are_too_many = len(classes) > MOST_SOLVED_CLASSES and not _are_measured(classes)
    if are_too_many or config.reads_only_batches:
        return vision.without_features_kept(config, given, images)
    settings: dict[str, Any] = vision.frozen_backbone(config, given, images) | {"head": "ridge"}
    backbone = settings.get("backbone", config.backbone)
    reason = (
        f"{images.count:,} photographs of about {images.side} pixels get a ridge head on {backbone}"
    )
    if is_one_shot:
        settings |= vision.one_shot_views(settings, images)
        return Choice(settings, reason + vision.views_in_words(config, given, settings))
    tuned = f"{reason}, which is then tuned while that gains on the validation data."
    if config.tunes(given, images.count):
        settings |= vision.tuned_backbone(config, given, images)
        return Choice(settings | _tuning_schedule(config, images.count), tuned)
    is_many = config.effort == "quick" and images.count >= FEWEST_AT_QUICK
    if not is_many or SAY_WHAT_LEARNS.intersection(given):
        return Choice(settings, reason + vision.views_in_words(config, given, settings))
    size = settings.get("image_size") or config.image_size or vision.SIZES[-1]
    examples = images.count * images.passes(size) / PASSES_IN_A_STEP
    steps = max(FEWEST_TUNING_STEPS, round(examples / config.batch_size))
    return Choice(settings | {"views": 0, "freeze_backbone": False, "steps": steps}, tuned)


def _tuning_schedule(config: InputSettings, count: int) -> dict[str, Any]:
    return config.tuning_schedule(config.steps_for(count, FEWEST_TUNING_STEPS, TUNING_EPOCHS))


def _are_measured(labels: Collection[str]) -> bool:
    return all(map(is_number, labels)) and any("." in label for label in labels)


def _for_sounds(config: InputSettings, given: Collection[str], reading: Reading) -> Choice:
    named = config.pretrained_part or ("small" if {"encoder", "backbone"} & set(given) else None)
    if small := audio.small_if_asked(named, given, OF_THE_SOUND_NETWORK, config.effort):
        return small
    encoder = named or audio.encoder_for(config.effort)
    settings: dict[str, Any] = {"freeze_backbone": True} | ({} if named else {"encoder": encoder})
    if config.reads_only_batches:
        return Choice(settings, f"sounds train a head on the frozen {encoder}.")
    settings["head"], reason = "ridge", f"sounds get a ridge head on several layers of {encoder}"
    target = replace(make_hints(config, reading).target, takes_stretches=True)
    count = len(training_rows(config, AUDIO, reading, target))
    if not config.tunes(given, count):
        return Choice(settings, f"{reason}.")
    settings |= {"freeze_backbone": False, **_tuning_schedule(config, count)}
    return Choice(settings, f"{reason}, which is then tuned while that gains.")
