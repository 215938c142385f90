"""Captioning: a sentence about a recording or a picture.

An encoder turns the input into features, a bridge makes a few vectors of those, and a language
model writes the caption after that prefix. Each end is small and new, or pretrained. By default
the encoder is a frozen Whisper or SigLIP. It gets each input once, and the steps see its features.
"""

from collections.abc import Collection
from typing import Any

from pydantic import Field
from torch import nn

from common import ByEffort, Choice, Exported, Recipe, Task, TensorDict
from common.methods import captioning

DEMO = dict(
    width=16, decoder_width=64, bridge_seconds=0.32, dropout=0, spec_augment=0.5,
    steps=500, val_fraction=0.1, eval_every=100,
)  # fmt: skip
# docs/captioning.md names its sources. This has not been trained here.
PAPER = dict(
    encoder="openai/whisper-small", decoder="openai-community/gpt2", bridge_seconds=0.1,
    max_seconds=30, beams=8, lr=1e-4, warmup_steps=1000, batch_size=16,
    steps=25_000, eval_every=1000, save_every=1000,
)  # fmt: skip
# `--help` and the manual are made from this table. A flag overrules it.
DEFAULTS: dict[str, dict[str, Any]] = {
    # What `auto` takes.
    "sounds": dict(
        encoder=ByEffort("openai/whisper-base", best="MIT/ast-finetuned-audioset-10-10-0.4593"),
        encoder_layers="several", length_pool=16,
        mixup=0.4, bridge_dropout=0.5, consensus=True, beams=8,
        sentence_model="sentence-transformers/all-MiniLM-L6-v2",
    ),
    "pictures": dict(
        backbone=ByEffort(
            "google/siglip2-base-patch16-224", best="google/siglip2-large-patch16-256"
        ),
        mixup=0.4, bridge_dropout=0.5, consensus=True, beams=8, length_penalty=0,
        batch_size=32, eval_every=500,
        sentence_model="sentence-transformers/all-MiniLM-L6-v2",
    ),
    "--effort best": dict(decoder="openai-community/gpt2", freeze_decoder=False),
    # What suits each part.
    "a pretrained encoder": dict(freeze_encoder=True, distortion=0),
    "a frozen encoder": dict(spec_augment=0),
    "a small decoder": dict(steps=captioning.CaptionLength(1500, epochs=20, small_data_epochs=250)),
    "a small decoder on pictures": dict(
        steps=captioning.CaptionLength(1500, epochs=8, small_data_epochs=250),
    ),
    "a pretrained decoder": dict(
        freeze_decoder=True, steps=captioning.CaptionLength(300, epochs=20, small_data_epochs=250),
    ),
    "any pretrained part": dict(
        lr=1e-3, batch_size=16, warmup_steps=20, bridge_seconds=1.0,
        log_every=10, eval_every=250, save_every=250,
    ),
    "fine-tuning": dict(lr=1e-4),
    "several frozen layers": dict(batch_size=32, bridge_seconds=0.64, eval_every=500),
}  # fmt: skip


class Settings(captioning.TrainingSettings):
    """Train a model that describes a sound or a picture in words."""

    title = "Loss"
    recipe = "captioning"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    defaults = DEFAULTS
    help_example = "--data clotho/ --output runs/captions"
    help_settings = ("caption_column", "encoder", "backbone", "decoder")
    card_example = 'print(predictor.caption(["sound.wav"]))'

    keyword_weight: float = Field(4.0, ge=0)
    """A head guesses the caption's words from the input alone. For a small decoder."""

    val_fraction: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """The fraction of --data to hold out. By default a tenth, if there are 300 files or more."""
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. --effort best takes four times the epochs, and quick limits them."""
    lr: float = 2e-3
    weight_decay: float = 0.05
    warmup_steps: int = 50
    clip_norm: float = 1.0

    def cases(self, given: Collection[str]) -> list[str]:
        """Name the rows of `DEFAULTS`. A pretrained part is frozen unless a flag says otherwise."""
        parts = self.pretrained_ends
        tuned = [p for p in parts if f"freeze_{p}" in given and not getattr(self, f"freeze_{p}")]
        cases = [f"a pretrained {part}" for part in parts]
        if "encoder" in parts and "encoder" not in tuned:
            cases.append("a frozen encoder")
        if parts and self.preset != "paper":
            cases += ["any pretrained part", "fine-tuning"] if tuned else ["any pretrained part"]
        if parts == ["encoder"] and not tuned and self.encoder_layers == "several":
            cases.append("several frozen layers")
        return cases

    def choose(self, given: Collection[str]) -> Choice:
        return captioning.choose(self, given)

    @property
    def uses_keywords(self) -> bool:
        """Whether a keyword head teaches the encoder, which learns slowly through the decoder."""
        is_small = self.decoder == captioning.SMALL
        return bool(self.keyword_weight) and is_small and not self.freeze_encoder


def make_model(config: Settings, encoder: Any, decoder: Any) -> captioning.Captioner:
    """Bridge the encoder and the decoder, and freeze what the settings ask for."""
    dropout = config.dropout if config.bridge_dropout is None else config.bridge_dropout
    model = captioning.Captioner(encoder, decoder, config.bridge_seconds, dropout)
    captioning.freeze_parts(config, model)
    return model


def build(config: Settings) -> Task:
    """Read the data, make the model, and say how it trains."""
    inputs = captioning.open_inputs(config)
    data = captioning.load(config, inputs)
    decoder, vocabulary = captioning.make_decoder(config, data.texts)
    model = make_model(config, inputs.encoder, decoder)
    if config.uses_keywords:
        model.add_module("keywords", nn.Linear(model.bridge.features, len(vocabulary)))
    train = captioning.TrainingSet(config, data, model, vocabulary)

    def forward(model: Any, batch: dict[str, Any], step: int) -> TensorDict:
        """Return sums over the real tokens. The logits are (batch, tokens, vocabulary)."""
        # Where `encoded` is set, `values` are a frozen encoder's features.
        logits, summary = model(batch["values"], batch["mask"], batch["tokens"], batch["encoded"])
        targets = batch["targets"]
        smoothing = config.label_smoothing
        parts = captioning.token_losses(logits, targets, smoothing)  # smoothed cross-entropy
        if config.uses_keywords:
            guess = model.keywords(summary.to(model.bridge.norm.weight.dtype))
            parts["keywords"] = captioning.keyword_loss(guess, targets, vocabulary.end, smoothing)
            parts["loss"] = parts["loss"] + config.keyword_weight * parts["keywords"]
        return parts

    return Task(
        model=model,
        data=train.data,
        forward=forward,
        reduction="sum",
        weight=lambda batch: (batch["targets"] != captioning.IGNORED).sum().item(),
        weights=train.weights,
        evaluation=train.evaluation,
        export=train.export,
        description=train.description,
    )


def restore(saved: Exported[Settings]) -> captioning.Captioner:
    """Make a trained run's model again, without its data."""
    encoder = captioning.inputs_of(saved).encoder
    decoder, _ = captioning.make_decoder(saved.config, assets=saved.assets)
    return saved.load_into(make_model(saved.config, encoder, decoder))


recipe = Recipe(
    Settings, build, restore, captioning.CaptionPredictor, captioning.portable, captioning.COMMANDS
)

if __name__ == "__main__":
    recipe.main()
