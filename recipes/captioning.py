"""Audio captioning: a sentence about a recording.

An encoder hears the spectrogram, a bridge shortens what it heard to a few vectors, and a language
model that has read those writes the caption. Each end is small and new, or pretrained.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import nn
from typer import Option

from common import Config, Examples, Exported, Recipe, Task
from common.audio.augmentation import spec_augment, vary_sound
from common.commands.recipe import Run
from common.core.batches import Named
from common.core.config import FALSE, Fraction
from common.core.console import notice
from common.core.csv_output import write_csv
from common.core.environment import is_compiled
from common.core.evaluation import Evaluator, print_metrics
from common.core.samples import Sample, Spectrograms, write_samples
from common.core.storage import expanded
from common.data.cache import fingerprints
from common.data.sources import choose_split
from common.methods.captioning.beam_search import shortest_unrepeated
from common.methods.captioning.dataset import Clip, ClipReader, sound_batch
from common.methods.captioning.evaluation import Writer
from common.methods.captioning.losses import keyword_loss, token_losses
from common.methods.captioning.memory import Memory
from common.methods.captioning.model import Captioner
from common.methods.captioning.scoring import check_candidates_file, score_files
from common.methods.captioning.settings import SMALL, CaptionerSettings
from common.methods.captioning.vocabulary import IGNORED, teacher_forced
from common.models.masked import unpadded
from common.models.pretrained import blocks_of, freeze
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
    steps=25_000, eval_every=1000, save_every=1000, workers=4,
)  # fmt: skip


class Settings(CaptionerSettings, Config):
    """Train a model that describes a sound in words."""

    title = "Loss and augmentation"
    recipe = "captioning"
    presets = {"demo": DEMO, "paper": PAPER}  # noqa: RUF012

    label_smoothing: Fraction = 0.1
    """The share of each target that is spread over the whole vocabulary."""
    keyword_weight: float = Field(4.0, ge=0)
    """A head guesses the caption's words from the sound alone. For a small decoder."""
    spec_augment: float = Field(1.0, ge=0, le=5)
    """At 1, four stripes of up to 10 % are masked. By default 0 for a frozen encoder."""
    distortion: float = Field(1.0, ge=0, le=10)
    """How much loudness, tone and pitch vary, for the small encoder."""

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
            found |= {"distortion": 0} | ({} if "encoder" in tuned else {"spec_augment": 0})
        if parts and not preset:
            found |= {"lr": 1e-4 if tuned else 1e-3, "batch_size": 16, "warmup_steps": 20}
            found |= {"bridge_seconds": 1.0, "log_every": 10, "eval_every": 250, "save_every": 250}
        return found


def usual_steps(config: Settings, captions: int) -> int:
    """20 epochs, within what a CPU can do. Little data gets more epochs, but at most 250."""
    usual, epoch = 1500 if config.decoder == SMALL else 300, captions / config.batch_size
    return round(min(4 * usual, max(300, 20 * epoch, min(usual, 250 * epoch))))


