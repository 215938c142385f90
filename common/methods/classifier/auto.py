"""What the classifier's `auto` preset chooses."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from common.audio.files import AUDIO
from common.audio.settings import encoder_of_sounds
from common.core.console import flag, notice, quietly
from common.core.evaluation import MIN_TO_CHOOSE_BY, Evaluator
from common.data.cells import is_number
from common.data.examples import ExampleSet
from common.data.reader_options import ReaderOptions, row_labels
from common.data.reading import Reading, training_reading
from common.data.rows import Row
from common.data.sources.opening import open_source
from common.data.sources.rows_by_split import all_rows, read_source, training_rows
from common.data.tables.labels import Label, NoWeight
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.model import MAX_SOLVED_CLASSES
from common.methods.classifier.normal_auto import choose_for_normal
from common.methods.classifier.options import make_reader_options
from common.methods.classifier.settings import NOT_WITH_WISE_FT, InputSettings
from common.methods.classifier.splitting import (
    can_leave_one_out,
    lacks_labels,
    read_labelled,
    with_window_groups,
)
from common.modalities import modality_name, open_modality
from common.models.pretrained import require
from common.settings.config import Choice
from common.settings.defaults import MANY_EXAMPLES, SAY_WHAT_LEARNS
from common.vision import auto as vision
from common.vision.backbones import load_pretrained
from common.vision.comparison import Backbones, choose_backbones
from common.vision.files import IMAGES
from common.vision.label_preserving import is_one_of_each
from common.vision.settings import is_pretrained

MIN_AT_QUICK = vision.MANY_IMAGES
"""At `quick`, fewer examples get neither a network beside fixed features nor fine-tuning."""
PASSES_IN_A_STEP = 3
"""What a forward and a backward pass cost, in forward passes."""
PLAIN_CROPS = {"min_crop": 0.7, "flip": 0, "jitter": 0, "warp": 0}
"""Views that leave nearly any label as it is."""
STUDENT = "a student of a classifier"
TAUGHT_MUCH = "a student with many pictures"
MIN_TO_TUNE_A_STUDENT = 300
RATE_OF_OTHER_STUDENTS = 1e-4
"""A transformer does not bear MobileNet's learning rate."""
STUDENT_SIZE = 288
"""MobileNet gains from this even on pictures of 224 pixels, and is still fast."""
MIN_FOR_A_NETWORK = 150
SHORT_TRY = {"give_up_at": 100, "eval_every": 100, "patience": 4}
"""A network that suits a small set better than fixed features do shows that within seconds."""
NETWORK_PATIENCE = 8
OF_THE_SERIES_NETWORK = ("width", "distortion", "patience", "init_from")
OF_THE_SOUND_NETWORK = ("width", "init_from")


def choose(config: InputSettings, given: Collection[str]) -> Choice:
    """Look at the data, and pick the rows of the recipe's defaults that suit it."""
    if config.labels == "normal":
        return choose_for_normal(config, given)
    for_kind = {"series": _for_series, "audio": _for_sounds, "images": _for_images}
    return for_kind[modality_name(config)](config, given, training_reading(config))


def _for_images(config: InputSettings, given: Collection[str], reading: Reading) -> Choice:
    options = make_reader_options(config, reading)
    rows = training_rows(config, IMAGES, reading, options.target)
    labels = _labels_of(rows, options)
    choice = _as_given(config, given) or _for_photographs(config, given, rows, labels, reading)
    return vision.with_label_preserving_views(
        choice, config, given, [row.file for row in rows], labels
    )


def _labels_of(rows: Sequence[Row], options: ReaderOptions) -> list[Label]:
    try:
        return [label for label, _ in map(row_labels(rows, options), rows)]
    except NoWeight:
        read = row_labels(rows, replace(options, are_numbers=True))
        return [label for label, _ in map(read, rows)]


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
    if named := [name for name in OF_THE_SERIES_NETWORK if name in given]:
        return Choice.small(f"{flag(named[0])} is given")
    modality = open_modality(config)
    parts, scheme = read_labelled(config, modality, reading)
    if len(scheme.classes) > MAX_SOLVED_CLASSES:
        return Choice.small(f"{len(scheme.classes):,} classes are too many to solve a head for")
    train = ExampleSet(example for example in parts["train"] if example.label)
    beside = f"--network blend. {len(train):,} series train an ensemble: a network beside a probe"
    if config.effort == "quick" and len(train) >= MIN_AT_QUICK:
        return Choice({"network": "blend"}, f"{beside}.")
    if config.fine_tunes(given, len(train)) or config.effort == "best":
        patience = {} if config.fold is not None else {"patience": NETWORK_PATIENCE}
        return Choice({"network": "blend", **patience}, f"{beside}, while that gains.")
    if config.effort == "standard" and _can_judge_a_network(
        config, train, parts.get("val"), scheme
    ):
        reason = f"{beside}, if that clearly gains in {SHORT_TRY['give_up_at']} steps."
        return Choice({"network": "blend", **SHORT_TRY}, reason)
    settings = config.defaults_for("series")
    return Choice(
        settings,
        f"--network {settings['network']}. With {len(train):,} series, a linear probe on fixed "
        "features usually beats a trained network.",
    )


