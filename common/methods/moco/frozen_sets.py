"""The training sets of an adapter and of a student, which both lean on a frozen backbone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import Examples, chunks, evenly_spaced
from common.core.devices import full_precision, solving_device
from common.core.evaluation import FEWEST_TO_CHOOSE_BY, Evaluator, Report, evaluating
from common.data.cache.features import FeatureCache
from common.methods.moco.distillation import Teacher
from common.methods.moco.evaluation import KNN, LINEAR, probe
from common.methods.moco.metrics import view_agreement
from common.methods.moco.settings import ViewSettings
from common.methods.moco.view_set import TrainingSet
from common.vision.adapted import AdaptedEncoder, Projection
from common.vision.augmentation import Augmentation
from common.vision.data.images import Images
from common.vision.embedding import embed_images
from common.vision.encoders import ImageEncoder
from common.vision.view_cache import cache_of_view

MOST_FITTED, ROWS_AT_ONCE = 4000, 512


def feature_cache(
    backbone: ImageEncoder, images: Images, augment: Augmentation | None = None
) -> FeatureCache:
    """Return the cache of plain images' features, which the classifier shares, or of one view's."""
    resized = [backbone.framing.size] * (backbone.framing.size != images.framing.size)
    settings = repr(["groups", repr([images.identity, backbone.assets, *resized]), augment])
    return cache_of_view(backbone, backbone.joined_groups, settings, images, augment, 1)


class FrozenSet(TrainingSet):
    """Its keys come from a frozen backbone, which encodes each image once unless it is streamed."""

    def __init__(
        self, config: ViewSettings, encoder: Any, frozen: ImageEncoder, projection: Projection
    ) -> None:
        super().__init__(config, encoder)
        self.backbone, self.projection, sample = frozen, projection, self.source.sample
        self.fitted = sample.take(evenly_spaced(len(sample), MOST_FITTED))
        self.cache = None if config.stream else feature_cache(frozen, sample)
        self.data = replace(self.data, prepare=self.cache.fill if self.cache else None)
        self._known: dict[object, Tensor] = {}

    def start(self, model: Any, evaluator: Evaluator) -> None:
        with evaluating(model.to(evaluator.device)):
            if self.cache:
                self.cache.fill(evaluator)
            (cache := feature_cache(self.backbone, self.fitted)).fill(evaluator)
            device = solving_device(evaluator.device)

            def whiten() -> None:
                with full_precision(device):
                    self.projection.whiten(cache.stacked(range(len(self.fitted))).to(device))

            evaluator.once(whiten)
        super().start(model, evaluator)

    def projected(
        self, images: Images, evaluator: Evaluator, augment: Augmentation | None = None
    ) -> Tensor:
        """Return the frozen features of images that this set holds on to, on the CPU."""
        if (key := (id(images), augment)) not in self._known:
            (cache := feature_cache(self.backbone, images, augment)).fill(evaluator)
            batches = map(cache.stacked, chunks(len(images), ROWS_AT_ONCE))
            parts = [self.projection(batch.to(evaluator.device)).cpu() for batch in batches]
            self._known[key] = torch.cat(parts)
        return self._known[key]


class AdapterSet(FrozenSet):
    start_competes = True

    def __init__(self, config: ViewSettings, encoder: AdaptedEncoder) -> None:
        super().__init__(config, encoder, encoder.backbone, encoder.projection)
        self.frozen, self.higher_is_better = ("encoder.backbone.",), True
        self.known = self.known.take(evenly_spaced(len(self.known), MOST_FITTED))
        self.best_by = "view_agreement" if self.val else None
        classes = set(self.known.classes)
        known = sum(label in classes for label in self.val.labels) if self.val else 0
        if len(classes) > 1 and known >= FEWEST_TO_CHOOSE_BY:
            self.best_by = "knn_accuracy"
        if self.cache:
            self.data = replace(self.data, rounds=None)

    @property
    def usual_steps(self) -> int:
        return self.config.steps_for(len(self), 300, epochs=20 if self.cache else 1)

    def load(self, examples: Examples) -> dict[str, Any]:
        if not self.cache:
            return super().load(examples)
        features = self.cache.stacked(self.source.images_of(examples.indices))
        return {"query": features, "key": features, "owner": torch.tensor(examples.positions)}

    def embedder(self, model: Any, evaluator: Evaluator) -> Callable[..., Tensor]:
        def embed(images: Images, augment: Augmentation | None = None) -> Tensor:
            projected = self.projected(images, evaluator, augment)
            return model.encoder.features_of(projected.to(evaluator.device)).cpu()

        return embed

    def evaluate(self, model: Any, evaluator: Evaluator, images: Images) -> Report:
        embed = self.embedder(model, evaluator)
        agreement = view_agreement(embed(images), embed(images, self.augment), embed(self.fitted))
        return Report({"view_agreement": agreement}) | probe(KNN, self.known, embed, images)


class StudentSet(FrozenSet):
    """The student sees a new view each time, and the teacher the plain image."""

    start_competes = True

    def __init__(self, config: ViewSettings, student: AdaptedEncoder, teacher: Teacher) -> None:
        super().__init__(config, student, teacher.backbone, teacher.projection)
        self.frozen, self.best_by = ("key.backbone.",), "loss" if self.val else None

    @property
    def usual_steps(self) -> int:
        fewest, epochs = (100, 6) if self.config.pretrained_part else (2000, 20)
        return self.config.steps_for(len(self), fewest, epochs if self.cache else 2)

    def start(self, model: Any, evaluator: Evaluator) -> None:
        """Start the student as the linear map from its layers that comes nearest the teacher."""
        super().start(model, evaluator)
        student, device = model.encoder, solving_device(evaluator.device)
        with evaluating(model):
            features = embed_images(student.backbone.joined_groups, self.fitted, evaluator)
            targets = self.projected(self.fitted, evaluator)  # right only in the main process
        self._known.clear()

        def regress() -> None:
            with full_precision(device):
                student.projection.regress(features.to(device), targets.to(device))

        evaluator.once(regress)

    def load(self, examples: Examples) -> dict[str, Any]:
        views, owners = self.views(examples.indices, 0), torch.tensor(examples.positions)
        return {"query": views, "key": self._keys(examples.indices), "owner": owners}

    def _keys(self, examples: Sequence[int]) -> Any:
        if self.cache:
            return self.cache.stacked(self.source.images_of(examples))
        return self.views(examples, 0)

    def evaluate(self, model: Any, evaluator: Evaluator, images: Images) -> Report:
        def queries(pixels: Tensor) -> Tensor:
            return model.encoder.adapter(model.encoder.projected(pixels))

        pair = embed_images(queries, images, evaluator), self.projected(images, evaluator)
        cosine = F.cosine_similarity(*pair).mean().item()
        return Report({"loss": 1 - cosine, "teacher_cosine": cosine})

    def evaluate_at_end(self, model: Any, evaluator: Evaluator, images: Images) -> Report:
        return probe(KNN | LINEAR, self.known, self.embedder(model, evaluator), images)


def training_set(config: ViewSettings, encoder: Any, teacher: Teacher | None) -> TrainingSet:
    if teacher:
        return StudentSet(config, encoder, teacher)
    return AdapterSet(config, encoder) if config.adapter else TrainingSet(config, encoder)
