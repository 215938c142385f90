"""From the settings to the classifier's data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from common.core.console import notice
from common.core.errors import UserError
from common.data.examples import Item, Labelled
from common.data.load import DataSplits
from common.data.reading import training_reading
from common.encoding.modality import Modality
from common.methods.classifier.data.labels import LabelKind, LabelScheme
from common.methods.classifier.data.targets import Targets
from common.methods.classifier.parts import ModelParts
from common.methods.classifier.ridge.plan import ProbePlan, in_fixed_order
from common.methods.classifier.ridge.unlabelled import read_pool
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import load_labelled, read_labelled
from common.modalities import open_modality
from common.series.settings import FIXED_NETWORKS

USUAL_SMOOTHING = 0.05


@dataclass(frozen=True)
class ClassifierData:
    """The examples, what they should give, and the parts that they play."""

    config: InputSettings
    modality: Modality
    scheme: LabelScheme
    splits: DataSplits[Labelled]
    targets: Targets
    plan: ProbePlan | None
    """None where the model has no linear probe."""
    unlabelled: Labelled | None
    withheld: Sequence[Item]
    """Examples that `audit` flagged and the user left out. Leave-one-out figures count them."""

    @property
    def train(self) -> Labelled:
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
        return USUAL_SMOOTHING if self.labels == "hard" else 0.0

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
        config, count = self.config, len(self.scheme.classes)
        encoder = "fixed features" if config.network in FIXED_NETWORKS else config.encoder_in_words
        method = {
            "gradient": f"Gradient descent on {encoder}",
            "probe": f"Linear probe on {encoder}",
            "finetune": f"Linear probe, then fine-tuning of {encoder}",
            "ensemble": f"Ensemble of a linear probe on {encoder} and a new network",
        }[config.mode]
        if self.labels == "regression":
            return f"{method}, {count:,} number{'s' * (count > 1)}"
        return f"{method}, {count:,} classes"


def load(config: InputSettings) -> ClassifierData:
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
    has_probe = config.mode != "gradient"
    if has_probe and not config.stream:
        splits = replace(splits, train=in_fixed_order(splits.train))
    pool = None
    if config.unlabelled_data:
        pool = read_pool(config, modality, scheme, splits, modality.most_probe_rows(config.effort))
    targets = Targets.of(splits.train, scheme, config.class_weights)
    plan = ProbePlan(config, modality, scheme, splits, withheld) if has_probe else None
    if pool and plan and plan.is_one_shot:
        raise UserError(
            "--unlabelled-data needs two examples of most classes, to tell whether it helps. "
            "Label more, or leave it out."
        )
    if pool and targets.known is not None:
        raise UserError("--unlabelled-data needs labels without empty cells. Fill them in.")
    return ClassifierData(config, modality, scheme, splits, targets, plan, pool, withheld)


def _may_leave_out(config: InputSettings, modality: Modality, train: Labelled) -> bool:
    """Whether the model can be validated without taking examples from its linear probe."""
    if config.stream or config.mode in ("gradient", "finetune"):
        return False
    if config.mode == "ensemble" and not config.start_competes:
        return False
    count = len(train) if config.effort == "quick" else sum(bool(item.label) for item in train)
    return count * (1 + config.views) <= modality.most_probe_rows(config.effort)