def _can_judge_a_network(
    config: InputSettings, train: ExampleSet, val: ExampleSet | None, scheme: LabelScheme
) -> bool:
    if len(train) < MIN_FOR_A_NETWORK or config.fold is not None:
        return False
    if val or config.val_fraction is not None:
        return (len(val) if val else len(train) * (config.val_fraction or 0)) >= MIN_TO_CHOOSE_BY
    with quietly():
        return can_leave_one_out(with_window_groups(scheme.usable(train, "them")), scheme)


def _for_student(
    config: InputSettings, given: Collection[str], images: vision.ImageStatistics
) -> Choice:
    """Take a linear probe, and fine-tune where there are pictures enough to tell if that gains."""
    count = images.count + _pool_size(config)
    settings: dict[str, Any] = vision.frozen_backbone(config, given, replace(images, count=count))
    settings |= config.defaults_for(STUDENT)
    if "backbone" in given:
        del settings["backbone"]
    elif images.side >= vision.SIZES[-1] and "image_size" not in given:
        settings["image_size"] = STUDENT_SIZE
    if not is_pretrained(student := settings.get("backbone", config.backbone)):
        return Choice.small(f"--backbone is {student}")
    require(lambda: load_pretrained(student, None))
    pool = f" and {count - images.count:,} unlabelled ones" if count > images.count else ""
    reason = (
        f"{images.count:,} photographs{pool} teach {student} what {config.teacher} says of them"
    )
    tunes = count >= MIN_TO_TUNE_A_STUDENT and config.effort != "quick" and config.val_fraction != 0
    tunes &= not SAY_WHAT_LEARNS.union(NOT_WITH_WISE_FT).intersection(given)
    if not (config.wise_ft if "wise_ft" in given else tunes):
        return Choice(settings, reason + vision.views_in_words(config, given, settings))
    settings |= config.defaults_for(TAUGHT_MUCH)
    if "backbone" in given:
        settings["lr"] = RATE_OF_OTHER_STUDENTS
    if not {"steps", "epochs"}.intersection(given):
        settings["steps"] = config.default_steps(TAUGHT_MUCH, count)
    return Choice(settings, f"{reason}. It is fine-tuned, if that brings it closer to its teacher.")


def _pool_size(config: InputSettings) -> int:
    if not config.unlabelled_data:
        return 0
    source = open_source(config.unlabelled_data, IMAGES, Reading())
    return len(all_rows(source.dataset) if source.dataset else source.files)


