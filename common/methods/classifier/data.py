"""From the settings to the classifier's data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from common.core.batches import evenly_spaced
from common.core.console import flag, notice
from common.core.errors import UserError, first_few
from common.data.examples import Example, ExampleSet
from common.data.load import DataSplits
from common.data.reading import Reading, reading_like_run, training_reading
from common.encoding.modality import Modality
from common.methods.classifier.distillation import Teacher, hold_out_for_agreement
from common.methods.classifier.labels import LabelKind, LabelScheme
from common.methods.classifier.model import ModelParts
from common.methods.classifier.options import reader_options_for_new_data
from common.methods.classifier.probe_plan import ProbePlan, in_fixed_order, pool_limit
from common.methods.classifier.settings import NOT_WITH_WISE_FT, InputSettings
from common.methods.classifier.splitting import (
    families_of_items,
    lacks_labels,
    load_labelled,
    named_classes,
    read_labelled,
)
from common.methods.classifier.targets import Targets
from common.modalities import open_modality
from common.series.settings import FIXED_NETWORKS

# The examples of `--unlabelled-data`.

MIN_EXAMPLES = 20
MAX_POOL = 1_000_000
OF_THE_LABELLED = ("table", "label_column", "split_column", "pattern", "data_config")


def read_pool(
    config: InputSettings,
    modality: Modality,
    scheme: LabelScheme,
    splits: DataSplits[ExampleSet],
    limit: int,
) -> ExampleSet:
    """Read the pool as `predict` would, without labels or relatives of labelled examples."""
    assert config.unlabelled_data
    if config.mode == "gradient":
        raise UserError(
            "--unlabelled-data teaches a linear probe, and this model has none. Give --head "
            "ridge with a pretrained encoder, or for series --network fixed."
        )
    unset: dict[str, Any] = dict.fromkeys(OF_THE_LABELLED)
    options = replace(splits.reading.options, **unset, stream=False)
    assets = {"classes": scheme.classes, "pixel_range": splits.reading.report.pixel_range}
    reading = reading_like_run(options, config, assets)
    reading = replace(
        reading,
        usual_groups=splits.reading.usual_groups,
        inherited=reading.inherited | {"group_column"},
    )
    reader_options = replace(
        reader_options_for_new_data(config, scheme, reading, {}), keeps_order=True
    )
    parts = modality.read(config.unlabelled_data, reader_options).values()
    found = ExampleSet(
        sorted((example for part in parts for example in part), key=lambda example: example.digest)
    )
    pool = _unrelated(found, splits, config)
    if len(pool) < MIN_EXAMPLES:
        raise UserError(
            f"--unlabelled-data has {len(pool)} examples that are not in the other data, and needs "
            f"{MIN_EXAMPLES}. Give more, or leave it out."
        )
    remarks = [f"unlabelled: {min(limit, len(pool)):,} examples"]
    if len(pool) < len(found):
        remarks.append(f"without {len(found) - len(pool):,} copies, or relatives of scored ones")
    if len(pool) > limit:
        remarks.append(f"out of {len(pool):,}")
    notice(", ".join(remarks))
    return ExampleSet(
        replace(example, label={}) for example in pool.take(evenly_spaced(len(pool), limit))
    )


def _unrelated(
    pool: ExampleSet, splits: DataSplits[ExampleSet], config: InputSettings
) -> ExampleSet:
    scored = [example for part in (splits.val, splits.test) for example in part or ()]
    known = {example.digest for example in (*splits.train, *scored)}
    pool = ExampleSet(
        {example.digest: example for example in pool if example.digest not in known}.values()
    )
    if not (config.group_related and scored and pool):
        return pool
    groups = (
        {example.group for example in scored if example.group}
        if splits.reading.report.group_name
        else set()
    )
    is_related = np.array([example.group in groups for example in pool])
    if not (pool[0].window or splits.train.streamed):
        both = [*scored, *pool]
        families = families_of_items(both, (), config)
        is_related |= families[len(scored) :] < len(scored)
    return pool.take(np.flatnonzero(~is_related).tolist())


# From the settings to the classifier's data.

DEFAULT_SMOOTHING = 0.05


@dataclass(frozen=True)
class ClassifierData:
    """The examples, what they should give, and the parts that they play."""

    config: InputSettings
    modality: Modality
    scheme: LabelScheme
    splits: DataSplits[ExampleSet]
    targets: Targets
    plan: ProbePlan | None
    """None where the model has no linear probe."""
    unlabelled: ExampleSet | None
    withheld: Sequence[Example]
    """Examples that `audit` flagged and the user left out. Leave-one-out figures count them."""
    descriptions: Mapping[str, str] = field(default_factory=dict)
    """What `--classes` says of each class."""
    teacher: Teacher | None = None

    @property
    def is_zero_shot(self) -> bool:
        """Whether the classes' names stand in for labels."""
        return bool(self.plan and self.plan.is_zero_shot)

    @property
    def text_model(self) -> str | None:
        """The model whose text tower scores the classes' names, if they count."""
        config = self.config
        if not (self.plan and config.use_names) or self.labels == "regression" or self.teacher:
            return None
        return self.modality.text_model

    @property
    def train(self) -> ExampleSet:
        return self.splits.train

    @property
    def labels(self) -> LabelKind:
        """The kind of label, as `--labels` names it."""
        return self.scheme.mode

    @property
    def parts(self) -> ModelParts:
        """What a new model is made from."""
        examples = len(self.plan.rows) if self.plan else 0
        return ModelParts(self.config, self.modality, self.scheme, self.train, examples)

    @property
    def network_smoothing(self) -> float:
        """The label smoothing of a network that learns by gradient alone."""
        if self.config.label_smoothing is not None:
            return self.config.label_smoothing
        return DEFAULT_SMOOTHING if self.labels == "hard" else 0.0

    @property
    def smoothing(self) -> float:
        """The label smoothing of the model's output. A probe's falls with its examples.

        With few examples, none wrong does not mean that none ever is (Platt 1999).
        """
        if self.plan and self.config.label_smoothing is None:
            return min(self.network_smoothing, 2 / len(self.plan.rows))
        return self.network_smoothing

    @property
    def description(self) -> str:
        """The mode, the encoder and the outputs, in plain words."""
        config = self.config
        count = len(self.scheme.classes)
        encoder = "fixed features" if config.network in FIXED_NETWORKS else config.encoder_in_words
        method = {
            "gradient": f"Gradient descent on {encoder}",
            "probe": f"Linear probe on {encoder}",
            "finetune": f"Linear probe, then fine-tuning of {encoder}",
            "ensemble": f"Ensemble of a linear probe on {encoder} and a new network",
        }[config.mode]
        if self.is_zero_shot:
            method = f"Zero-shot classification and self-training on {encoder}"
        if config.wise_ft:
            method = f"Fine-tuning of {encoder}, weight averaging and a linear probe"
        if config.teacher:
            method = f"Distillation of {config.teacher}: {method[0].lower()}{method[1:]}"
        if self.labels == "regression":
            return f"{method}, {count:,} number{'s' * (count > 1)}"
        return f"{method}, {count:,} classes"


