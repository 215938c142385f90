"""One-shot voice conversion by a VAE with instance normalisation (Chou, Yeh and Lee 2019).

A content encoder, whose instance norm strips the voice, says what is spoken. A speaker encoder says
who speaks. A decoder learns to rebuild speech from the two, and converts when they are mixed.

`config.mode` says which of two models that is, and each has its loss:

- `envelopes`, by `envelope_losses`: the content encoder reads a frozen pretrained speech encoder's
  features, and the decoder writes a source-filter vocoder's envelopes. Sentences get this.
- `mels`, by `mel_losses`: without `--encoder`, both work on log-mels, as in the paper.
"""

from collections.abc import Collection, Mapping
from functools import partial
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from common import IN_STEPS, ByEffort, Choice, Exported, Length, Recipe, Task, TensorDict
from common.methods import vae

DEMO = dict(
    channels=32, subsampling=(1, 2, 1), segment_frames=40, lambda_adversary=0, annealing_steps=50,
    steps=400, batch_size=16, lr=8e-3, log_every=20, eval_every=200, val_fraction=0.25, pairs=24,
)  # fmt: skip
PAPER = dict(
    sample_rate=24_000, mels=512, fft_size=2048, hop_size=300, window_size=1200,
    min_hertz=0, max_hertz=12_000, cepstra=0,
    channels=128, code_size=128, bank_size=8, kernel_size=5, subsampling=(1, 2, 1, 2, 1, 2),
    activation="relu", segment_frames=128, reference="same", guided=False, disguise=0,
    lambda_rec=10, lambda_kl=1, lambda_spread=0, lambda_adversary=0, annealing_steps=20_000,
    optimizer="adam", lr=5e-4, amsgrad=True, weight_decay=1e-4, clip_norm=5,
    schedule="constant", warmup_steps=0, batch_size=128, steps=200_000,
    log_every=100, eval_every=5000, save_every=5000,
)  # fmt: skip
# `--help` and the manual are made from this table. A flag overrules it.
DEFAULTS: dict[str, dict[str, Any]] = {
    # What `auto` takes.
    "sentences": dict(
        encoder=ByEffort("openai/whisper-base", best="openai/whisper-small"),
        steps=vae.SpeechLength(400, per_minute=32, max_quick_steps=4800),
    ),
    # What suits each mode.
    "a pretrained encoder": dict(
        steps=Length(1600, epochs=10), channels=160, code_size=64, segment_frames=120, disguise=1.0,
        lambda_kl=0.15, annealing_steps=300, batch_size=16, lr=2e-3, warmup_steps=100, clip_norm=10,
        pairs=24,
    ),
    "log-mels": dict(steps=Length(4500, epochs=10)),
}  # fmt: skip
PAUSE_WEIGHT = 0.25


class Settings(vae.ConversionSettings):
    """Train a model that says one recording's words in another's voice."""

    title = "Model and loss"
    recipe = "vae"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    defaults = DEFAULTS
    help_example = "--data speech/ --output runs/voices"
    help_settings = ("speaker_column", "encoder")
    card_example = 'wave, rate = predictor.convert("words.wav", "voice.wav")'

    channels: PositiveInt = 80
    """The width of all three networks."""
    code_size: PositiveInt = 32
    """The width of the content code."""
    bank_size: PositiveInt = 3
    """The encoders start with convolutions of every width up to this."""
    kernel_size: PositiveInt = 5
    """The width of the residual blocks' convolutions."""
    subsampling: tuple[PositiveInt, ...] = Field((1, 2, 1, 1), min_length=1)
    """The stride of each residual block."""
    activation: Literal["silu", "relu"] = "silu"
    """The paper's ReLU has a corner, where rounding differences between machines grow."""
    cepstra: int = Field(30, ge=0)
    """Work on cepstra, and show the content encoder only this many. 0 is the paper's mels."""
    guided: bool = True
    """Give the output the target's measured pitch and average spectrum. The paper does not."""
    lambda_rec: float = Field(10.0, ge=0)
    """The weight of the L1 reconstruction loss."""
    lambda_kl: float = Field(0.3, ge=0)
    """The final weight of the KL term."""
    lambda_spread: float = Field(8.0, ge=0)
    """The weight of the global variance loss, against over-smoothed output."""
    lambda_adversary: float = Field(1.0, ge=0)
    """How hard the content code works against a classifier that listens for the speaker in it."""
    annealing_steps: Annotated[int, IN_STEPS] = Field(600, ge=0)
    """Steps over which the KL and adversary weights rise from 0."""

    steps: int | None = Field(None, gt=0)
    """Optimizer updates. --effort best takes four times as many, and quick limits them."""
    lr: float = 3e-3
    weight_decay: float = 0.1
    warmup_steps: int = 50
    clip_norm: float = 5.0
    eval_every: int = 900

    def cases(self, given: Collection[str]) -> list[str]:
        """Name the row of `DEFAULTS` that suits the model."""
        return ["a pretrained encoder" if self.mode == "envelopes" else "log-mels"]

    def choose(self, given: Collection[str]) -> Choice:
        return vae.choose(self, given)

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        stride = prod(self.subsampling)
        if self.segment_frames % stride or self.segment_frames < 2 * stride:
            raise ValueError(f"--segment-frames must be a multiple of {stride}, from {2 * stride}")
        if self.cepstra > self.mels:
            raise ValueError(f"--cepstra must be at most --mels, which is {self.mels}")
        return self


