"""Image retrieval by metric learning.

A network maps images to vectors. Each batch holds a few images of each of many classes, and the
loss draws a class together and pushes the others away. Classes never seen then lie apart too.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from common import Choice, Exported, Recipe, Task, TensorDict
from common.methods import retrieval

Loss = Literal["multi-similarity", "npair", "angular", "npair-angular", "triplet", "contrastive"]

DEMO = dict(
    image_size=16, width=24, pooling="flatten", warp=0.5, jitter=0,
    steps=1000, batch_size=64, val_fraction=0.2,
)  # fmt: skip
PRETRAINED = dict(
    min_crop=0.5, warp=0, lr=1e-4, batch_size=64, warmup_steps=20,
    log_every=10, eval_every=100, save_every=100,
)  # fmt: skip
# Sets of 1,000 photographs or more tune the whole backbone, by the blend of Luo et al. (2019).
TUNED = dict(
    loss="triplet", cross_entropy_weight=0.5, neck=True, erase=0.5,
    lr=1e-4, layer_decay=0.9, clip_norm=1, warmup_steps=30,
)  # fmt: skip
PAPER = dict(
    backbone="microsoft/resnet-50", image_size=224, image_fit="backbone", embedding_size=128,
    loss="npair-angular", batch_size=256, per_class=4, min_crop=0.16, flip=0.5, warp=0, jitter=0,
    optimizer="adam", lr=1e-4, weight_decay=1e-4, warmup_steps=0,
    schedule="step", decay_every=4000, decay_rate=0.1, steps=10_000, workers=4,
)  # fmt: skip


class Settings(retrieval.EmbeddingSettings):
    """Train an embedding in which pictures of the same thing lie close."""

    title = "Loss"
    recipe = "retrieval"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    help_example = "--data products/ --output runs/products"
    help_settings = ("backbone", "image_size", "loss")
    card_example = 'embeddings = predictor.embed(["photo.jpg"])'

    loss: Loss = "multi-similarity"
    """How embeddings are compared. Where the backbone is tuned, by default `triplet`."""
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

    warp: float = 0.7
    jitter: float = 0.1
    val_fraction: float = 0.1
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. By default 3,000 (pretrained: 300), and more by the data and --effort."""
    batch_size: int = 128
    lr: float = 3e-3
    weight_decay: float = 0.05
    warmup_steps: int = 50
    eval_every: int = 250

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        """Suit a pretrained backbone's learning rate to how much of it learns."""
        if not self.pretrained_part or self.preset == "paper":
            return {}
        if self.pooling == "layers":  # which starts from a closed form
            keeps_backbone = self.lora_rank or not self.trains_backbone
            return PRETRAINED if keeps_backbone else PRETRAINED | TUNED
        return PRETRAINED | {"lr": 1e-3} if self.freeze_backbone or self.lora_rank else PRETRAINED

    def choose(self, given: Collection[str]) -> Choice:
        return retrieval.choose(self, given)


def make_model(config: Settings, assets: Mapping[str, Any] | None = None) -> retrieval.Embedder:
    encoder = retrieval.make_image_encoder(config, assets)
    model = retrieval.Embedder(encoder, config.embedding_size, config.attention, config.pooling)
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


def build(config: Settings) -> Task:
    model = make_model(config)
    train = retrieval.TrainingSet(config, model)
    has_neck = config.neck and config.cross_entropy_weight > 0
    if config.cross_entropy_weight:
        head = nn.Linear(config.embedding_size, len(train.classes), bias=not config.neck)
        model.add_module("classes", head)

    def forward(model: nn.Module, batch: dict[str, Any], step: int) -> TensorDict:
        return {"z": model(**batch["inputs"]), "labels": batch["labels"]}

    def batch_loss(outputs: TensorDict, step: int) -> TensorDict:
        """Take the loss over all micro-batches and processes, since it compares every pair."""
        z, labels = outputs["z"], outputs["labels"]
        parts = metric_loss(config, z, labels)
        if weight := config.cross_entropy_weight:
            features = F.batch_norm(z, None, None, training=True) if config.neck else z
            parts["cross_entropy"] = F.cross_entropy(head(features), labels)
            parts["loss"] = (1 - weight) * parts["loss"] + weight * parts["cross_entropy"]
        return parts

    next_command = (
        "lockstep {recipe} search {run} --gallery GALLERY/ --query a.jpg --output hits.csv"
    )
    if not config.data:
        next_command = "lockstep {recipe} --data IMAGES/  # a folder for each class"

    return Task(
        model=model,
        train_size=len(train),
        load=train.load,
        data=train.data,
        steps=train.usual_steps,
        forward=forward,
        batch_loss=batch_loss,
        start=lambda evaluator: train.start(evaluator, head if has_neck else None),
        required_keys=train.required_keys,
        frozen=train.frozen,
        layers=[*model.encoder.layers(), nn.ModuleList([model.attention, model.projection])],
        evaluate=train.evaluate,
        evaluate_untrained=not config.stream,
        start_competes=config.is_closed_form and config.trains_backbone,
        val=train.val,
        test=train.test,
        best_by="map_at_r",
        higher_is_better=True,
        exported=("encoder.", "attention.", "whitening.", "projection."),  # without `classes`
        assets=train.assets,
        next_command=next_command,
    )


def restore(saved: Exported[Settings]) -> retrieval.Embedder:
    return saved.load_into(make_model(saved.config, saved.assets))


recipe = Recipe(
    Settings, build, restore, retrieval.make_predictor, retrieval.portable, retrieval.COMMANDS
)

if __name__ == "__main__":
    recipe.main()
