"""The classifier's data as a task takes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from common.core.batches import Examples, TensorDict
from common.core.evaluation import FEWEST_TO_CHOOSE_BY, Evaluator, Report
from common.core.samples import Sample
from common.data.cache.features import CachedViews
from common.data.examples import fingerprints
from common.data.load import DataSplits
from common.data.stream.order import stream_order
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.data.regression import assets_of
from common.methods.classifier.data.targets import Targets
from common.methods.classifier.evaluation.scoring import evaluate_classifier, logits_and_features
from common.methods.classifier.model import Classifier, encoder_cache
from common.methods.classifier.novelty import FEWEST_EXAMPLES, MOST_EXAMPLES, Novelty
from common.methods.classifier.parts import ModelParts
from common.methods.classifier.splitting import leave_out_folds
from common.models.masked import unpad_batch
from common.training.task import TrainingData
from common.vision.build import frozen_prefixes, omitted_weights

EPOCHS = 30
FEWEST_EPOCHS, FEWEST_PRETRAINED_EPOCHS = 10, 3
"""What `standard` gives data that is too large for `EPOCHS`."""
USUAL_SMOOTHING = 0.05
BatchLoss = Callable[[Tensor, dict[str, Tensor]], Tensor]
"""(logits, batch) -> the script's loss."""


@dataclass(frozen=True)
class LabelledData:
    splits: DataSplits[Labelled]
    parts: ModelParts
    unlabelled: Labelled | None = None
    withheld: Sequence[Item] = ()
    """Examples that `audit` flagged and the user left out. Leave-one-out figures count them."""


class TrainingSet(ABC):
    """The examples that a model trains on, with what a `Task` needs to know of them."""

    exported: tuple[str, ...] = ("",)
    required_keys: tuple[str, ...] = ()
    layers: Sequence[nn.Module] = ()
    solved_weights = 0
    overview: Callable[[], Sample] | None = None
    evaluate_at_end: Callable[[Any, Evaluator, Labelled], Report] | None = None

    def __init__(self, data: LabelledData, model: Any) -> None:
        self.model, self.splits, parts = model, data.splits, data.parts
        self.config, self.modality, self.scheme = parts.config, parts.modality, parts.scheme
        self.items, self.val, self.test = self.splits.train, self.splits.val, self.splits.test
        self.targets = Targets.of(self.items, self.scheme, self.config.class_weights)
        self.novelty: Novelty | None = getattr(model, "novelty", None)
        self.frozen = omitted_weights(self.config, model)
        self.assets = self.modality.assets | {"pixel_range": self.splits.reading.pixel_range}
        self.assets |= assets_of(self.scheme)
        steps, usual = EPOCHS * len(self.items) // self.config.batch_size, self.modality.usual_steps
        epochs = FEWEST_PRETRAINED_EPOCHS if self.config.pretrained_part else FEWEST_EPOCHS
        fewest = min(5 * usual, max(usual, steps))
        self.usual_steps = self.config.steps_for(len(self.items), fewest, epochs)

    def __len__(self) -> int:
        return len(self.items)

    @abstractmethod
    def load(self, examples: Examples) -> dict[str, Any]:
        """Return the model's `inputs`, smoothed `targets`, `weights` and `class_weights`."""

    @abstractmethod
    def skipped_keys(self, source_assets: Mapping[str, Any]) -> tuple[str, ...]:
        """Name the weights of an `--init-from` run that do not carry over to this data."""

    @abstractmethod
    def start(self, loss: BatchLoss, evaluator: Evaluator) -> None:
        """Set the weights that have a closed form."""

    def believed(self, logits: Tensor, batch: TensorDict) -> TensorDict:
        """Return the batch. Where labels may be wrong, its targets have heard the logits too."""
        return batch

    def finish(self, evaluator: Evaluator) -> None:
        """Learn what ordinary inputs are like to the exported weights."""
        if not (novelty := self.novelty):
            return
        train = self.splits.train.sample(MOST_EXAMPLES)
        val = self.splits.val and self.splits.val.sample(MOST_EXAMPLES // 2)
        encode = partial(logits_and_features, self.modality, self.model, evaluator)
        features = encode(train)[1]
        new = encode(val)[1] if val and len(val) >= 2 * FEWEST_EXAMPLES else None
        if features.isfinite().all() and (new is None or new.isfinite().all()):
            folds = leave_out_folds(train, self.scheme, None)
            evaluator.once(lambda: novelty.fit(features, self.scheme.strata(train), folds, new))

    def evaluate(self, model: Any, evaluator: Evaluator, items: Labelled) -> Report:
        return evaluate_classifier(self.modality, self.scheme, model, evaluator, items)

    @property
    def best_by(self) -> str | None:
        return self.usual_metric if len(self.val or ()) >= FEWEST_TO_CHOOSE_BY else None

    @property
    def usual_metric(self) -> str:
        return "rmse" if self.scheme.mode == "regression" else "brier"

    @property
    def data(self) -> TrainingData:
        return TrainingData(
            name_of=lambda index: self.items[index].title,
            preview=self._preview,
            fingerprint=fingerprints(self.items, self.splits.val),
            reading=self.splits.reading,
        )

    @property
    def _is_augmented(self) -> bool:
        return True

    def _smoothing(self, usual: float = USUAL_SMOOTHING) -> float:
        if self.config.label_smoothing is not None:
            return self.config.label_smoothing
        return usual if self.scheme.mode == "hard" else 0.0

    def _inputs(self, examples: Examples) -> dict[str, Any]:
        items = self.items.take(examples.indices)
        return self.modality.batch(items, examples.generators(), examples.may_defer)

    def _preview(self, examples: Examples) -> Sample:
        items = self.items.take(examples.indices)
        labels = map(self.scheme.named, self.scheme.truth(items))
        titles = [
            f"{number}. {item.title}: {label}"
            for number, (item, label) in enumerate(zip(items, labels, strict=True), start=1)
        ]
        batch = self.modality.batch(items, examples.generators() if self._is_augmented else None)
        pairs = zip(items, unpad_batch(**batch), strict=True)
        return self.modality.show([replace(i, _arrays=[own], _index=0) for i, own in pairs], titles)


class NetworkSet(TrainingSet):
    """For an encoder and a head that learn by gradient."""

    def __init__(self, data: LabelledData, model: Classifier) -> None:
        super().__init__(data, model)
        self.layers = [*model.encoder.layers(), model.head]
        self.required_keys = frozen_prefixes(self.config)
        is_frozen = not self.config.trains_backbone
        self.cached = CachedViews(
            lambda _: encoder_cache(model, self.modality, self.items),
            is_frozen=is_frozen,
            is_augmented=is_frozen and self.modality.augments(self.items),
            is_streamed=self.config.stream,
        )

    def load(self, examples: Examples) -> dict[str, Any]:
        batch = self.targets.batch(list(examples.indices), self._smoothing())
        if self.cached.is_filled:
            return {"inputs": {"values": self.cached.batch(examples), "encoded": True}, **batch}
        return {"inputs": self._inputs(examples), **batch}

    def skipped_keys(self, source_assets: Mapping[str, Any]) -> tuple[str, ...]:
        has_same_classes = source_assets.get("classes", self.scheme.classes) == self.scheme.classes
        return ("standardise.", "novelty.") + (() if has_same_classes else ("head.",))

    def start(self, loss: BatchLoss, evaluator: Evaluator) -> None:
        """Do nothing: no weight has one."""

    @property
    def data(self) -> TrainingData:
        batches = stream_order(self.items.streamed, self.config)
        return replace(super().data, batches=batches, prepare=self.cached.prepare)
