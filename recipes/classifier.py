"""A classifier for signals, images or sounds, with hard, soft or several labels, or numbers.

An encoder sums an example up, and a linear head scores each class. `config.mode` says what learns:

- `probe`: the encoder is frozen, and `fit_probe` solves the head. The steps then only tune the
  temperature of its logits, so they see no pixels. Small sets get this.
- `finetune`: `fit_probe` is the start, and the steps train the encoder beneath that head.
- `ensemble`: for series, the steps train a network beside the probe, and how to weigh the two.
- `gradient`: there is no probe, and the steps train the encoder and the head.

With `--teacher`, the targets are that classifier's soft labels. Given many pictures, the steps
train a copy of the student's encoder, and `refit` solves the probe again half way towards it.
With `--labels normal` there are no classes, and `build_on_normal` learns what is usual instead.
"""

from collections.abc import Collection
from typing import Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from common import (
    ByEffort,
    Choice,
    Evaluator,
    Exported,
    FromData,
    GrowingBatch,
    Length,
    Recipe,
    Task,
    TensorDict,
    load_predictor,
)
from common.methods import classifier

DEMO = dict(width=16, steps=800, val_fraction=0.2, eval_every=200)
# The width, optimizer and length of the ResNet of Ismail Fawaz et al. (2019). Its rate fell on
# plateaus, which a cosine stands in for.
PAPER = dict(
    width=64, distortion=0, label_smoothing=0, optimizer="adam", lr=1e-3, min_lr=1e-4,
    weight_decay=0, warmup_steps=0, batch_size=64, epochs=1500,
)  # fmt: skip
# `--help` and the manual are made from this table. A flag overrules it.
DEFAULTS: dict[str, dict[str, Any]] = {
    # What `auto` takes for each kind of data.
    "photographs": dict(
        backbone=ByEffort("facebook/dinov2-small", best="facebook/dinov2-base"), head="ridge",
        freeze_backbone=True, image_size=FromData("84 to 224"), views=FromData("up to 4"),
        min_crop=0.3, flip=0.5, jitter=0.15, warp=0,
    ),
    "photographs, where that gains": dict(  # in its place or beside it, by leave-one-out scores
        second_backbone=ByEffort(
            "google/siglip2-base-patch16-224", best="google/siglip2-large-patch16-256"
        ),
    ),
    "a student of a classifier": dict(
        backbone="mobilenet", image_size=FromData("84 to 288"), doubt_labels=False,
    ),
    "a student with many pictures": dict(
        freeze_backbone=False, wise_ft=0.5, views=0, steps=Length(300, epochs=6), lr=5e-4,
        layer_decay=1, eval_every=1000,
    ),
    "one photograph of each class": dict(
        views=FromData("up to 8"), min_crop=0.15, jitter=0.3, warp=1.0, blur=0.25,
        image_fit=FromData("backbone, for square ones"),
    ),
    "sounds": dict(
        encoder=ByEffort("openai/whisper-base", best="MIT/ast-finetuned-audioset-10-10-0.4593"),
        head="ridge", freeze_backbone=True,
    ),
    "series": dict(network="fixed"),
    "1,000 or more examples": dict(
        freeze_backbone=False, steps=Length(100, epochs=3),
        batch_size=GrowingBatch(32, min_steps=200),
    ),
    # What suits each mode.
    "a linear probe": dict(steps=200, batch_size=64, lr=0.03, warmup_steps=0, log_every=20),
    "normal examples alone": dict(freeze_backbone=True, image_size=FromData("about 336")),
    "fine-tuning": dict(
        lr=1.5e-5, layer_decay=0.9, warmup_steps=20, clip_norm=1,
        log_every=10, eval_every=100, save_every=100,
    ),
    "fine-tuning by LoRA": dict(lr=5e-4),
    "a pretrained network": dict(
        steps=Length(300, epochs=3, small_data_epochs=30), lr=1e-4,
        log_every=10, eval_every=100, save_every=100,
    ),
    "a head on a frozen network": dict(lr=1e-3),
    "a new network on images": dict(steps=Length(3000, epochs=10, small_data_epochs=30)),
    "a new network on sounds": dict(steps=Length(1000, epochs=10, small_data_epochs=30)),
    "a new network on series": dict(steps=Length(1000, epochs=10, small_data_epochs=30)),
}  # fmt: skip


