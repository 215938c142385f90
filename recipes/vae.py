"""One-shot voice conversion by a VAE with instance normalisation (Chou, Yeh and Lee 2019).

A content encoder, whose instance norm strips the voice, says what is spoken. A speaker encoder says
who speaks. A decoder learns to rebuild speech from the two, and converts when they are mixed.

With `--encoder`, the content encoder reads a frozen pretrained speech encoder's features, and the
decoder writes the envelopes of a source-filter vocoder. Without it, both work on log-mels.
"""

from collections.abc import Collection, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import Tensor, nn
from typer import Option

from common import (
    Config,
    Evaluation,
    Evaluator,
    Export,
    Exported,
    Objective,
    Recipe,
    Report,
    Task,
    TrainingData,
    Weights,
)
from common.audio.f0 import RATE
from common.audio.pitch import STEPS_PER_OCTAVE, PitchTracker
from common.audio.speech_encoders import SpeechEncoder
from common.audio.vocoders import GRIFFIN_LIM, load_vocoder
from common.commands.recipe import Run
from common.core.batches import TensorDict, chunks
from common.core.config import ADJUSTABLE, IN_STEPS, INHERITED, NEEDS_ALL_FEATURES, Choice
from common.core.devices import batch_factor
from common.core.evaluation import print_metrics
from common.core.randomness import generator
from common.core.samples import optional_samples
from common.data.cache_folder import digest_of
from common.data.intake import or_default
from common.data.loading import DataSplits, training_reading
from common.data.reading import Reading
from common.data.stream.order import stream_order
from common.methods.vae.adain_features import is_features
from common.methods.vae.auto import choose_converter
from common.methods.vae.build import indexed_segments, make_features, make_speech_reader
from common.methods.vae.conversion import Converter
from common.methods.vae.convert_files import convert_files
from common.methods.vae.dataset import Speech, load_speech
from common.methods.vae.envelope_conversion import EnvelopeConverter
from common.methods.vae.envelope_model import EnvelopeVAE
from common.methods.vae.envelope_segments import EnvelopeSegments, as_another_voice, unpack_rows
from common.methods.vae.envelopes import MelEnvelopes, PretrainedEnvelopes
from common.methods.vae.evaluation import (
    AnyConverter,
    conversion_metrics,
    conversion_samples,
    demo_samples,
)
from common.methods.vae.feature_space import FeatureSpace
from common.methods.vae.judges import WORD_JUDGE
from common.methods.vae.judging import judged_metrics
from common.methods.vae.losses import gaussian_kl, global_variance_l1, masked_l1, pitch_l1
from common.methods.vae.model import AdainVC, Shape
from common.methods.vae.predictor import VoicePredictor
from common.methods.vae.segments import Reference, Segments, disguise, widened
from common.methods.vae.settings import SpeechSettings
from common.methods.vae.utterance import Utterance
from common.run.export import read_export

Model = AdainVC | EnvelopeVAE

BEST = "auto"
"""The vocoder that suits a model best."""
PAUSE_WEIGHT, UNADAPTED_WEIGHT = 0.25, 0.5

