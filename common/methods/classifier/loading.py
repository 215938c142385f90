"""From the settings to the classifier's data, and to the training set that suits its model."""

from dataclasses import replace
from typing import Any

from common.core.console import notice
from common.data.reading import training_reading
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.modalities.detection import open_modality
from common.methods.classifier.modalities.interface import Modality
from common.methods.classifier.parts import ModelParts
from common.methods.classifier.ridge.solving import in_fixed_order, most_solved
from common.methods.classifier.ridge.unlabelled import read_pool
from common.methods.classifier.ridge_set import RidgeSet
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import load_labelled, read_labelled
from common.methods.classifier.training_set import LabelledData, NetworkSet, TrainingSet


def load(config: InputSettings) -> LabelledData:
    """Read the examples, and find out what kind they and their labels are."""
    reading, modality = training_reading(config), open_modality(config)
    found, scheme = read_labelled(config, modality, reading)
    splits = load_labelled(
        config, modality, found, scheme, reading, _may_leave_out(config, modality, found["train"])
    )
    withheld = [item for item in splits.train if item.is_withheld]
    if withheld:
        notice(
            f"Left out {len(withheld):,} flagged examples without a label. They are still scored."
        )
        splits = replace(splits, train=Labelled(i for i in splits.train if not i.is_withheld))
    if config.favour_rare and not config.class_weights:
        scheme = scheme.favouring_rare(splits.train)
    if config.solves_head and not config.stream:
        splits = replace(splits, train=in_fixed_order(splits.train))
    parts, pool = ModelParts(config, modality, scheme, splits.train), None
    if config.unlabelled_data:
        pool = read_pool(config, modality, scheme, splits, most_solved(modality, config.effort))
    return LabelledData(splits, parts, pool, withheld)


def _may_leave_out(config: InputSettings, modality: Modality, train: Labelled) -> bool:
    """Whether the model can be validated without taking examples from its solved head."""
    if config.stream or config.tunes_features or not config.solves_head:
        return False
    if config.trains_network and not config.has_rival_start:
        return False
    count = len(train) if config.effort == "quick" else sum(bool(item.label) for item in train)
    return count * (1 + config.views) <= most_solved(modality, config.effort)


def training_set(data: LabelledData, model: Any) -> TrainingSet:
    return (RidgeSet if data.parts.config.solves_head else NetworkSet)(data, model)
