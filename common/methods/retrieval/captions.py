"""Retrieval between pictures and their captions: the data, its batches and its evaluation."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import Examples
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.evaluation import Evaluator, Report
from common.core.headline import Headline
from common.core.samples import Sample
from common.data.cache.features import FrozenFeatures
from common.data.examples import Example, ExampleSet, decode_usable, fingerprints
from common.data.layout.captions import caption_target, captions_of
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading, training_reading
from common.data.rows import Row
from common.data.sources.rows_by_split import read_source, read_splits
from common.data.splits.holding_out import hold_out
from common.data.tables.labels import Unlabelled
from common.encoding.freezing import omitted_weights
from common.methods.retrieval.model import CaptionEmbedder
from common.methods.retrieval.settings import CAPTIONS, EmbeddingSettings
from common.models.linear_maps import main_axes, mean_and_scale
from common.models.neighbours import nearest
from common.training.task import Evaluation, Export, TrainingData, Weights
from common.vision.demo import number_rows
from common.vision.files import IMAGES
from common.vision.modality import ImageModality
from common.vision.text import TextEncoder

RANKS = (1, 5, 10)
MAX_FOR_AXES = 4000
MAX_VALIDATED = 1000


def read_captioned(
    modality: ImageModality, rows: Sequence[Row], column: str | None, reading: Reading
) -> ExampleSet:
    """Decode the pictures. Each one's label counts its captions."""
    decode, identity = modality.decoder(rows, reading)
    rows, arrays = decode_usable(rows, lambda row: row.file, decode, identity, reading)
    return ExampleSet(
        Example(
            row.file.name,
            Counter(captions_of(row, column)),
            row.group,
            arrays,
            index,
            row.file if reading.is_inspected else None,
        )
        for index, row in enumerate(rows)
    )


@dataclass(frozen=True)
class CaptionData:
    """Pictures whose labels are their captions. Where none has any, there is nothing to learn."""

    config: EmbeddingSettings
    modality: ImageModality
    splits: DataSplits[ExampleSet]

    @cached_property
    def captions(self) -> list[str]:
        """The training pictures' different captions."""
        return sorted({text for example in self.splits.train for text in example.label})

    @cached_property
    def text_encoder(self) -> TextEncoder:
        assert self.modality.text_model
        return TextEncoder(self.modality.text_model)

    def features(self, model: CaptionEmbedder, examples: ExampleSet) -> FrozenFeatures:
        """Return the frozen backbone's features of these pictures."""
        return FrozenFeatures(self.modality.frozen_encoder(model.encoder), examples)

    @property
    def description(self) -> str:
        """The method and the encoder, in plain words."""
        encoder = self.config.encoder_in_words
        if not self.captions:
            return f"No training: search by picture and by text with {encoder}"
        return f"Contrastive learning on {encoder}, {len(self.captions):,} different captions"


def load_captioned(config: EmbeddingSettings) -> CaptionData:
    """Read the pictures and any captions, and hold some out."""
    modality = ImageModality(config)
    if not modality.text_model or config.trains_backbone:
        raise UserError("--captions needs a frozen SigLIP. Leave out the flags of the backbone.")
    reading = training_reading(config)
    column = config.label_column
    target = caption_target(column, "--label-column", is_needed=False)
    found = read_splits(
        config, lambda source: read_source(source, IMAGES, reading, target), number_rows
    )
    has_captions = any(captions_of(row, column) for row in found["train"])
    if not has_captions:  # so nothing is learned, and one picture shows that they can be read
        found["train"] = found["train"][:1]

    def decode(rows: Sequence[Row], name: str) -> ExampleSet:
        examples = read_captioned(modality, rows, column, reading)
        if name == "train" and not has_captions:
            return examples
        if not (captioned := examples.labelled()):
            raise Unlabelled(f"No picture of the {name} data has a caption.")
        if bare := [example.name for example in examples if not example.label]:
            notice(f"Left out {len(bare):,} pictures without a caption: {first_few(bare)}.")
        return captioned

    def split(examples: ExampleSet) -> tuple[list[int], list[int]]:
        fraction = min(config.val_fraction, MAX_VALIDATED / len(examples))
        fraction *= fraction * len(examples) >= RANKS[-1]
        return hold_out([0] * len(examples), fraction, config.seed_of_split)

    def describe(examples: ExampleSet, _: bool) -> Listing:
        count = sum(int(sum(example.label.values())) for example in examples)
        summary = f"{len(examples):,} images with {count:,} captions" if count else "no captions"
        return replace(examples.listing(), summary=summary, classes=())

    splits = load_splits(
        config,
        found,
        reading,
        decode=decode,
        hold_out=split,
        take=ExampleSet.take,
        describe=describe,
    )
    return CaptionData(config, modality, splits)


