"""One-shot voice conversion by a VAE with instance normalisation (Chou, Yeh and Lee 2019).

A content encoder, whose instance norm strips the voice, says what is spoken. A speaker encoder says
who speaks. A decoder learns to rebuild speech from the two, and converts when they are mixed.

With `--encoder`, the content encoder reads a frozen pretrained speech encoder's features, and the
decoder writes the envelopes of a source-filter vocoder. Without it, both work on log-mels.
"""

from collections.abc import Collection, Mapping
from functools import partial
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator
from torch import nn

from common import IN_STEPS, Choice, Exported, Recipe, Task, TensorDict
from common.methods import vae

DEMO = dict(
    channels=32, subsampling=(1, 2, 1), segment_frames=40, lambda_adversary=0, annealing_steps=50,
    steps=400, batch_size=16, lr=8e-3, log_every=20, eval_every=200, val_fraction=0.25, pairs=24,
)  # fmt: skip
WITH_ENCODER = dict(
    channels=160, code_size=64, segment_frames=120, disguise=1.0, lambda_kl=0.15,
    annealing_steps=300, batch_size=16, lr=2e-3, warmup_steps=100, clip_norm=10,
    pairs=24,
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


class Settings(vae.ConversionSettings):
    """Train a model that says one recording's words in another's voice."""

    title = "Model and loss"
    recipe = "vae"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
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
    """The weight of the loss against over-smoothed output."""
    lambda_adversary: float = Field(1.0, ge=0)
    """How hard the content code works against a classifier that listens for the speaker in it."""
    annealing_steps: Annotated[int, IN_STEPS] = Field(600, ge=0)
    """Steps over which the KL and adversary weights rise from 0."""

    steps: int | None = Field(None, gt=0)
    """Optimizer updates. By default they follow the data and --effort."""
    lr: float = 3e-3
    weight_decay: float = 0.1
    warmup_steps: int = 50
    clip_norm: float = 5.0
    eval_every: int = 900

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        return super().implied(given) | (WITH_ENCODER if self.encoder else {})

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


def losses(config: Settings, model: nn.Module, batch: TensorDict, step: int) -> TensorDict:
    """Return each part of the loss, summed over the real frames of a micro-batch."""
    ramp = annealed(config, step)
    rebuilt = vae.architecture(config).reconstruct(model, batch, config.lambda_adversary * ramp)
    parts = {
        "reconstruction": vae.masked_l1(rebuilt.output, rebuilt.target, rebuilt.weights),
        "kl": vae.gaussian_kl(rebuilt.mean, rebuilt.log_variance),
        **rebuilt.own_losses,
    }
    loss = config.lambda_rec * parts["reconstruction"] + config.lambda_kl * ramp * parts["kl"]
    # The first two are the model's on log-mels, and the last is the other's.
    weights = {"spread": config.lambda_spread, "pitch": 1.0, "unadapted": config.lambda_rec / 2}
    for name, weight in weights.items():
        if weight and name in parts:
            loss = loss + weight * parts[name]
    if "adversary" in parts:  # only its gradient joins: its value rises as the code improves
        loss = loss + (parts["adversary"] - parts["adversary"].detach())
    frames = batch["mask"].sum(1)
    return {name: (part * frames).sum() for name, part in (parts | {"loss": loss}).items()}


def build(config: Settings) -> Task:
    model = make_model(config)
    train = vae.TrainingSet(config, model)
    # The judges are downloads, which a run without pretrained parts needs only for a test.
    is_judged = config.encoder or train.test is not None

    next_command = (
        "lockstep {recipe} convert {run} --source words.wav --target voice.wav --output new.wav"
    )
    if not config.data:
        next_command = "lockstep {recipe} --data YOUR_SPEECH/  # a folder for each speaker"

    return Task(
        model=model,
        train_size=len(train),
        load=train.load,
        data=train.data,
        steps=config.steps_for(len(train), 1600 if config.encoder else 4500, epochs=10),
        forward=partial(losses, config),
        reduction="sum",
        weight=lambda batch: batch["mask"].sum().item(),
        coefficients=lambda step: {"kl_weight": config.lambda_kl * annealed(config, step)},
        layers=train.layers,
        frozen=train.frozen,
        evaluate=partial(vae.assess, config, losses),
        evaluate_at_end=partial(vae.judge, config) if is_judged else None,
        val=train.val,
        test=train.test,
        assets=train.assets,
        next_command=next_command,
    )


def restore(saved: Exported[Settings]) -> nn.Module:
    return saved.load_into(make_model(saved.config, saved.assets))


recipe = Recipe(
    Settings, build, restore, vae.VoicePredictor, vae.portable, vae.make_commands(losses)
)

if __name__ == "__main__":
    recipe.main()
