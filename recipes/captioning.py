"""Audio captioning: a sentence about a recording.

An encoder turns the spectrogram into frames, a bridge pools those into a few vectors, and a
language model writes the caption after that prefix. Each end is small and new, or pretrained.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from torch import nn
from typer import Option

from common import (
    Config,
    Evaluation,
    Examples,
    Export,
    Exported,
    Objective,
    Recipe,
    Task,
    TrainingData,
    Weights,
)
from common.audio.augmentation import mixup, spec_augment, vary_sound
from common.audio.encoders import AudioEncoder, LayeredAudioEncoder
from common.audio.windows import check_windows
from common.commands.recipe import Run
from common.core.batches import TensorDict, similar_length_batch
from common.core.config import FALSE, Choice, Fraction
from common.core.console import notice
from common.core.csv_output import write_csv
from common.core.environment import is_compiled
from common.core.evaluation import Evaluator, print_metrics
from common.core.portable import Portable
from common.core.samples import Sample, Spectrograms, write_samples
from common.core.storage import expand_home
from common.data.cache import fingerprints
from common.data.intake import or_default
from common.data.loading import DataSplits, training_reading
from common.data.reading import Reading
from common.data.sources import choose_split, each_source
from common.data.stream.examples import sample_indices
from common.data.stream.order import stream_order
from common.methods.captioning.auto import choose_captioner
from common.methods.captioning.beam_search import shortest_unrepeated
from common.methods.captioning.build import (
    adapted_parts,
    encoder_cache,
    frozen_parts,
    make_audio_encoder,
    make_captioner,
    make_clip_reader,
    make_search,
)
from common.methods.captioning.dataset import (
    Clip,
    ClipReader,
    Clips,
    in_few_shapes,
    load_clips,
    sound_batch,
)
from common.methods.captioning.evaluation import CaptionWriter
from common.methods.captioning.losses import keyword_loss, token_losses
from common.methods.captioning.meaning import SENTENCE_MODEL, SentenceSimilarity
from common.methods.captioning.model import Captioner
from common.methods.captioning.predictor import CaptionPredictor, portable_captioner
from common.methods.captioning.scoring import check_candidates_file, score_files
from common.methods.captioning.settings import SMALL, CaptionerSettings
from common.methods.captioning.vocabulary import IGNORED, Vocabulary, teacher_forced
from common.models.masked import unpad_batch
from common.models.pretrained import blocks_of, frozen_names
from common.run.export import initialise_from, read_export
from common.training.optim import is_matrix

DEMO = dict(
    width=16, decoder_width=64, bridge_seconds=0.32, dropout=0, spec_augment=0.5,
    steps=500, val_fraction=0.1, eval_every=100,
)  # fmt: skip
# docs/captioning.md gives the source of each value. This has not been trained here.
PAPER = dict(
    encoder="openai/whisper-small", decoder="openai-community/gpt2", bridge_seconds=0.1,
    max_seconds=30, beams=8, lr=1e-4, warmup_steps=1000, batch_size=16,
    steps=25_000, eval_every=1000, save_every=1000,
)  # fmt: skip
CLIPS_FOR_STATISTICS = 24
SOUND_SHAPES = 4


class Settings(CaptionerSettings, Config):
    """Train a model that describes a sound in words."""

    title = "Loss and augmentation"
    recipe = "captioning"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012
    help_example = "--data clotho/ --output runs/captions"
    help_settings = ("caption_column", "encoder", "decoder")

    label_smoothing: Fraction = 0.1
    """The share of each target that is spread over the whole vocabulary."""
    keyword_weight: float = Field(4.0, ge=0)
    """A head guesses the caption's words from the sound alone. For a small decoder."""
    spec_augment: float = Field(1.0, ge=0, le=5)
    """At 1, four stripes of up to 10 % are masked. By default 0 for a frozen encoder."""
    distortion: float = Field(1.0, ge=0, le=10)
    """How much loudness, tone and pitch vary, for the small encoder."""
    mixup: float = Field(0.0, ge=0, le=4)
    """Mix a little of another clip into each. This is the alpha of the shares' distribution."""
    length_pool: int = Field(1, ge=1)
    """Sort the batches of this many steps by length together, so that they need less padding."""

    val_fraction: float | None = Field(None, ge=0, lt=1)  # type: ignore[assignment]
    """The share of --data to hold out. By default a tenth, if there are 300 clips or more."""
    steps: int | None = Field(None, gt=0)
    """Optimizer updates. By default 300 to 6,000, by the amount of data and the decoder."""
    lr: float = 2e-3
    weight_decay: float = 0.05
    warmup_steps: int = 50
    clip_norm: float = 1.0

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        preset = PAPER if given["preset"] == "paper" else {}
        parts = [p for p in ("encoder", "decoder") if given.get(p, preset.get(p, SMALL)) != SMALL]
        tuned = [part for part in parts if str(given.get(f"freeze_{part}")).lower() in FALSE]
        found: dict[str, Any] = {f"freeze_{part}": True for part in parts}
        if "encoder" in parts:
            found["distortion"] = 0
            if "encoder" not in tuned:
                found["spec_augment"] = 0
        if parts and not preset:
            found |= {"lr": 1e-4 if tuned else 1e-3, "batch_size": 16, "warmup_steps": 20}
            found |= {"bridge_seconds": 1.0, "log_every": 10, "eval_every": 250, "save_every": 250}
        if parts == ["encoder"] and not tuned and given.get("encoder_layers") == "several":
            found |= {"batch_size": 32, "bridge_seconds": 0.64, "eval_every": 500}
        return found

    def choose(self, given: Collection[str]) -> Choice:
        return choose_captioner(self, given)

    @model_validator(mode="after")
    def _stream_has_no_pool(self) -> Self:
        if self.stream and self.length_pool > 1:
            raise ValueError("--length-pool needs the clips' lengths, which --stream does not know")
        return self