def build(config: Settings) -> Task:
    encoder = config.audio_encoder()
    train, val, test = config.clip_reader(encoder).splits(config)
    owners = [number for number, clip in enumerate(train) for _ in clip.captions]
    texts = [text for clip in train for text in clip.captions]
    model, vocabulary = config.captioner(encoder, texts)
    captions = [vocabulary.encode(text) for text in texts]
    usual = {"no_repeat": shortest_unrepeated(captions), "max_tokens": max(map(len, captions))}
    writer = Writer(vocabulary, config.search(usual), config.label_smoothing)
    writer.check_room(model, [*train, *(val or ()), *(test or ())])
    for part in config.frozen:
        freeze(model.get_submodule(part))
    # Through the decoder alone, a new encoder learns slowly and holds on to accidents.
    has_keywords = config.keyword_weight and config.decoder == SMALL and not config.freeze_encoder
    if has_keywords:
        model.add_module("keywords", nn.Linear(2 * encoder.features, len(vocabulary)))
    distortion = config.distortion if config.encoder == SMALL else 0
    hears_alike = config.freeze_encoder and not (config.spec_augment or distortion)
    memory = Memory(model) if hears_alike else None
    pads_coarsely = is_compiled() and config.encoder == SMALL

    def augmented(clip: Clip, rng: np.random.Generator) -> np.ndarray:
        mels = clip.values
        if distortion:
            mels = vary_sound(mels[rng.integers(1 + min(16, len(mels) // 20)) :], distortion, rng)
        return spec_augment(mels, config.spec_augment, rng) if config.spec_augment else mels

    def load(examples: Examples) -> dict[str, Any]:
        clips = [owners[index] for index in examples.indices]
        sounds = list(map(augmented, (train[clip] for clip in clips), examples.generators()))
        text = teacher_forced(vocabulary, [captions[index] for index in examples.indices])
        return {"clips": clips, **sound_batch(sounds, pads_coarsely), **text}

    def forward(model: Captioner, batch: dict[str, Any], step: int) -> Named:
        sound, mask = batch["sound"], batch["mask"]
        if memory:
            sound, mask = memory.listen(batch["clips"], sound, mask)
        logits, summary = model(sound, mask, batch["tokens"], heard=bool(memory))
        targets, smoothing = batch["targets"], config.label_smoothing
        parts = token_losses(logits, targets, smoothing)
        if has_keywords:
            guess = model.get_submodule("keywords")(summary.to(model.bridge.norm.weight.dtype))
            parts["keywords"] = keyword_loss(guess, targets, vocabulary.end, smoothing)
            parts["loss"] = parts["loss"] + config.keyword_weight * parts["keywords"]
        return parts

    def preview(examples: Examples) -> Sample:
        batch, shown = load(examples), enumerate(examples.indices[:6], start=1)
        titles = (f"{n}. {vocabulary.decode(captions[index])[:80]}" for n, index in shown)
        panels = dict(zip(titles, unpadded(batch["sound"], batch["mask"]), strict=False))
        return Spectrograms(panels, encoder.inputs_per_second)

    def unfit(theirs: Mapping[str, Any]) -> tuple[str, ...]:
        """An embedding of the right size may be for other words."""
        same_words = theirs.get("vocabulary", vocabulary.assets) == vocabulary.assets
        return () if same_words else ("decoder.embedding",)

    fixed = {part: f"{part}." for part in config.frozen}
    return Task(
        model=model,
        layers=model.layers(),
        decays=is_matrix,
        initialise=partial(initialise_from, model=model, unfit=unfit, needed=(*fixed.values(),)),
        frozen=tuple(name for part, name in fixed.items() if getattr(config, part) != SMALL),
        blocks=blocks_of(model.decoder),
        exported=("encoder.", "bridge.", "decoder."),
        assets={
            "encoder": encoder.assets,
            "decoder": model.decoder.assets,
            "vocabulary": vocabulary.assets,
            "search": usual,
        },
        train_size=len(captions),
        steps=usual_steps(config, len(captions)),
        name_of=lambda index: train[owners[index]].name,
        load=load,
        preview=preview,
        weight=lambda batch: (batch["targets"] != IGNORED).sum().item(),
        forward=forward,
        evaluate=writer.judge,
        val=val,
        test=test,
        best_by="cider_d" if len(val or ()) > 1 else None,  # of a single clip it is always 0
        higher_is_better=True,
        fingerprint=fingerprints(train, val),
        next_command=(
            "lockstep captioning caption {run} --data SOUNDS/ --output captions.csv"
            if config.data
            else "lockstep captioning --data SOUNDS/  # with a metadata.csv"
        ),
    )


def restore(saved: Exported[Settings]) -> Captioner:
    encoder = saved.config.audio_encoder(saved.assets)
    return saved.load_into(saved.config.captioner(encoder, assets=saved.assets)[0])


recipe = Recipe(Settings, build, restore)

Data = Annotated[str, Option(help="A recording, or a folder or zip of them, as for training.")]
Beams = Annotated[int | None, Option(min=1, help="The beam's width. 1 is greedy search.")]
NoRepeat = Annotated[int | None, Option(min=0, help="No run of so many tokens is said twice.")]
Seconds = Annotated[float | None, Option(min=0.1, help="A longer clip is cut to this.")]


def open_run(run: Path, **changes: object) -> tuple[Captioner, Writer, ClipReader, Evaluator]:
    saved = read_export(run, Settings)
    config = saved.config.model_copy(update={n: v for n, v in changes.items() if v is not None})
    model, vocabulary = config.captioner(config.audio_encoder(saved.assets), assets=saved.assets)
    writer = Writer(vocabulary, config.search(saved.assets["search"]), config.label_smoothing)
    return saved.load_into(model), writer, config.clip_reader(model.encoder), saved.evaluator


@recipe.command
def caption(
    run: Run,
    data: Data,
    output: Annotated[Path, Option(help="A .csv file.")],
    beams: Beams = None,
    no_repeat: NoRepeat = None,
    max_seconds: Seconds = None,
) -> None:
    """Write a caption for each recording, in the form that DCASE asks for."""
    output = check_candidates_file(output, data)
    changes = {"beams": beams, "no_repeat": no_repeat, "max_seconds": max_seconds}
    model, writer, reader, evaluator = open_run(run, **changes)
    clips = reader.each_once(data)
    rows = zip((clip.name for clip in clips), writer.captions(model, evaluator, clips), strict=True)
    write_csv(output, ("file_name", "caption_predicted"), rows)
    notice(f"Wrote {len(clips):,} captions to {output}.")


@recipe.command
def score(
    candidates: Annotated[Path, Option(help="A CSV with file_name and caption_predicted.")],
    references: Annotated[Path, Option(help="A CSV with file_name and caption_1, caption_2, ...")],
) -> None:
    """Print BLEU-1 to 4, ROUGE-L and CIDEr-D as JSON."""
    print_metrics(score_files(candidates, references))


@recipe.command
def evaluate(
    run: Run,
    data: Data,
    caption_column: Annotated[str | None, Option(help="The captions' column.")] = None,
    beams: Beams = None,
    no_repeat: NoRepeat = None,
    max_seconds: Seconds = None,
    samples: Annotated[Path | None, Option(help="A folder for a table of captions.")] = None,
) -> None:
    """Caption the recordings, and print the loss and the caption metrics as JSON."""
    changes = {"beams": beams, "no_repeat": no_repeat, "max_seconds": max_seconds}
    model, writer, reader, evaluator = open_run(run, caption_column=caption_column, **changes)
    clips = reader.captioned(choose_split(reader.find(data), "test", data), data)
    report = writer.judge(model, evaluator, clips)
    if samples:
        write_samples(expanded(samples), report.samples)
    print_metrics(report)


if __name__ == "__main__":
    recipe.main()
