"""Retrieval of pictures, sounds or series, by metric learning.

A network maps examples to vectors. Each batch holds a few examples of each of many classes, and
the loss draws a class together and pushes the others away. Unseen classes then lie apart too.

`config.mode` says what learns:

- `probe`: the backbone is frozen. `fit_whitening` solves a map from its features, and the steps
  train a linear layer behind that. They see features, and no pixels. Small sets get this.
- `finetune`: the same start, and the steps train the backbone too.
- `gradient`: there is no whitening, and the steps train whatever is not frozen.

With `--captions`, which `auto` takes where a table has some, `build_on_captions` is the recipe.
"""

from collections.abc import Collection
from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from common import (
    ByEffort,
    Choice,
    Exported,
    FromData,
    GrowingBatch,
    Length,
    Recipe,
    Task,
    TensorDict,
)
from common.methods import retrieval

Loss = Literal["multi-similarity", "npair", "angular", "npair-angular", "triplet", "contrastive"]

DEMO = dict(
    image_size=16, width=24, pooling="flatten", warp=0.5, jitter=0,
    steps=1000, batch_size=64, val_fraction=0.2,
)  # fmt: skip
PAPER = dict(
    backbone="microsoft/resnet-50", image_size=224, image_fit="backbone", embedding_size=128,
    loss="npair-angular", batch_size=256, per_class=4, min_crop=0.16, flip=0.5, warp=0, jitter=0,
    optimizer="adam", lr=1e-4, weight_decay=1e-4, warmup_steps=0,
    schedule="step", decay_every=4000, decay_rate=0.1, steps=10_000, workers=4,
)  # fmt: skip
# `--help` and the manual are made from this table. A flag overrules it.
DEFAULTS: dict[str, dict[str, Any]] = {
    # What `auto` takes.
    "photographs": dict(
        backbone=ByEffort("facebook/dinov2-small", best="facebook/dinov2-base"), pooling="layers",
        freeze_backbone=True, embedding_size=512, image_size=FromData("84 to 224"),
        views=FromData("up to 4"), min_crop=0.3, flip=0.5, jitter=0.15, warp=0,
    ),
    "photographs, where that gains": dict(  # in its place or beside it, by leave-one-out scores
        second_backbone=ByEffort(
            "google/siglip2-base-patch16-224", best="google/siglip2-large-patch16-256"
        ),
    ),
    "a frozen SigLIP": dict(embedding_size=1280),  # whose own 768 numbers are the last
    "captions, or no labels": dict(
        captions=True, freeze_backbone=True, steps=Length(600, epochs=20), batch_size=256, lr=2e-4,
        eval_every=100,
    ),
    "sounds": dict(
        encoder=ByEffort("openai/whisper-base", best="MIT/ast-finetuned-audioset-10-10-0.4593"),
        pooling="layers", freeze_backbone=True, embedding_size=2048, select_features=True,
        shrinkage=3,
    ),
    "series": dict(network="fixed", pooling="layers", freeze_backbone=True, embedding_size=2048),
    "1,000 or more examples": dict(
        freeze_backbone=False, steps=Length(100, epochs=8),
        batch_size=GrowingBatch(64, min_steps=800),
    ),
    # What suits each mode.
    "a pretrained network": dict(
        steps=Length(300, epochs=3), min_crop=0.5, warp=0, lr=1e-4, batch_size=64, warmup_steps=20,
        log_every=10, eval_every=100, save_every=100,
    ),
    "fine-tuning": dict(  # the blend of Luo et al. (2019)
        loss="triplet", cross_entropy_weight=0.5, neck=True, erase=0.5,
        lr=1e-4, layer_decay=0.9, clip_norm=1, warmup_steps=30,
    ),
    "a head on a frozen network": dict(lr=1e-3),
    "a new network": dict(steps=Length(3000, epochs=10)),
}  # fmt: skip