def make_model(config: Settings, assets: Mapping[str, Any] | None = None) -> nn.Module:
    """Return the model of the settings' mode. With an export's `assets` nothing is downloaded."""
    if config.encoder:
        encoder = vae.make_speech_encoder(config.encoder, assets)
        return vae.EnvelopeVAE(encoder, config.channels, config.code_size)
    shape = vae.Shape(
        channels=config.channels,
        code_size=config.code_size,
        bank_size=config.bank_size,
        kernel_size=config.kernel_size,
        subsampling=config.subsampling,
        activation=config.activation,
    )
    return vae.AdainVC(
        vae.FeatureSpace(config.mels, config.cepstra),
        vae.PitchTracker(vae.make_features(config)),
        shape,
        guided=config.guided,
        with_adversary=config.lambda_adversary > 0,
    )


def annealed(config: Settings, step: int) -> float:
    """Return the fraction of the KL and adversary weights that applies at this step."""
    return min(1.0, step / max(config.annealing_steps, 1))


def mel_losses(config: Settings, model: Any, batch: TensorDict, ramp: float) -> TensorDict:
    """Return each example's terms for the model on log-mels."""
    batch = vae.widened(batch)
    mels = batch["mels"]  # (batch, frames, mels)
    mask = batch["mask"]  # (batch, frames)
    # Speaker perturbation, so that the content code gains nothing from the voice.
    perturbed = vae.disguise(mels, batch["disguise"], config.disguise if model.training else 0)
    harmonics = None
    if config.guided:
        pitch, voiced = model.pitch(mels)
        harmonics = model.pitch.harmonics(pitch, voiced)
    output, code, mean, log_variance, voice = model(perturbed, batch["reference"], harmonics)
    target = model.space(mels)

    smooth = slice(model.space.content_size)  # the cepstra of the envelope
    terms = {"spread": vae.global_variance_l1(output[..., smooth], target[..., smooth], mask)}
    if config.guided:
        octaves = model.median_pitch(voice) / vae.STEPS_PER_OCTAVE
        terms["pitch"] = vae.pitch_l1(octaves, pitch / vae.STEPS_PER_OCTAVE, voiced)
    if model.adversary and model.training:  # whose gradient reaches the code reversed
        reversal = config.lambda_adversary * ramp
        terms["adversary"] = model.adversary(code, batch["speaker"], mask, reversal)
    terms["reconstruction"] = vae.masked_l1(output, target, mask)
    terms["kl"] = vae.gaussian_kl(mean, log_variance)

    loss = config.lambda_rec * terms["reconstruction"] + config.lambda_kl * ramp * terms["kl"]
    if config.lambda_spread:
        loss = loss + config.lambda_spread * terms["spread"]
    if config.guided:
        loss = loss + terms["pitch"]
    if "adversary" in terms:  # only its gradient joins: its value rises as the code improves
        loss = loss + (terms["adversary"] - terms["adversary"].detach())
    return terms | {"loss": loss}


def envelope_losses(config: Settings, model: Any, batch: TensorDict, ramp: float) -> TensorDict:
    """Return each example's terms for the model on a speech encoder's features."""
    features, segment = vae.unpack_rows(batch["segment"])
    reference_features, reference = vae.unpack_rows(batch["reference"])
    if model.training:  # both get another voice, which the features know nothing of
        segment = vae.as_another_voice(segment, batch["disguise"], config.disguise, model.basis)
        reference = vae.as_another_voice(reference, batch["disguise"], config.disguise, model.basis)
    mask = batch["mask"].to(model.basis)
    reference_mask = batch["reference_mask"].to(model.basis)
    outputs = model([features, reference_features], [segment, reference], reference_mask)

    def envelope_l1(output: Tensor, speech: Any, mask: Tensor) -> Tensor:
        """Compare (batch, frames, bands) as whitened cepstra. Pauses count less."""
        weights = mask * (PAUSE_WEIGHT + (1 - PAUSE_WEIGHT) * speech.is_speech)
        return vae.masked_l1(output @ model.whitening, speech.envelope @ model.whitening, weights)

    # `adapted` is the segment after the regression on the reference, as in a conversion.
    terms = {"reconstruction": envelope_l1(outputs["adapted"], segment, mask)}
    of_segment = envelope_l1(outputs["segment"], segment, mask)
    of_reference = envelope_l1(outputs["reference"], reference, reference_mask)
    terms["unadapted"] = (of_segment + of_reference) / 2
    terms["kl"] = vae.gaussian_kl(outputs["mean"], outputs["log_variance"])

    loss = config.lambda_rec * terms["reconstruction"] + config.lambda_kl * ramp * terms["kl"]
    return terms | {"loss": loss + config.lambda_rec / 2 * terms["unadapted"]}


def losses(config: Settings, model: nn.Module, batch: TensorDict, step: int) -> TensorDict:
    """Return each term of the loss, summed over the real frames of a micro-batch."""
    of_examples = envelope_losses if config.mode == "envelopes" else mel_losses
    terms = of_examples(config, model, batch, annealed(config, step))
    frames = batch["mask"].sum(1)
    return {name: (term * frames).sum() for name, term in terms.items()}


def build(config: Settings) -> Task:
    """Read the data, make the model, and say how it trains."""
    model = make_model(config)
    train = vae.TrainingSet(config, model)
    return Task(
        model=model,
        data=train.data,
        forward=partial(losses, config),
        reduction="sum",
        weight=lambda batch: batch["mask"].sum().item(),
        coefficients=lambda step: {"kl_weight": config.lambda_kl * annealed(config, step)},
        weights=train.weights,
        evaluation=train.evaluation(losses),
        export=train.export,
        description=train.description,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    """Make a trained run's model again, without its data."""
    return saved.load_into(make_model(saved.config, saved.assets))


recipe = Recipe(
    Settings, build, restore, vae.VoicePredictor, vae.portable, vae.make_commands(losses)
)

if __name__ == "__main__":
    recipe.main()