def caption_batches(data: CaptionData, model: CaptionEmbedder) -> TrainingData:
    """Return the micro-batches: the frozen features of `pictures` and of `texts`, one caption each.

    `captions` numbers the texts, so that two pictures with the same one are no negatives.
    """
    train = data.splits.train
    number = {text: index for index, text in enumerate(data.captions)}
    pictures = data.features(model, train)
    texts = data.text_encoder.cached(data.captions) if data.captions else None

    picture_features = len(model.whitening.mean)
    text_features = model.size

    def prepare(evaluator: Evaluator) -> None:
        pictures.fill(evaluator)
        if texts:
            data.text_encoder.to(evaluator.device)
            texts.fill(evaluator)

    def load(examples: Examples) -> dict[str, Any]:
        choices = (
            [number[text] for text in train[index].label] or [0] for index in examples.indices
        )
        chosen = [
            int(rng.choice(some)) for some, rng in zip(choices, examples.generators(), strict=True)
        ]
        batch = {"captions": torch.tensor(chosen)}
        if not pictures.is_filled:  # as in a look at the first batch
            batch["pictures"] = torch.zeros(len(chosen), picture_features)
        else:
            batch["pictures"] = pictures.stacked(examples.indices)
        has_texts = texts and texts.is_filled
        batch["texts"] = (
            texts.stacked(chosen) if texts and has_texts else torch.ones(len(chosen), text_features)
        )
        return batch

    def preview(examples: Examples) -> Sample:
        shown = train.take(examples.indices)
        return data.modality.show(shown, [f"{e.name}\n{next(iter(e.label), '')}" for e in shown])

    return TrainingData(
        train_size=len(train),
        load=load,
        steps=data.config.default_steps(CAPTIONS, len(train)) if data.captions else 1,
        name_of=lambda index: train[index].name,
        preview=preview,
        fingerprint=fingerprints(train, data.splits.val),
        reading=data.splits.reading,
        prepare=prepare,
    )


def caption_weights(data: CaptionData, model: CaptionEmbedder) -> Weights:
    """Return which weights are frozen, and the start, which finds the features' main axes."""

    def fit_axes(features: Tensor) -> None:
        mean, scale = mean_and_scale(features)
        axes, stds = main_axes((features - mean) * scale, len(model.whitening.weight))
        # Half whitened, and of about the length of the embedding that they correct.
        model.whitening.assign(mean, (axes / (stds * stds.sum()).sqrt()).T * scale)

    def start(evaluator: Evaluator) -> None:
        if len(data.splits.train) > 1 and not model.whitening.weight.any():
            data.features(model, data.splits.train.sample(MAX_FOR_AXES)).solve(evaluator, fit_axes)

    return Weights(start=start, frozen=omitted_weights(data.config, model))


def caption_evaluation(data: CaptionData) -> Evaluation:
    """Return the evaluation. The mean recall chooses the best weights, and step 0 competes."""

    def evaluate(model: CaptionEmbedder, evaluator: Evaluator, examples: ExampleSet) -> Report:
        features = data.features(model, examples)
        features.fill(evaluator)
        pictures = model(features=features.stacked().to(evaluator.device))

        def embed_texts(captions: Sequence[str]) -> Tensor:
            texts = data.text_encoder.to(evaluator.device).cached(captions)
            texts.fill(evaluator)
            return model.text(texts.stacked().to(evaluator.device))

        return caption_recalls(examples, pictures, embed_texts)

    return Evaluation(
        evaluate=evaluate,
        evaluate_untrained=bool(data.captions),
        start_competes=bool(data.captions),
        val=data.splits.val,
        test=data.splits.test,
        best_by="mean_recall",
        higher_is_better=True,
    )


def caption_recalls(
    examples: ExampleSet, pictures: Tensor, embed_texts: Callable[[Sequence[str]], Tensor]
) -> Report:
    """Return the recall at 1, 5 and 10 in both directions, and their mean (Karpathy and Li 2015).

    Only a caption's own picture is right for it, even where another has the same words.
    """
    pairs = [
        (text, row)
        for row, e in enumerate(examples)
        for text, n in e.label.items()
        for _ in range(int(n))
    ]
    distinct = {text: index for index, text in enumerate(sorted({text for text, _ in pairs}))}
    pairs = [pairs[index] for index in np.random.default_rng(0).permutation(len(pairs))]
    text_of = torch.tensor([distinct[text] for text, _ in pairs])
    owners = torch.tensor([row for _, row in pairs])
    texts, pictures = F.normalize(embed_texts(list(distinct))).cpu(), pictures.cpu()

    def nearest_captions(picture: Tensor) -> Tensor:
        """Like captions tie exactly, so that their shuffled order ranks them, and not rounding."""
        similarities = (texts @ picture)[text_of]
        return similarities.argsort(descending=True, stable=True)[: RANKS[-1]]

    hits = {
        "text_to_image": nearest(texts, pictures, RANKS[-1])[1][text_of] == owners[:, None],
        "image_to_text": torch.stack(
            [owners[nearest_captions(picture)] == row for row, picture in enumerate(pictures)]
        ),
    }
    recalls = {
        f"{direction}_recall_at_{rank}": float(found[:, :rank].any(1).double().mean())
        for direction, found in hits.items()
        for rank in RANKS
    }
    headline = Headline(
        "text_to_image_recall_at_1",
        "the share whose own picture is the first hit",
        hits["text_to_image"][:, 0].numpy(),
        groups=list(map(str, owners.tolist())),
        noun="captions",
        chance=1 / len(examples),
        beside={"mean_recall": "at 1, 5 and 10 hits, in both directions"},
    )
    return Report(
        {"mean_recall": float(np.mean(list(recalls.values()))), **recalls}, headline=headline
    )


def caption_export(data: CaptionData) -> Export:
    """Return what goes into `model/`. The text tower is loaded by its name when it is needed."""
    command = (
        "lockstep {recipe} search {run} --gallery GALLERY/ --text 'a red car' --output hits.csv"
    )
    assets = data.modality.assets | {"pixel_range": data.splits.reading.report.pixel_range}
    return Export(assets=assets, next_command=command)