class Settings(retrieval.EmbeddingSettings):
    """Train an embedding in which examples of the same thing lie close."""

    title = "Loss"
    recipe = "retrieval"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    defaults = DEFAULTS
    help_example = "--data products/ --output runs/products"
    help_settings = ("backbone", "encoder", "loss")
    card_example = 'embeddings = predictor.embed(["FILE"])'

    loss: Loss = "multi-similarity"
    """How embeddings are compared."""
    l2_weight: float = Field(0.02, ge=0)
    """N-pair's penalty on the embeddings' length."""
    angle: float = Field(45.0, gt=0, le=60)
    """The angular loss's bound, in degrees."""
    margin: float | None = Field(None, gt=0)
    """By default 0.2 for triplet, 0.8 for contrastive, and 0.1 for multi-similarity's mining."""
    cross_entropy_weight: float = Field(0.0, ge=0, le=1)
    """The fraction of the loss that goes to a classification head. 0.3 is customary."""
    neck: bool = False
    """Standardise a batch's embeddings before that head, which then has no bias."""
    select_features: bool = False
    """Before whitening, keep the features that best tell the classes apart, and weigh them so."""
    shrinkage: float = Field(0.3, gt=0)
    """The more, the less the embedding is whitened."""
    caption_temperature: float = Field(0.05, gt=0)
    """The cosines of pictures and captions are divided by this."""

    warp: float = 0.7
    jitter: float = 0.1
    val_fraction: float = 0.1
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. --effort best takes four times the epochs, and quick the fewest steps."""
    batch_size: int = 128
    lr: float = 3e-3
    weight_decay: float = 0.05
    warmup_steps: int = 50
    eval_every: int = 250

    def cases(self, given: Collection[str]) -> list[str]:
        """Name the rows of `DEFAULTS` that suit how much of a pretrained backbone learns."""
        if self.captions:
            return ["captions, or no labels"]
        if not (self.pretrained_part or self.mode == "probe") or self.preset == "paper":
            return []
        if self.mode == "finetune" and not self.lora_rank:
            return ["a pretrained network", "fine-tuning"]
        if self.mode == "gradient" and (self.freeze_backbone or self.lora_rank):
            return ["a pretrained network", "a head on a frozen network"]
        return ["a pretrained network"]

    def choose(self, given: Collection[str]) -> Choice:
        return retrieval.choose(self, given)


def make_model(config: Settings, encoder: Any, text_space: Any = None) -> Any:
    """Put a pooling or a whitening, and then a projection, behind the backbone."""
    model: nn.Module
    if config.captions:
        model = retrieval.CaptionEmbedder(encoder)
    else:
        size = config.embedding_size
        model = retrieval.Embedder(encoder, size, config.attention, config.pooling, text_space)
    retrieval.freeze_backbone(config, encoder)
    return model


def metric_loss(config: Settings, z: Tensor, labels: Tensor) -> TensorDict:
    """Return the chosen loss and its parts. `z` is the whole batch's embeddings, (batch, size)."""
    if config.loss == "angular":
        angular = retrieval.angular(z, labels, config.angle)
        return {"loss": angular, "angular": angular}
    if config.loss in ("npair", "npair-angular"):
        parts = {"npair": retrieval.npair(z, labels), "l2": retrieval.l2_penalty(z)}
        total = parts["npair"] + config.l2_weight * parts["l2"]
        if config.loss == "npair-angular":
            parts["angular"] = retrieval.angular(z, labels, config.angle)
            total = (total + 2 * parts["angular"]) / 3
        return {"loss": total, **parts}
    if config.loss == "triplet":
        total = retrieval.triplet(z, labels, config.margin or 0.2)
    elif config.loss == "contrastive":
        total = retrieval.contrastive(z, labels, config.margin or 0.8)
    else:
        total = retrieval.multi_similarity(z, labels, config.margin or 0.1)
    return {"loss": total, config.loss.replace("-", "_"): total}


