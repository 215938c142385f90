"""A classifier for signals, images or sounds, with hard, soft or several labels, or numbers.

An encoder sums an example up, and a linear head scores each class. On fixed features the head is
solved by ridge regression before the first step. The loss below then trains the scale of its
logits, and any network or encoder that learns with it.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from common import Choice, Exported, Recipe, Task, TensorDict, is_matrix
from common.methods import classifier

DEMO = dict(width=16, steps=800, val_fraction=0.2, eval_every=200)
# The width, optimizer and length of the ResNet of Ismail Fawaz et al. (2019). Its rate fell on
# plateaus, which a cosine stands in for.
PAPER = dict(
    width=64, distortion=0, label_smoothing=0, optimizer="adam", lr=1e-3, min_lr=1e-4,
    weight_decay=0, warmup_steps=0, batch_size=64, epochs=1500,
)  # fmt: skip
PRETRAINED = dict(lr=1e-4, log_every=10, eval_every=100, save_every=100)
RIDGE = dict(steps=200, batch_size=64, lr=0.03, warmup_steps=0, log_every=20)  # few weights learn
TUNED = PRETRAINED | dict(lr=1.5e-5, layer_decay=0.9, warmup_steps=20, clip_norm=1)


class Settings(classifier.InputSettings):
    """Train a classifier on series, images or audio."""

    title = "Model and loss"
    recipe = "classifier"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    help_example = "--data traces.npz --test-data later.npz --output runs/traces"
    help_settings = ("label_column", "group_column", "labels", "backbone")
    card_example = 'print(predictor.predict(["FILE"]), predictor.classes)'

    val_fraction: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """The fraction of --data to hold out. By default a tenth, if there are 300 examples or more."""
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. By default 1,000 (images: 3,000), and more by the data and --effort."""
    min_crop: float = 0.6
    jitter: float = 0.2
    lr: float = 5e-3
    weight_decay: float = 0.05
    warmup_steps: int = 30
    eval_every: int = 250

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        """Suit the learning rate and the length to what learns."""
        if self.network in ("rocket", "fixed"):
            return RIDGE
        if self.tunes_features:
            return TUNED | {"lr": 5e-4} if self.lora_rank else TUNED
        if self.head == "ridge":
            return RIDGE
        if not self.pretrained_part:
            return {}
        keeps_backbone = self.lora_rank or not self.trains_backbone
        return PRETRAINED | {"lr": 1e-3} if keeps_backbone else PRETRAINED

    def choose(self, given: Collection[str]) -> Choice:
        return classifier.choose(self, given)


def make_network(config: Settings, parts: classifier.ModelParts) -> classifier.Classifier:
    standardise, encoder = parts.encoder()
    head = nn.Linear(encoder.features, parts.outputs)
    classifier.freeze_backbone(config, encoder)
    return classifier.Classifier(standardise, encoder, head)


def make_model(config: Settings, parts: classifier.ModelParts) -> nn.Module:
    """Return the network; or a ridge head on fixed features, with the network only in a blend."""
    if not config.solves_head:
        return classifier.add_novelty(config, make_network(config, parts))
    network = make_network(config, parts) if config.trains_network else None
    features = parts.fixed_features()
    blend = classifier.Blend(features, parts.ridge_shape(features), network)
    return classifier.add_novelty(config, blend)


def example_losses(logits: Tensor, batch: TensorDict, labels: str) -> Tensor:
    """Return each example's loss. The logits and the smoothed targets are (batch, classes)."""
    targets = batch["targets"]
    if labels == "regression":
        return (logits - targets).square().mean(1)
    if labels == "multi":  # each class by a sigmoid of its own
        losses = F.binary_cross_entropy_with_logits(
            logits, targets, pos_weight=batch["class_weights"], reduction="none"
        )
        return (losses * batch["known"]).mean(1)  # an empty cell teaches nothing
    # KL divergence is cross-entropy, less its least possible value.
    return F.kl_div(logits.log_softmax(1), targets, reduction="none").sum(1)


def build(config: Settings) -> Task:
    data = classifier.load(config)
    model = make_model(config, data.parts)
    train = classifier.training_set(data, model)

    def loss(logits: Tensor, batch: TensorDict) -> Tensor:
        return (batch["weights"] * example_losses(logits, batch, train.scheme.mode)).sum()

    def forward(model: nn.Module, batch: dict[str, Any], step: int) -> TensorDict:
        logits = model(**batch["inputs"])
        # Where many labels are wrong, a target is the true class's posterior, and not the label.
        return {"loss": loss(logits, train.believed(logits, batch))}

    next_command = "lockstep {recipe} predict {run} --data NEW_DATA --output predictions.csv"
    if not config.data:
        next_command = "lockstep {recipe} --data traces.npz  # arrays x and y"

    return Task(
        model=model,
        train_size=len(train),
        load=train.load,
        data=train.data,
        steps=train.usual_steps,
        forward=forward,
        reduction="sum",
        weight=lambda batch: batch["weights"].sum().item(),
        start=partial(train.start, loss),
        solved=train.solved_weights,
        finish=train.finish,
        skipped_keys=train.skipped_keys,
        required_keys=train.required_keys,
        frozen=train.frozen,
        layers=train.layers,
        decays=is_matrix,
        evaluate=train.evaluate,
        evaluate_at_end=train.evaluate_at_end,
        overview=train.overview,
        start_competes=config.has_rival_start,
        val=train.val,
        test=train.test,
        best_by=train.best_by,
        exported=train.exported,
        assets=train.assets,
        next_command=next_command,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    return saved.load_into(make_model(saved.config, classifier.parts_of(saved)))


recipe = Recipe(
    Settings,
    build,
    restore,
    classifier.ClassifierPredictor,
    classifier.portable,
    classifier.COMMANDS,
)

if __name__ == "__main__":
    recipe.main()