class Settings(classifier.InputSettings):
    """Train a classifier on series, images or audio."""

    title = "Model and loss"
    recipe = "classifier"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    defaults = DEFAULTS
    help_example = "--data traces.npz --test-data later.npz --output runs/traces"
    help_settings = ("label_column", "group_column", "labels", "backbone")
    card_example = 'print(predictor.predict(["FILE"]), predictor.classes)'

    val_fraction: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """The fraction of --data to hold out. By default a tenth, if there are 300 examples or more."""
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. --effort best takes four times the epochs, and quick the fewest steps."""
    min_crop: float = 0.6
    jitter: float = 0.2
    lr: float = 5e-3
    weight_decay: float = 0.05
    warmup_steps: int = 30
    eval_every: int = 250

    def cases(self, given: Collection[str]) -> list[str]:
        """Name the rows of `DEFAULTS` that suit what learns."""
        if self.labels == "normal":
            return ["a linear probe", "normal examples alone"]
        if self.mode == "probe":
            return ["a linear probe"]
        if self.mode == "finetune":
            return ["fine-tuning", "fine-tuning by LoRA"] if self.lora_rank else ["fine-tuning"]
        if not self.pretrained_part:
            return []
        if self.lora_rank or not self.trains_backbone:
            return ["a pretrained network", "a head on a frozen network"]
        return ["a pretrained network"]

    def choose(self, given: Collection[str]) -> Choice:
        return classifier.choose(self, given)


def make_network(config: Settings, parts: classifier.ModelParts) -> classifier.Classifier:
    """Return an encoder for the kind of data, with a linear head."""
    standardise, encoder = parts.encoder()
    head = nn.Linear(encoder.features, parts.outputs)
    classifier.freeze_backbone(config, encoder)
    return classifier.Classifier(standardise, encoder, head)


def make_model(config: Settings, parts: classifier.ModelParts) -> nn.Module:
    """Return the network; or a linear probe, with the network beside it only in an ensemble."""
    if config.labels == "normal":
        return classifier.AnomalyDetector(parts)
    if config.mode == "gradient":
        return classifier.add_novelty(config, make_network(config, parts), parts.modality)
    network = make_network(config, parts) if config.mode == "ensemble" else None
    features = parts.fixed_features()
    blend = classifier.Blend(features, parts.ridge_shape(features), network)
    if config.mode == "finetune":  # examples that the head has learned would mislead the mixer
        blend.mixer.requires_grad_(False)
    if config.wise_ft and parts.train:
        blend.tuned = classifier.TunedCopy(features, parts.outputs)
    return classifier.add_novelty(config, blend, parts.modality)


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


def build_on_normal(config: Settings) -> Task:
    """Score an example by its distance from prototypes of the normal ones, on frozen features."""
    data = classifier.NormalData(config)
    model: Any = make_model(config, data.parts)

    def fit(features: classifier.NormalFeatures) -> None:
        trusted = features.without_suspects(model.prototypes)  # a few faults must not blind it
        model.calibrate(features.held_out_distances(model.prototypes, trusted))  # 5 % false alarms
        model.prototypes.learn(features.values, trusted)  # by k-means

    def forward(model: Any, batch: TensorDict, step: int) -> TensorDict:
        """The steps only set the scores' unit, by the spread of the held-out ones."""
        return {"loss": classifier.logistic_loss(model, model(probe_rows=batch["probe_rows"]))}

    return Task(
        model=model,
        data=data.batches,
        forward=forward,
        reduction="sum",
        weights=data.weights(model, fit),
        evaluation=data.evaluation(model),
        export=data.export(model),
        description=data.description,
    )


def build(config: Settings) -> Task:
    """Read the data, make the model, and say how it trains."""
    if config.labels == "normal":
        return build_on_normal(config)
    data = classifier.load(config, load_predictor(config.teacher) if config.teacher else None)
    model: Any = make_model(config, data.parts)

    def loss(logits: Tensor, batch: TensorDict) -> Tensor:
        # Where many labels look wrong, a target is the true class's posterior, and not the label.
        batch = classifier.with_label_posterior(model, logits, batch, data.smoothing)
        return (batch["weights"] * example_losses(logits, batch, data.labels)).sum()

    def fit_probe(features: classifier.ProbeFeatures) -> classifier.LinearProbe:
        """Solve the head on frozen features. Its leave-one-out scores stand in for validation."""
        probe = classifier.LinearProbe(features, features.targets)  # by squared error
        if features.is_zero_shot:  # Radford et al. (2021), and then self-training on the pool
            probe.learn_from_names()
            probe.set_head(model, data, loss)
            return probe
        if config.doubt_labels:  # Dawid and Skene (1979)
            probe.correct_label_noise(data)
        if features.is_one_shot:  # Snell et al. (2017)
            probe.add_prototypes()
        if features.unlabelled is not None:  # Iscen et al. (2019)
            probe.self_train(features.unlabelled, data.labels)
        if features.names is not None:  # as a prior, weighed by the leave-one-out loss
            probe.add_names(data.labels)
        probe.set_head(model, data, loss)  # the loss chooses only the temperature
        return probe

    start: Any = classifier.on_frozen_features(data, model, fit_probe)

    def refit(evaluator: Evaluator) -> None:
        """Average the pretrained and the fine-tuned weights (WiSE-FT, Wortsman et al. 2022)."""
        classifier.solve_again(model, model.tuned.interpolated(config.wise_ft), start, evaluator)

    def forward(model: nn.Module, batch: dict[str, Any], step: int) -> TensorDict:
        if config.mode == "probe":  # `probe_rows` pick the examples' leave-one-out scores
            logits = model(probe_rows=batch["probe_rows"])
        elif config.mode == "ensemble":  # a few examples teach the stacking, and not the network
            rows = {"probe_rows": batch["probe_rows"], "for_stacking": batch["for_stacking"]}
            logits = model(**batch["inputs"], **rows)
        elif config.wise_ft:
            logits = model(**batch["inputs"], by_tuned_copy=True)
        else:  # `values` are pixels, log-mels or series. Unequal lengths come with a `mask`.
            logits = model(**batch["inputs"])
        return {"loss": loss(logits, batch)}

    return Task(
        model=model,
        data=classifier.make_batches(data, model),
        start=start,
        forward=forward,
        reduction="sum",
        weight=lambda batch: batch["weights"].sum().item(),
        weights=classifier.make_weights(data, model),
        evaluation=classifier.make_evaluation(data, model, refit),
        start_competes=config.start_competes,  # unless the steps beat the probe, it is exported
        export=classifier.make_export(data, model),
        description=data.description,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    """Make a trained run's model again, without its data."""
    return saved.load_into(make_model(saved.config, classifier.parts_of(saved)))


recipe = Recipe(
    Settings,
    build,
    restore,
    classifier.ClassifierPredictor,
    classifier.portable,
    classifier.make_commands(Settings),
)

if __name__ == "__main__":
    recipe.main()
