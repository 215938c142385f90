"""Audio captioning: a sentence about a recording.

An encoder turns the spectrogram into frames, a bridge pools those into a few vectors, and a
language model writes the caption after that prefix. Each end is small and new, or pretrained.
"""

from collections.abc import Collection
from typing import Any

from pydantic import Field
from torch import nn

from common import Choice, Exported, Recipe, Task, TensorDict, is_matrix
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
PRETRAINED = dict(
    batch_size=16, warmup_steps=20, bridge_seconds=1.0, log_every=10, eval_every=250, save_every=250
)  # fmt: skip
SEVERAL_LAYERS = dict(batch_size=32, bridge_seconds=0.64, eval_every=500)


class Settings(captioning.TrainingSettings):
    """Train a model that describes a sound in words."""

    title = "Loss"
    recipe = "captioning"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    help_example = "--data clotho/ --output runs/captions"
    help_settings = ("caption_column", "encoder", "decoder")
    card_example = 'print(predictor.caption(["sound.wav"]))'

    keyword_weight: float = Field(4.0, ge=0)
    """A head guesses the caption's words from the sound alone. For a small decoder."""

    val_fraction: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """The fraction of --data to hold out. By default a tenth, if there are 300 clips or more."""
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. By default they follow the data, the decoder and --effort."""
    lr: float = 2e-3
    weight_decay: float = 0.05
    warmup_steps: int = 50
    clip_norm: float = 1.0

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        """Freeze each pretrained part unless the user says otherwise, and suit the rest to that."""
        parts = [p for p in ("encoder", "decoder") if getattr(self, p) != captioning.SMALL]
        tuned = [p for p in parts if f"freeze_{p}" in given and not getattr(self, f"freeze_{p}")]
        values: dict[str, Any] = {f"freeze_{part}": True for part in parts}
        if "encoder" in parts:
            values["distortion"] = 0
            if "encoder" not in tuned:
                values["spec_augment"] = 0
        if parts and self.preset != "paper":
            values |= PRETRAINED | {"lr": 1e-4 if tuned else 1e-3}
        if parts == ["encoder"] and not tuned and self.encoder_layers == "several":
            values |= SEVERAL_LAYERS
        return values

    def choose(self, given: Collection[str]) -> Choice:
        return captioning.choose(self, given)

    @property
    def uses_keywords(self) -> bool:
        """Whether a keyword head teaches the encoder, which learns slowly through the decoder."""
        is_small = self.decoder == captioning.SMALL
        return bool(self.keyword_weight) and is_small and not self.freeze_encoder


def make_model(config: Settings, encoder: Any, decoder: Any) -> captioning.Captioner:
    model = captioning.Captioner(encoder, decoder, config.bridge_seconds, config.dropout)
    captioning.freeze_parts(config, model)
    return model


def build(config: Settings) -> Task:
    encoder = captioning.make_audio_encoder(config)
    data = captioning.load(config, encoder)
    decoder, vocabulary = captioning.make_decoder(config, data.texts)
    model = make_model(config, encoder, decoder)
    if config.uses_keywords:
        model.add_module("keywords", nn.Linear(2 * encoder.features, len(vocabulary)))
    train = captioning.TrainingSet(config, data, model, vocabulary)

    def forward(model: Any, batch: dict[str, Any], step: int) -> TensorDict:
        """Return sums over the real tokens. The logits are (batch, tokens, vocabulary)."""
        logits, summary = model(batch["sound"], batch["mask"], batch["tokens"], batch["encoded"])
        targets, smoothing = batch["targets"], config.label_smoothing
        parts = captioning.token_losses(logits, targets, smoothing)  # smoothed cross-entropy
        if config.uses_keywords:
            guess = model.keywords(summary.to(model.bridge.norm.weight.dtype))
            parts["keywords"] = captioning.keyword_loss(guess, targets, vocabulary.end, smoothing)
            parts["loss"] = parts["loss"] + config.keyword_weight * parts["keywords"]
        return parts

    next_command = "lockstep {recipe} caption {run} --data SOUNDS/ --output captions.csv"
    if not config.data:
        next_command = "lockstep {recipe} --data SOUNDS/  # with a metadata.csv"

    return Task(
        model=model,
        train_size=len(train),
        load=train.load,
        data=train.data,
        steps=train.usual_steps,
        forward=forward,
        reduction="sum",
        weight=lambda batch: (batch["targets"] != captioning.IGNORED).sum().item(),
        skipped_keys=train.skipped_keys,
        required_keys=train.required_keys,
        frozen=train.frozen,
        layers=model.layers(),
        decays=is_matrix,
        blocks=captioning.blocks_of(model.decoder),
        evaluate=train.evaluate,
        val=train.val,
        test=train.test,
        best_by=train.best_by,
        higher_is_better=True,
        exported=("encoder.", "bridge.", "decoder."),  # without `keywords`
        assets=train.assets,
        next_command=next_command,
    )


def restore(saved: Exported[Settings]) -> captioning.Captioner:
    encoder = captioning.make_audio_encoder(saved.config, saved.assets)
    decoder, _ = captioning.make_decoder(saved.config, assets=saved.assets)
    return saved.load_into(make_model(saved.config, encoder, decoder))


recipe = Recipe(
    Settings, build, restore, captioning.CaptionPredictor, captioning.portable, captioning.COMMANDS
)

if __name__ == "__main__":
    recipe.main()