def _for_photographs(
    config: InputSettings,
    given: Collection[str],
    rows: Sequence[Row],
    labels: Sequence[Label],
    reading: Reading,
) -> Choice:
    files = [row.file for row in rows]
    images = vision.image_statistics(files)
    if config.teacher:
        return _for_student(config, given, images)
    if not config.classes and (small := vision.small_if_better(config, given, images)):
        return small
    classes = {row.columns.get("label", row.folder) for row in rows}
    are_too_many = len(classes) > MAX_SOLVED_CLASSES and not _are_measured(classes)
    if are_too_many or config.reads_only_batches:
        return vision.without_features_kept(config, given, images)
    settings: dict[str, Any] = vision.frozen_backbone(config, given, images)
    is_zero_shot = lacks_labels(config, labels, reading)
    is_one_shot = is_one_of_each(labels) and not is_zero_shot
    labelled = sum(map(bool, labels)) if config.classes else images.count
    fine_tunes = config.fine_tunes(given, labelled) and not (is_one_shot or is_zero_shot)
    is_asked = bool(SAY_WHAT_LEARNS.intersection(given)) and config.trains_backbone
    backbones = Backbones({})
    may_gain = not fine_tunes or vision.may_gain_from_a_rival(images, len(classes))
    if config.classes or (not is_asked and (may_gain or config.effort == "best")):
        backbones = choose_backbones(
            config,
            given,
            replace(images, count=images.count + _pool_size(config)),
            files,
            [{}] * len(labels) if is_zero_shot else labels,
            needs_text=bool(config.classes),
            would_fine_tune=fine_tunes,
        )
    settings |= backbones.settings
    names = vision.backbones_in_words(config, settings)
    photographs = f"{images.count:,} photographs of about {images.side} pixels"
    reason = f"{photographs} get a linear probe, a ridge head on {names}"
    if is_zero_shot:
        reason = f"{photographs} are classified by their classes' names, on {names}."
        return Choice(settings | {"views": 0}, reason)
    if is_one_shot:
        settings |= vision.one_shot_views(config, settings, images)
        if backbones.settings:  # SigLIP's own framing has no centre crop
            del settings["image_fit"]
    frozen = reason + vision.views_in_words(config, given, settings) + backbones.remark
    if is_one_shot or (backbones.settings and config.effort != "best"):
        return Choice(settings, frozen)
    fine_tuned = f"{reason}, which is then fine-tuned while that gains on the validation data."
    if fine_tunes:
        settings |= vision.fine_tuned_backbone(config, given, images)
        schedule = config.fine_tuning_plan(images.count)
        return Choice(settings | schedule, fine_tuned + backbones.remark)
    is_many = config.effort == "quick" and images.count >= MIN_AT_QUICK
    if is_asked:
        return Choice(settings, f"{reason}, which is then fine-tuned.")
    if not is_many or SAY_WHAT_LEARNS.intersection(given):
        return Choice(settings, frozen)
    size = settings.get("image_size") or config.image_size or vision.SIZES[-1]
    examples = images.count * images.passes(size) / PASSES_IN_A_STEP
    steps = max(config.default_steps(MANY_EXAMPLES, 0), round(examples / config.batch_size))
    return Choice(
        settings | config.defaults_for(MANY_EXAMPLES) | {"views": 0, "steps": steps}, fine_tuned
    )


def _are_measured(labels: Collection[str]) -> bool:
    return all(map(is_number, labels)) and any("." in label for label in labels)


def _for_sounds(config: InputSettings, given: Collection[str], reading: Reading) -> Choice:
    if choice := _as_given(config, given):
        return choice
    chosen = encoder_of_sounds(config, given, OF_THE_SOUND_NETWORK)
    if isinstance(chosen, Choice):
        return chosen
    encoder, settings = chosen
    if config.reads_only_batches:
        return Choice(
            settings | {"head": "linear"}, f"sounds train a head on the frozen {encoder}."
        )
    reason = f"sounds get a linear probe, a ridge head on several layers of {encoder}"
    target = replace(make_reader_options(config, reading).target, takes_segments=True)
    count = len(training_rows(config, AUDIO, reading, target))
    if not config.fine_tunes(given, count):
        is_asked = SAY_WHAT_LEARNS.intersection(given) and config.trains_backbone
        return Choice(
            settings, f"{reason}, which is then fine-tuned." if is_asked else f"{reason}."
        )
    settings |= config.defaults_for(MANY_EXAMPLES) | config.fine_tuning_plan(count)
    return Choice(settings, f"{reason}, which is then fine-tuned while that gains.")


def with_frozen_encoder(config: InputSettings, evaluator: Evaluator | None = None) -> InputSettings:
    """Return the settings of the probe that `auto` starts from, for a command without a run."""
    kind = modality_name(config)
    chosen: dict[str, Any] = {"head": "ridge", "freeze_backbone": True}
    if kind == "series":
        chosen = {"network": "rocket" if config.network == "rocket" else "fixed"}
    elif kind == "audio" and not config.pretrained_part:
        chosen["encoder"] = config.defaults_for("sounds")["encoder"]
    elif not config.pretrained_part:
        reading = training_reading(config)
        options = make_reader_options(config, reading)
        rows = all_rows(read_source(config.data_sources[0], IMAGES, reading, options.target))
        files = [row.file for row in rows]
        images = vision.image_statistics(files)
        given = config.given_values.keys() - {"backbone"}
        labels = _labels_of(rows, options)
        backbones = choose_backbones(
            config, given, images, files, labels, needs_text=bool(config.classes)
        )
        chosen = vision.frozen_backbone(config, given, images) | dict(backbones.settings) | chosen
        notice(
            f"auto: the encoder is {vision.backbones_in_words(config, chosen)}.{backbones.remark}"
        )
    if evaluator:  # processes on other hardware might differ in a close choice
        chosen = evaluator.once(partial(dict, chosen))
    return config.model_copy(update=chosen | {"views": 0, **PLAIN_CROPS})