def load(config: InputSettings, teacher: Any = None) -> ClassifierData:
    """Read the examples, and find out what kind they and their labels are.

    `teacher` is the predictor of any `--teacher`.
    """
    if config.wise_ft:
        _check_wise_ft(config)
    reading = training_reading(config)
    modality = open_modality(config)
    found, scheme = read_labelled(config, modality, reading)
    if config.teacher:
        assert teacher, "--teacher needs `classifier.load` to be given its predictor"
        return _load_for_student(config, modality, found, scheme, reading, teacher)
    if config.classes and not (
        config.mode != "gradient" and config.use_names and modality.text_model
    ):
        raise UserError(
            "--classes needs a linear probe on a SigLIP backbone, which `auto` takes for "
            "photographs. Leave out the flags that choose another model, or --classes."
        )
    if lacks_labels(config, [example.label for example in found["train"]], reading):
        return _load_without_labels(config, modality, found, scheme, reading)
    splits = load_labelled(
        config, modality, found, scheme, reading, _may_leave_out(config, modality, found["train"])
    )
    withheld = [example for example in splits.train if example.is_withheld]
    if withheld:
        notice(
            f"Left out {len(withheld):,} flagged examples without a label. They are still scored."
        )
        splits = replace(splits, train=ExampleSet(i for i in splits.train if not i.is_withheld))
    if config.favour_rare and not config.class_weights:
        scheme = scheme.favouring_rare(splits.train)
    has_probe = config.mode != "gradient"
    if has_probe and not config.stream:
        splits = replace(splits, train=in_fixed_order(splits.train))
    pool = None
    if config.unlabelled_data:
        pool = read_pool(config, modality, scheme, splits, modality.max_probe_rows(config.effort))
    targets = Targets.of(splits.train, scheme, config.class_weights)
    plan = ProbePlan(config, modality, scheme, splits, withheld) if has_probe else None
    if config.classes and not (pool or (plan and plan.is_one_shot) or targets.known is not None):
        rest = _unrelated(ExampleSet(e for e in found["train"] if not e.label), splits, config)
        if len(rest) >= MIN_EXAMPLES:
            limit = min(modality.max_probe_rows(config.effort), pool_limit(config, scheme))
            pool = in_fixed_order(rest).take(evenly_spaced(len(rest), limit))
            notice(f"{len(pool):,} of the pictures without a label serve as unlabelled data.")
    if pool and plan and plan.is_one_shot:
        raise UserError(
            "--unlabelled-data needs two examples of most classes, to tell whether it helps. "
            "Label more, or leave it out."
        )
    if pool and targets.known is not None:
        raise UserError("--unlabelled-data needs labels without empty cells. Fill them in.")
    named = named_classes(config, reading)
    return ClassifierData(config, modality, scheme, splits, targets, plan, pool, withheld, named)