def usual_steps(config: Settings, captions: int) -> int:
    """Return the steps of 20 epochs, within what a CPU can do. Little data gets up to 250."""
    usual = 1500 if config.decoder == SMALL else 300
    epoch = captions / config.batch_size
    return round(min(4 * usual, max(300, 20 * epoch, min(usual, 250 * epoch))))


def load_data(config: Settings, encoder: AudioEncoder) -> DataSplits[Clips]:
    return load_clips(config, make_clip_reader(config, encoder, training_reading(config)))


def uses_keywords(config: Settings) -> bool:
    """Whether a keyword head teaches the encoder, which learns slowly through the decoder alone."""
    return bool(config.keyword_weight) and config.decoder == SMALL and not config.freeze_encoder


def make_model(
    config: Settings, encoder: AudioEncoder, texts: Sequence[str]
) -> tuple[Captioner, Vocabulary]:
    model, vocabulary = make_captioner(config, encoder, texts)
    if uses_keywords(config):
        model.add_module("keywords", nn.Linear(2 * encoder.features, len(vocabulary)))
    return model, vocabulary


def make_writer(
    config: Settings, vocabulary: Vocabulary, usual: Mapping[str, int]
) -> CaptionWriter:
    similarity = SentenceSimilarity(config.sentence_model) if config.sentence_model else None
    return CaptionWriter(vocabulary, make_search(config, usual), config.label_smoothing, similarity)