def build_on_captions(config: Settings) -> Task:
    """Draw each picture and its caption together, against all others in the batch."""
    data = retrieval.load_captioned(config)
    model = make_model(config, data.modality.encoder)

    def forward(model: Any, batch: TensorDict, step: int) -> TensorDict:
        pictures = F.normalize(model(features=batch["pictures"]))
        texts = F.normalize(model.text(batch["texts"]))
        return {"pictures": pictures, "texts": texts, "captions": batch["captions"]}

    def contrastive_loss(outputs: TensorDict, step: int) -> TensorDict:
        """InfoNCE in both directions (Radford et al. 2021), over the whole batch."""
        logits = outputs["pictures"] @ outputs["texts"].T / config.caption_temperature
        is_match = (outputs["captions"][:, None] == outputs["captions"]).to(logits)
        targets = is_match / is_match.sum(1, keepdim=True)
        loss = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
        return {"loss": loss if data.captions else 0 * loss}  # no captions leave SigLIP as it is

    return Task(
        model=model,
        data=retrieval.caption_batches(data, model),
        forward=forward,
        batch_loss=contrastive_loss,
        weights=retrieval.caption_weights(data, model),
        evaluation=retrieval.caption_evaluation(data),
        export=retrieval.caption_export(data),
        description=data.description,
    )


def build(config: Settings) -> Task:
    """Read the data, make the model, and say how it trains."""
    if config.captions:
        return build_on_captions(config)
    data = retrieval.load(config)
    model = make_model(config, data.encoder, data.text_space)
    if config.cross_entropy_weight:
        head = nn.Linear(config.embedding_size, len(data.classes), bias=not config.neck)
        model.add_module("classes", head)

    def fit_whitening(features: Tensor, labels: Tensor) -> None:
        """Shrink what varies within a class, such as pose, and keep the main axes of the rest."""
        assert model.whitening
        mean, scale = retrieval.mean_and_scale(features)
        size = len(model.whitening.weight)
        if config.select_features:
            scale = scale * retrieval.fisher_weights((features - mean) * scale, labels, size)
        standardised = (features - mean) * scale  # (rows, features)
        whiten = retrieval.within_class_whitening(standardised, labels, config.shrinkage)
        axes = retrieval.principal_axes(whiten(standardised), size)
        weight = whiten(axes)
        length = (standardised @ weight.T).norm(dim=1).mean().clamp(min=1e-6)
        model.whitening.assign(mean, weight * scale / length)
        if config.cross_entropy_weight and config.neck:
            embeddings = model(features=features.to(model.whitening.mean.device))
            retrieval.start_at_class_means(head, embeddings, labels)

    def forward(model: nn.Module, batch: dict[str, Any], step: int) -> TensorDict:
        # `values` are pixels, log-mels or series. A frozen encoder gives its `features` instead.
        return {"z": model(**batch["inputs"]), "labels": batch["labels"]}

    def batch_loss(outputs: TensorDict, step: int) -> TensorDict:
        """Take the loss over all micro-batches and processes, since it compares every pair."""
        z = outputs["z"]
        labels = outputs["labels"]
        parts = metric_loss(config, z, labels)
        if weight := config.cross_entropy_weight:
            features = F.batch_norm(z, None, None, training=True) if config.neck else z
            parts["cross_entropy"] = F.cross_entropy(head(features), labels)
            parts["loss"] = (1 - weight) * parts["loss"] + weight * parts["cross_entropy"]
        return parts

    return Task(
        model=model,
        data=retrieval.make_batches(data, model),
        batches=retrieval.class_sampler(data, config.per_class),  # P classes of K examples
        start=retrieval.on_frozen_features(data, model, fit_whitening),
        forward=forward,
        batch_loss=batch_loss,
        weights=retrieval.make_weights(data, model),
        evaluation=retrieval.make_evaluation(data),
        start_competes=config.mode != "gradient",  # unless the steps beat it, step 0 is exported
        export=retrieval.make_export(data, model),
        description=data.description,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    """Make a trained run's model again, without its data."""
    modality = retrieval.modality_of(saved)
    encoder = retrieval.make_encoder(saved.config, modality)
    text_space = retrieval.text_space(saved.config, modality, saved.assets)
    return saved.load_into(make_model(saved.config, encoder, text_space))


recipe = Recipe(
    Settings, build, restore, retrieval.make_predictor, retrieval.portable, retrieval.COMMANDS
)

if __name__ == "__main__":
    recipe.main()