def _check_wise_ft(config: InputSettings) -> None:
    if not config.teacher or config.mode != "finetune":
        raise UserError("--wise-ft needs --teacher, --head ridge and --no-freeze-backbone.")
    if others := [name for name in NOT_WITH_WISE_FT if getattr(config, name)]:
        raise UserError(f"--wise-ft does not go with {flag(others[0])}. Leave one of them out.")


def _load_with_pool(
    config: InputSettings,
    modality: Modality,
    found: dict[str, ExampleSet],
    scheme: LabelScheme,
    reading: Reading,
) -> DataSplits[ExampleSet]:
    """Return splits whose training examples need no label, and include `--unlabelled-data`."""
    if config.stream:
        raise UserError("--stream needs labels, and no --teacher. Leave it out.")
    splits = load_labelled(config, modality, found, scheme, reading, keeps_pool=True)
    train = ExampleSet(splits.train)
    if config.unlabelled_data:
        train += read_pool(config, modality, scheme, splits, MAX_POOL)
    reading.report.trained_on = [example.digest for example in train if example.label]
    return replace(splits, train=in_fixed_order(train))


def _load_without_labels(
    config: InputSettings,
    modality: Modality,
    found: dict[str, ExampleSet],
    scheme: LabelScheme,
    reading: Reading,
) -> ClassifierData:
    """The steps only keep the head's temperature, for which any even labels will do."""
    if config.mode != "probe":
        raise UserError("Without labels, the backbone cannot learn. Give --freeze-backbone.")
    splits = _load_with_pool(config, modality, found, scheme, reading)
    classes = scheme.classes
    stand_ins = ExampleSet(
        replace(example, label={classes[index % len(classes)]: 1.0})
        for index, example in enumerate(splits.train)
    )
    plan = ProbePlan(config, modality, scheme, splits, (), is_zero_shot=True)
    targets = Targets.of(stand_ins, scheme, ())
    named = named_classes(config, reading)
    return ClassifierData(config, modality, scheme, splits, targets, plan, None, (), named)


def _load_for_student(
    config: InputSettings,
    modality: Modality,
    found: dict[str, ExampleSet],
    scheme: LabelScheme,
    reading: Reading,
    predictor: Any,
) -> ClassifierData:
    """The targets are the teacher's soft labels, and validation asks how well it is followed."""
    splits = _load_with_pool(config, modality, found, scheme, reading)
    if unseen := scheme.unseen(splits.train):
        raise UserError(f"--teacher does not know the classes {first_few(unseen)}. Leave them out.")
    teacher = Teacher(predictor, config, reading)
    if not splits.val and config.mode != "probe" and config.val_fraction != 0:
        splits = hold_out_for_agreement(splits, scheme, config)
    if config.wise_ft and not splits.val:
        raise UserError("--wise-ft needs pictures to validate on. Give --val-data, or --wise-ft 0.")
    plan = None
    if config.mode != "gradient":
        plan = ProbePlan(config, modality, scheme, splits, ())
    targets = teacher.targets(splits.train, scheme)
    return ClassifierData(config, modality, scheme, splits, targets, plan, None, (), {}, teacher)


def _may_leave_out(config: InputSettings, modality: Modality, train: ExampleSet) -> bool:
    """Whether the model can be validated without taking examples from its linear probe."""
    if config.stream or config.mode in ("gradient", "finetune"):
        return False
    if config.mode == "ensemble" and not config.start_competes:
        return False
    count = (
        len(train) if config.effort == "quick" else sum(bool(example.label) for example in train)
    )
    return count * (1 + config.views) <= modality.max_probe_rows(config.effort)