def build(config: Settings) -> Task:
    encoder = make_audio_encoder(config)
    data = load_data(config, encoder)
    train, val, test = data.train, data.val, data.test
    # An example is one caption. `owners` gives the clip that each belongs to.
    owners = [number for number, clip in enumerate(train) for _ in clip.captions]
    texts = [text for clip in train for text in clip.captions]
    order = stream_order((streamed := train.streamed) and streamed.take(owners), config)
    if isinstance(encoder, LayeredAudioEncoder):
        some = sample_indices(train.streamed, len(train), CLIPS_FOR_STATISTICS)
        encoder.adapt([train[at].values for at in some])
    model, vocabulary = make_model(config, encoder, texts)
    captions = [vocabulary.encode(text) for text in texts]
    usual = {"no_repeat": shortest_unrepeated(captions), "max_tokens": max(map(len, captions))}
    writer = make_writer(config, vocabulary, usual)
    writer.check_room(model, [*train, *(val or ()), *(test or ())])
    distortion = config.distortion if config.encoder == SMALL else 0
    cache = None
    is_fixed = config.freeze_encoder and "encoder" not in adapted_parts(config)
    if is_fixed and not (config.spec_augment or distortion or order):
        cache = encoder_cache(model, config, train)
    pads_coarsely = is_compiled() and config.encoder == SMALL
    longest_input = max(clip.length for clip in train)
    model_stride = round(model.stride * encoder.inputs_per_second / encoder.frames_per_second)

    def augmented(clip: Clip, rng: np.random.Generator) -> np.ndarray:
        mels = clip.values
        if distortion:
            mels = vary_sound(mels[rng.integers(1 + min(16, len(mels) // 20)) :], distortion, rng)
        return spec_augment(mels, config.spec_augment, rng) if config.spec_augment else mels

    def load(examples: Examples) -> dict[str, Any]:
        is_encoded = bool(cache and cache.is_filled)

        def sound_of(clip: int, rng: np.random.Generator) -> np.ndarray:
            return cache[clip] if cache and is_encoded else augmented(train[clip], rng)

        sounds = []
        at_hand = order(examples.step) if order and config.mixup else None
        for index, rng in zip(examples.indices, examples.generators(), strict=True):
            sound = sound_of(owners[index], rng)
            if config.mixup:  # the clip keeps the larger share, and so its caption
                share, other = rng.beta(config.mixup, config.mixup), int(rng.integers(len(train)))
                if at_hand:  # a stream has only the step's own clips to mix with
                    other = owners[at_hand[other % len(at_hand)]]
                sound = mixup(sound, sound_of(other, rng), max(share, 1 - share))
            sounds.append(sound)
        text = teacher_forced(vocabulary, [captions[index] for index in examples.indices])
        batch = sound_batch(sounds, pads_coarsely) | text
        if examples.may_defer:
            multiple = longest_input // (model_stride if is_encoded else 1) // SOUND_SHAPES + 2
            batch = in_few_shapes(batch, multiple)
        return {"is_encoded": is_encoded, **batch}

    def forward(model: Captioner, batch: dict[str, Any], step: int) -> TensorDict:
        sound = (
            batch["sound"].to(model.bridge.norm.weight.dtype)
            if batch["is_encoded"]
            else batch["sound"]
        )
        logits, summary = model(sound, batch["mask"], batch["tokens"], batch["is_encoded"])
        targets, smoothing = batch["targets"], config.label_smoothing
        parts = token_losses(logits, targets, smoothing)
        if uses_keywords(config):
            guess = model.get_submodule("keywords")(summary.to(model.bridge.norm.weight.dtype))
            parts["keywords"] = keyword_loss(guess, targets, vocabulary.end, smoothing)
            parts["loss"] = parts["loss"] + config.keyword_weight * parts["keywords"]
        return parts

    def preview(examples: Examples) -> Sample:
        batch, shown = load(examples), enumerate(examples.indices[:6], start=1)
        titles = (f"{n}. {vocabulary.decode(captions[index])[:80]}" for n, index in shown)
        panels = dict(zip(titles, unpad_batch(batch["sound"], batch["mask"]), strict=False))
        return Spectrograms(panels, encoder.inputs_per_second)

    def unfit(their_assets: Mapping[str, Any]) -> tuple[str, ...]:
        """Leave out another run's embedding unless it is for the same words."""
        same_words = their_assets.get("vocabulary", vocabulary.assets) == vocabulary.assets
        return () if same_words else ("decoder.embedding",)

    frozen = tuple(f"{part}." for part in frozen_parts(config) if part not in adapted_parts(config))
    pretrained = tuple(
        f"{part}." for part in frozen_parts(config) if getattr(config, part) != SMALL
    )
    # The statistics depend on the data and on rounding, so a checkpoint must hold them.
    if isinstance(encoder, LayeredAudioEncoder):
        pretrained = tuple(prefix.replace("encoder.", "encoder.encoder.") for prefix in pretrained)
    batches: Callable[[int], Sequence[int]] | None = order
    if config.length_pool > 1:
        lengths = [train[owner].length for owner in owners]
        sizes = config.batch_size, config.length_pool
        batches = partial(similar_length_batch, lengths, *sizes, config.seed)
    next_command = "lockstep captioning caption {run} --data SOUNDS/ --output captions.csv"
    if not config.data:
        next_command = "lockstep captioning --data SOUNDS/  # with a metadata.csv"

    return Task(
        model=model,
        train_size=len(captions),
        load=load,
        forward=forward,
        steps=usual_steps(config, len(captions)),
        data=TrainingData(
            name_of=lambda index: train[owners[index]].name,
            preview=preview,
            fingerprint=fingerprints(train, val),
            reading=data.reading,
            batches=batches,
            prepare=cache.fill if cache else None,
        ),
        objective=Objective(
            reduction="sum", weight=lambda batch: (batch["targets"] != IGNORED).sum().item()
        ),
        weights=Weights(
            layers=model.layers(),
            decays=is_matrix,
            initialise=partial(initialise_from, model=model, unfit=unfit, needed=frozen),
            frozen=frozen_names(model, pretrained),
            blocks=blocks_of(model.decoder),
        ),
        evaluation=Evaluation(
            evaluate=writer.evaluate,
            val=val,
            test=test,
            best_by="cider_d" if val and len(val) > 1 else None,
            higher_is_better=True,
        ),
        export=Export(
            exported=("encoder.", "bridge.", "decoder."),
            assets={
                "encoder": encoder.assets,
                "decoder": model.decoder.assets,
                "vocabulary": vocabulary.assets,
                "search": usual,
            },
            next_command=next_command,
        ),
    )


def restore(saved: Exported[Settings]) -> Captioner:
    encoder = make_audio_encoder(saved.config, saved.assets)
    model, _ = make_captioner(saved.config, encoder, assets=saved.assets)
    return saved.load_into(model)


def make_predictor(
    saved: Exported[Settings], reading: Reading | None = None, **changes: object
) -> CaptionPredictor:
    config = saved.config.model_copy(update={n: v for n, v in changes.items() if v is not None})
    encoder = make_audio_encoder(config, saved.assets)
    model, vocabulary = make_captioner(config, encoder, assets=saved.assets)
    writer = make_writer(config, vocabulary, saved.assets["search"])
    return CaptionPredictor(
        saved.load_into(model), writer, make_clip_reader(config, encoder, reading)
    )


def portable(saved: Exported[Settings], reading: Reading) -> Portable:
    return portable_captioner(make_predictor(saved, reading))


recipe = Recipe(Settings, build, restore, make_predictor, portable)

DataPaths = Annotated[
    list[str], Option(help="A recording, or a folder or zip of them. It may be repeated.")
]
DataPath = Annotated[str, Option(help="A recording, or a folder or zip of them, as for training.")]
Beams = Annotated[int | None, Option(min=1, help="The beam's width. 1 is greedy search.")]
NoRepeat = Annotated[int | None, Option(min=0, help="No run of so many tokens is said twice.")]
Seconds = Annotated[float | None, Option(min=0.1, help="A longer clip is cut to this.")]
WindowSeconds = Annotated[
    float | None, Option(min=0, help="Caption every stretch of so many seconds.")
]
StrideSeconds = Annotated[float | None, Option(min=0, help="Seconds from one window to the next.")]
SentenceModel = Annotated[str, Option(help="The model behind sentence_similarity, or none.")]


def open_run(
    run: Path, reading: Reading | None = None, **changes: object
) -> tuple[Captioner, CaptionWriter, ClipReader, Evaluator]:
    own = make_predictor(read_export(run, Settings, reading), reading, **changes)
    return own.model, own.writer, own.reader, own.evaluator


@recipe.command
def caption(
    run: Run,
    data: DataPaths,
    output: Annotated[Path, Option(help="A .csv file.")],
    beams: Beams = None,
    no_repeat: NoRepeat = None,
    max_seconds: Seconds = None,
    reading: Reading | None = None,
    window: WindowSeconds = None,
    stride: StrideSeconds = None,
) -> None:
    """Write a caption for each recording, in the form that DCASE asks for, or for each window."""
    check_windows(window, stride)
    sources = each_source(data)
    for source, _ in sources:
        output = check_candidates_file(output, source)
    changes = {"beams": beams, "no_repeat": no_repeat, "max_seconds": max_seconds}
    predictor = make_predictor(read_export(run, Settings, reading), reading, **changes)
    reader = predictor.reader
    clips = [
        replace(clip, name=prefix + clip.name)
        for source, prefix in sources
        for clip in (reader.windows(source, window, stride) if window else reader.each_once(source))
    ]
    or_default(reading).refuse_unused_options()
    header = ("file_name", "start", "end") if window else ("file_name",)
    rows = (
        (clip.name, clip.window.start, clip.window.end, text) if clip.window else (clip.name, text)
        for clip, text in zip(clips, predictor.captions_of(clips), strict=True)
    )
    write_csv(output, (*header, "caption_predicted"), rows)
    notice(f"Wrote {len(clips):,} captions to {output}.")


@recipe.command
def score(
    candidates: Annotated[Path, Option(help="A CSV with file_name and caption_predicted.")],
    references: Annotated[Path, Option(help="A CSV with file_name and caption_1, caption_2, ...")],
    sentence_model: SentenceModel = SENTENCE_MODEL,
) -> None:
    """Print BLEU-1 to 4, ROUGE-L, CIDEr-D and the similarity of meaning as JSON."""
    print_metrics(score_files(candidates, references, sentence_model))


@recipe.command
def evaluate(
    run: Run,
    data: DataPath,
    caption_column: Annotated[str | None, Option(help="The captions' column.")] = None,
    beams: Beams = None,
    no_repeat: NoRepeat = None,
    max_seconds: Seconds = None,
    samples: Annotated[Path | None, Option(help="A folder for a table of captions.")] = None,
    reading: Reading | None = None,
    sentence_model: SentenceModel = SENTENCE_MODEL,
) -> None:
    """Caption the recordings, and print the loss and the caption metrics as JSON."""
    changes = {"beams": beams, "no_repeat": no_repeat, "max_seconds": max_seconds}
    caption_column = caption_column or or_default(reading).options.label_column
    model, writer, reader, evaluator = open_run(
        run, reading, caption_column=caption_column, sentence_model=sentence_model, **changes
    )
    clips = reader.captioned(choose_split(reader.find(data), "test", data), data)
    or_default(reading).refuse_unused_options()
    report = writer.evaluate(model, evaluator, clips)
    if samples:
        write_samples(expand_home(samples), report.samples)
    print_metrics(report)


if __name__ == "__main__":
    recipe.main()