DEMO = dict(
    channels=32, subsampling=(1, 2, 1), segment_frames=40, lambda_adversary=0, annealing_steps=50,
    steps=400, batch_size=16, lr=8e-3, log_every=20, eval_every=200, val_fraction=0.25, pairs=24,
)  # fmt: skip
WITH_ENCODER = dict(
    channels=160, code_size=64, segment_frames=120, disguise=1.0, lambda_kl=0.15,
    annealing_steps=300, batch_size=12, steps=2000, lr=2e-3, warmup_steps=100, clip_norm=10,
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


class Settings(SpeechSettings, Config):
    """Train a model that says one recording's words in another's voice."""

    title = "Model and loss"
    recipe = "vae"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    changed_defaults = {  # noqa: RUF012
        "demo": ("channels", "lambda_adversary", "annealing_steps", "steps", "batch_size", "lr")
    }
    help_example = "--data speech/ --output runs/voices"
    help_settings = ("speaker_column", "encoder")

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
    segment_frames: PositiveInt = 48
    """The length of a training example. With --encoder a frame is 20 ms."""
    reference: Reference = "other"
    """What the speaker encoder hears: other speech of the speaker, or the paper's same segment."""
    disguise: float = Field(0.9, ge=0, le=5)
    """How strongly the voice is altered before the content encoder hears it."""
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
    pairs: Annotated[int, ADJUSTABLE] = Field(100, ge=0)
    """Conversions that each evaluation has judged."""
    encoder: Annotated[str | None, INHERITED] = None
    """A Whisper, wav2vec2, HuBERT or WavLM by Hub id or folder, whose features are the content."""
    word_judge: Annotated[str, ADJUSTABLE] = WORD_JUDGE
    """The recogniser that counts word errors at the end: a CTC model, a Whisper, or `off`."""
    speaker_judge: Annotated[str | None, ADJUSTABLE] = None
    """An x-vector model, or `resemblyzer`, which is the default where it is installed, or `off`."""

    steps: int | None = 4500
    lr: float = 3e-3
    weight_decay: float = 0.1
    warmup_steps: int = 50
    clip_norm: float = 5.0
    eval_every: int = 900

    def choose(self, given: Collection[str]) -> Choice:
        return choose_converter(self, self.encoder, given)

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        has_encoder = given.get("encoder") not in (None, "small", "none", "None", "null")
        return super().implied(given) | (WITH_ENCODER if has_encoder else {})

    @field_validator("encoder")
    @classmethod
    def _small_is_none(cls, name: str | None) -> str | None:
        return None if name == "small" else name

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.encoder and (self.sample_rate != RATE or self.index or is_features(self.data)):
            raise ValueError(f"--encoder needs recordings at --sample-rate {RATE}, and no --index")
        if self.stream and self.encoder:
            raise ValueError(f"--encoder {NEEDS_ALL_FEATURES}")
        stride = prod(self.subsampling)
        if self.segment_frames % stride or self.segment_frames < 2 * stride:
            raise ValueError(f"--segment-frames must be a multiple of {stride}, from {2 * stride}")
        if self.cepstra > self.mels:
            raise ValueError(f"--cepstra must be at most --mels, which is {self.mels}")
        return self


def make_model(config: Settings) -> AdainVC:
    shape = Shape(
        channels=config.channels,
        code_size=config.code_size,
        bank_size=config.bank_size,
        kernel_size=config.kernel_size,
        subsampling=config.subsampling,
        activation=config.activation,
    )
    return AdainVC(
        FeatureSpace(config.mels, config.cepstra),
        PitchTracker(make_features(config)),
        shape,
        guided=config.guided,
        with_adversary=config.lambda_adversary > 0,
    )


def load_data(config: Settings) -> DataSplits[Speech]:
    return load_speech(config, make_speech_reader(config, training_reading(config)))


def annealed(config: Settings, step: int) -> float:
    """Return the share of the KL and adversary weights that applies at this step."""
    return min(1.0, step / max(config.annealing_steps, 1))


def loss_sums(config: Settings, model: AdainVC, batch: TensorDict, step: int) -> TensorDict:
    """Return each part of the loss, summed over the real frames of a micro-batch."""
    batch = widened(batch)
    mels, mask = batch["mels"], batch["mask"]  # (batch, frames, mels), (batch, frames)
    disguised = disguise(mels, batch["disguise"], config.disguise if model.training else 0)
    harmonics = None
    if model.guided:
        pitch, voiced = model.pitch(mels)
        harmonics = model.pitch.harmonics(pitch, voiced)
    output, code, mean, log_variance, voice = model(disguised, batch["reference"], harmonics)
    target, envelope = model.space(mels), slice(model.space.content_size)
    smoothed = output if config.lambda_spread else output.detach()  # then it is only logged
    parts = {
        "reconstruction": masked_l1(output, target, mask),
        "kl": gaussian_kl(mean, log_variance),
        "spread": global_variance_l1(smoothed[..., envelope], target[..., envelope], mask),
    }
    parts["loss"] = (
        config.lambda_rec * parts["reconstruction"]
        + config.lambda_kl * annealed(config, step) * parts["kl"]
        + config.lambda_spread * parts["spread"]
    )
    if model.guided:
        usual = model.usual_pitch(voice)
        parts["pitch"] = pitch_l1(usual / STEPS_PER_OCTAVE, pitch / STEPS_PER_OCTAVE, voiced)
        parts["loss"] = parts["loss"] + parts["pitch"]
    if model.adversary and model.training:
        reversal = config.lambda_adversary * annealed(config, step)
        parts["adversary"] = model.adversary(code, batch["speaker"], mask, reversal)
        # Only its gradient joins the loss: its value rises as the code improves.
        parts["loss"] = parts["loss"] + (parts["adversary"] - parts["adversary"].detach())
    return {name: (part * mask.sum(1)).sum() for name, part in parts.items()}


def envelope_loss_sums(
    config: Settings, model: EnvelopeVAE, batch: TensorDict, step: int
) -> TensorDict:
    """Return each part of the loss with `--encoder`, summed over the segments' real frames."""
    features, speeches = [], []
    for own, speech in map(unpack_rows, (batch["segment"], batch["reference"])):
        if model.training:
            speech = as_another_voice(speech, batch["disguise"], config.disguise, model.basis)
        features.append(own)
        speeches.append(speech)
    mask, reference_mask = (batch[name].to(model.basis) for name in ("mask", "reference_mask"))
    outputs = model(features, speeches, reference_mask)

    def l1(name: str, speech: Utterance, real: Tensor) -> Tensor:
        weights = real * (PAUSE_WEIGHT + (1 - PAUSE_WEIGHT) * speech.is_speech)
        return masked_l1(
            outputs[name] @ model.whitening, speech.envelope @ model.whitening, weights
        )

    parts = {
        "reconstruction": l1("adapted", speeches[0], mask),
        "unadapted": (
            l1("segment", speeches[0], mask) + l1("reference", speeches[1], reference_mask)
        )
        / 2,
        "kl": gaussian_kl(outputs["mean"], outputs["log_variance"]),
    }
    parts["loss"] = (
        config.lambda_rec * (parts["reconstruction"] + UNADAPTED_WEIGHT * parts["unadapted"])
        + config.lambda_kl * annealed(config, step) * parts["kl"]
    )
    return {name: (part * mask.sum(1)).sum() for name, part in parts.items()}


def assess(config: Settings, model: Model, evaluator: Evaluator, speech: Speech) -> Report:
    """Measure the loss at its final KL weight and how well conversion works, and make samples."""
    segments: Segments | EnvelopeSegments
    if isinstance(model, EnvelopeVAE):
        segments = make_envelope_segments(config, model, speech)
        segments.cache.fill(evaluator)
        sums_of = partial(envelope_loss_sums, config, model)
    else:
        segments = Segments(speech, config.segment_frames, config.reference)
        sums_of = partial(loss_sums, config, model)

    def batch_sums(examples: range) -> dict[str, float]:
        batch = segments.load(examples, [generator(config.seed, "assess", i) for i in examples])
        batch = {name: tensor.to(evaluator.device) for name, tensor in batch.items()}
        sums = sums_of(batch, config.annealing_steps + 1)
        sums["frames"] = batch["mask"].sum()
        return {name: value.item() for name, value in sums.items()}

    parts = evaluator.map_batches(
        batch_sums, chunks(len(segments), 16 * batch_factor(evaluator.device))
    )
    frames = sum(part.pop("frames") for part in parts)
    losses = {name: sum(part[name] for part in parts) / frames for name in parts[0]}
    converter = make_converter(config, model, BEST if speech[0].has_sound else GRIFFIN_LIM)
    metrics = conversion_metrics(converter, evaluator, speech, config.pairs)
    if config.data:
        samples = optional_samples(lambda: conversion_samples(converter, speech, config.seed))
    else:
        samples = optional_samples(lambda: demo_samples(converter))
    return Report(losses | metrics, samples)


def judge(config: Settings, model: Model, evaluator: Evaluator, speech: Speech) -> Report:
    """Have pretrained models count word errors and compare voices."""
    converter, judges = (
        make_converter(config, model, BEST),
        (config.word_judge, config.speaker_judge),
    )
    return Report(judged_metrics(converter, evaluator, speech, config.pairs, *judges))


def make_envelope_segments(
    config: Settings, model: EnvelopeVAE, speech: Speech
) -> EnvelopeSegments:
    mels_per_second = make_features(config).frames_per_second
    return EnvelopeSegments(speech, model, config.segment_frames, mels_per_second)


def make_converter(config: Settings, model: Model, vocoder: str) -> AnyConverter:
    features = make_features(config)
    of_mels = load_vocoder(GRIFFIN_LIM if vocoder == BEST else vocoder, features)
    if isinstance(model, EnvelopeVAE):
        revoice = None if vocoder == BEST else lambda wave: of_mels(features(wave))[: len(wave)]
        return EnvelopeConverter(model, PretrainedEnvelopes(model), features, revoice=revoice)
    converter = Converter(model, features, config.segment_frames, of_mels)
    if vocoder == BEST and config.guided and config.sample_rate == RATE:
        return EnvelopeConverter(model, MelEnvelopes(converter), features, for_words=converter)
    return converter


def build(config: Settings) -> Task:
    data = load_data(config)
    fingerprint = {
        "training": data.train.fingerprint(),
        "validation": (data.val or Speech()).fingerprint(),
    }
    starts = indexed_segments(config, data.train, data.val)
    if starts is not None:
        fingerprint["index"] = digest_of(starts.tobytes())
    frames_per_second = make_features(config).frames_per_second

    model: Model
    segments: Segments | EnvelopeSegments
    if config.encoder:
        model = EnvelopeVAE(SpeechEncoder.load(config.encoder), config.channels, config.code_size)
        segments = make_envelope_segments(config, model, data.train)
        forward, prepare = partial(envelope_loss_sums, config), segments.cache.fill
        load = segments.load
        weights, assets = Weights(frozen=("encoder.",)), {"encoder": model.encoder.assets}
    else:
        model = make_model(config)
        segments = Segments(data.train, config.segment_frames, config.reference, starts)
        model.space.fit(recording.mels for recording in data.train.sample(2000))
        forward, prepare = partial(loss_sums, config), None
        load = segments.load_compact
        encoders = nn.ModuleList([model.speaker, model.content])
        weights, assets = Weights(layers=[encoders, *model.decoder.layers()]), {}

    next_command = (
        "lockstep vae convert {run} --source words.wav --target voice.wav --output new.wav"
    )
    if not config.data:
        next_command = "lockstep vae --data YOUR_SPEECH/  # a folder for each speaker"
    # The judges are downloads, which a run without pretrained parts needs only for a test.
    is_judged = config.encoder or data.test is not None

    return Task(
        model=model,
        train_size=len(segments),
        load=lambda examples: load(examples.indices, examples.generators()),
        forward=forward,
        data=TrainingData(
            batches=stream_order(segments.streamed, config)
            if isinstance(segments, Segments)
            else None,
            name_of=segments.name_of,
            preview=lambda examples: segments.preview(examples, config.disguise, frames_per_second),
            fingerprint=fingerprint,
            reading=data.reading,
            prepare=prepare,
        ),
        objective=Objective(
            reduction="sum",
            weight=lambda batch: batch["mask"].sum().item(),
            coefficients=lambda step: {"kl_weight": config.lambda_kl * annealed(config, step)},
        ),
        weights=weights,
        evaluation=Evaluation(
            evaluate=partial(assess, config),
            evaluate_at_end=partial(judge, config) if is_judged else None,
            val=data.val,
            test=data.test,
        ),
        export=Export(assets=assets, next_command=next_command),
    )


def restore(saved: Exported[Settings]) -> Model:
    config = saved.config
    if not config.encoder:
        return saved.load_into(make_model(config))
    encoder = SpeechEncoder.remake(saved.assets["encoder"])
    return saved.load_into(EnvelopeVAE(encoder, config.channels, config.code_size))


def make_predictor(saved: Exported[Settings], vocoder: str = BEST) -> VoicePredictor:
    return VoicePredictor(make_converter(saved.config, restore(saved), vocoder))


recipe = Recipe(Settings, build, restore, make_predictor)


@recipe.command
def convert(
    run: Run,
    source: Annotated[list[Path], Option(help="What to say: a recording or a folder. May repeat.")],
    target: Annotated[list[Path], Option(help="The voice: a recording or a folder. May repeat.")],
    output: Annotated[Path, Option(help="A .wav file, or a folder for a folder of sources.")],
    vocoder: Annotated[
        str, Option(help="Or griffin-lim, or a SpeechT5 HiFi-GAN's Hub id or folder.")
    ] = BEST,
    reading: Reading | None = None,
) -> None:
    """Say the source's words in the target's voice."""
    predictor = make_predictor(read_export(run, Settings, reading), vocoder)
    convert_files(predictor.converter, source, target, output, reading)


@recipe.command
def evaluate(
    run: Run,
    data: Annotated[str, Option(help="Recordings of two or more speakers, as for training.")],
    speaker_column: Annotated[str | None, Option(help="The column that names the speaker.")] = None,
    words_column: Annotated[str | None, Option(help="The column that labels what is said.")] = None,
    pairs: Annotated[int, Option(min=0, help="How many conversions to judge.")] = 500,
    reading: Reading | None = None,
    word_judge: Annotated[str | None, Option(help="As for training, whose is the default.")] = None,
    speaker_judge: Annotated[str | None, Option(help="As for training.")] = None,
) -> None:
    """Print the loss, and how well conversion works, as JSON."""
    saved = read_export(run, Settings, reading)
    judges = {"word_judge": word_judge, "speaker_judge": speaker_judge}
    changes = {"pairs": pairs} | {name: value for name, value in judges.items() if value}
    config = saved.config.model_copy(update=changes)
    reader = make_speech_reader(config, reading).for_other_data(speaker_column, words_column)
    speech = reader.read(data)
    or_default(reading).refuse_unused_options()
    model = restore(saved)
    with torch.no_grad():
        report = assess(config, model, saved.evaluator, speech)
        print_metrics(report | judge(config, model, saved.evaluator, speech))


if __name__ == "__main__":
    recipe.main()
