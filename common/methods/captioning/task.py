"""The captioner's data as a task takes it. An example is one caption, with its clip."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch.nn import functional as F

from common.audio.augmentation import mixup
from common.audio.encoders import LayeredAudioEncoder
from common.core.batches import Examples, TensorDict, similar_length_batch
from common.core.environment import is_compiled
from common.core.evaluation import Evaluator
from common.core.samples import Sample
from common.data.cache.features import FrozenFeatures
from common.data.examples import fingerprints
from common.data.load import DataSplits
from common.data.reading import training_reading
from common.data.stream.order import stream_order
from common.encoding.freezing import name_in_words
from common.methods.captioning.build import (
    adapted_parts,
    frozen_parts,
    make_clip_reader,
    make_writer,
)
from common.methods.captioning.data import Clips
from common.methods.captioning.decoding import shortest_unrepeated
from common.methods.captioning.inputs import Inputs, collate
from common.methods.captioning.model import Captioner, PictureBridge
from common.methods.captioning.reader import load_clips
from common.methods.captioning.settings import SMALL, CaptionerSettings, TrainingSettings
from common.methods.captioning.vocabulary import IGNORED, Vocabulary, teacher_forced
from common.models.masked import unpad_batch
from common.models.pretrained import blocks_of, frozen_names
from common.training.task import Evaluation, Export, TrainingData, Weights, is_matrix

PICTURES_FOR_STATISTICS = 512
TOKENS_IN_A_SHAPE = 16
SOUND_SHAPES = 4


@dataclass(frozen=True)
class CaptionedData:
    """The splits of captioned recordings or pictures."""

    inputs: Inputs
    splits: DataSplits[Clips]
    texts: list[str]
    """Every training caption."""


def load(config: CaptionerSettings, inputs: Inputs) -> CaptionedData:
    """Read the data for the encoder, and give that any statistics that it needs."""
    splits = load_clips(config, make_clip_reader(config, inputs, training_reading(config)))
    splits = replace(splits, train=inputs.prepare(config, splits.train))
    return CaptionedData(inputs, splits, [text for clip in splits.train for text in clip.captions])


class TrainingSet:
    """Holds the groups of a `Task`: `data`, `weights`, `evaluation` and `export`."""

    def __init__(
        self,
        config: TrainingSettings,
        data: CaptionedData,
        model: Captioner,
        vocabulary: Vocabulary,
    ) -> None:
        self.config = config
        self.inputs = inputs = data.inputs
        self.model = model
        self.vocabulary = vocabulary
        self.clips = data.splits.train
        self.val = data.splits.val
        self.test = data.splits.test
        self.owners = [number for number, clip in enumerate(self.clips) for _ in clip.captions]
        """The clip that each caption belongs to."""
        self.captions = [vocabulary.encode(text) for text in data.texts]
        streamed = self.clips.streamed
        self.order = stream_order(streamed and streamed.take(self.owners), config)
        self.longest_input = max(clip.length for clip in self.clips)

        longest = max(map(len, self.captions))
        search = {"no_repeat": shortest_unrepeated(self.captions), "max_tokens": longest}
        search["frames"] = self.longest_input
        fixed = [part for part in frozen_parts(config) if part not in adapted_parts(config)]
        is_cached = "encoder" in fixed and not self.order
        writer = replace(make_writer(config, vocabulary, inputs, search), caches_features=is_cached)
        writer.check_room(model, [*self.clips, *(self.val or ()), *(self.test or ())])
        self.evaluation = Evaluation(
            evaluate=writer.evaluate,
            val=self.val,
            test=self.test,
            best_by="cider_d" if self.val and len(self.val) > 1 else None,
            higher_is_better=True,
        )
        next_command = (
            f"lockstep {{recipe}} caption {{run}} --data {inputs.placeholder} --output captions.csv"
        )
        if not config.data:
            next_command = "lockstep {recipe} --data SOUNDS/  # with a metadata.csv"
        self.export = Export(
            exported=("encoder.", "bridge.", "decoder."),  # without `keywords`
            assets={
                **inputs.assets,
                "decoder": model.decoder.assets,
                "vocabulary": vocabulary.assets,
                "search": search,
            },
            next_command=next_command,
        )

        self.weights = Weights(
            layers=model.layers(),
            decays=is_matrix,
            start=self._standardise if self._needs_statistics else None,
            skipped_keys=self._skipped_keys,
            required_keys=tuple(f"{part}." for part in fixed),
            frozen=self._frozen(),
            blocks=blocks_of(model.decoder),
        )
        self.features: FrozenFeatures | None = None
        if is_cached and not inputs.augments(config):
            self.features = FrozenFeatures(inputs.frozen_encoder(model), self.clips)
        length = "a small decoder" if config.decoder == SMALL else "a pretrained decoder"
        if config.decoder == SMALL and config.pretrained_part and not inputs.modality.is_sound:
            length += " on pictures"
        self.data = TrainingData(
            train_size=len(self.captions),
            load=self.load,
            steps=config.default_steps(length, len(self.captions)),
            name_of=lambda index: self.clips[self.owners[index]].name,
            preview=self._preview,
            fingerprint=fingerprints(self.clips, self.val),
            reading=data.splits.reading,
            batches=self._batches(),
            prepare=self.features.fill if self.features else None,
        )

    @property
    def description(self) -> str:
        """The encoder and the decoder, in plain words."""
        config = self.config
        encoder = " and ".join(map(name_in_words, config.pretrained_parts))
        names = []
        for part, name in (("encoder", encoder), ("decoder", name_in_words(config.decoder))):
            name = name if part in config.pretrained_ends else f"a new {part}"
            names.append(f"frozen {name}" if part in frozen_parts(config) else name)
        return f"Captioning by {names[0]} and {names[1]}"

    @property
    def _is_encoded(self) -> bool:
        return self.features is not None and self.features.is_filled

    @property
    def _needs_statistics(self) -> bool:
        """A new backbone's features change too much, and `--init-from` brings its own."""
        is_pretrained = bool(self.config.pretrained_part) and not self.config.init_from
        return is_pretrained and isinstance(self.model.bridge, PictureBridge)

    def _standardise(self, evaluator: Evaluator) -> None:
        model: Any = self.model
        some = self.clips.sample(PICTURES_FOR_STATISTICS)
        FrozenFeatures(self.inputs.frozen_encoder(model), some).solve(evaluator, model.bridge.adapt)
        model.cpu()

    def _frozen(self) -> tuple[str, ...]:
        """The pretrained weights that never change."""
        config = self.config
        prefixes = [f"{part}." for part in frozen_parts(config) if part in config.pretrained_ends]
        # The statistics depend on the data and on rounding, so a checkpoint must hold them.
        if isinstance(self.model.encoder, LayeredAudioEncoder):
            prefixes = [prefix.replace("encoder.", "encoder.encoder.") for prefix in prefixes]
        return frozen_names(self.model, tuple(prefixes))

    def _skipped_keys(self, source_assets: Mapping[str, Any]) -> tuple[str, ...]:
        """Leave out an `--init-from` run's embedding unless it is for the same words."""
        words = self.vocabulary.assets
        return () if source_assets.get("vocabulary", words) == words else ("decoder.embedding",)

    def load(self, examples: Examples) -> dict[str, Any]:
        """Return `values`, their `mask`, whether they are `encoded`, the `tokens` and `targets`."""
        at_hand = self.order(examples.step) if self.order and self.config.mixup else None
        draws = zip(examples.indices, examples.generators(), strict=True)
        arrays = [self._mixed(self.owners[index], rng, at_hand) for index, rng in draws]
        text = teacher_forced(self.vocabulary, [self.captions[i] for i in examples.indices])
        batch = collate(arrays, coarsely=is_compiled() and self.config.encoder == SMALL) | text
        if examples.may_defer:
            batch = self._in_few_shapes(batch)
        return {"encoded": self._is_encoded, **batch}

    def _in_few_shapes(self, batch: TensorDict) -> TensorDict:
        """Pad the text and any sound further, since a GPU plans by shape."""
        tokens = -batch["tokens"].shape[1] % TOKENS_IN_A_SHAPE
        batch["tokens"] = F.pad(batch["tokens"], (0, tokens))
        batch["targets"] = F.pad(batch["targets"], (0, tokens), value=IGNORED)
        if self.inputs.modality.is_sound:
            longest = self.longest_input
            if self._is_encoded:
                longest = self.inputs.prefix_length(self.model, longest)
            frames = -batch["values"].shape[1] % (longest // SOUND_SHAPES + 2)
            batch["values"] = F.pad(batch["values"], (0, 0, 0, frames))
            batch["mask"] = F.pad(batch["mask"], (0, frames))
        return batch

    def _mixed(
        self, clip: int, rng: np.random.Generator, at_hand: Sequence[int] | None
    ) -> np.ndarray:
        """Mix in another clip. This one keeps the larger weight, and so its caption."""
        values = self._values(clip, rng)
        alpha = self.config.mixup
        if not alpha:
            return values
        weight = rng.beta(alpha, alpha)
        other = int(rng.integers(len(self.clips)))
        if at_hand:  # a stream has only the step's own clips to mix with
            other = self.owners[at_hand[other % len(at_hand)]]
        weight = max(weight, 1 - weight)
        if values.ndim == 2:
            return mixup(values, self._values(other, rng), weight)
        return (weight * values + (1 - weight) * self._values(other, rng)).astype(values.dtype)

    def _values(self, clip: int, rng: np.random.Generator) -> np.ndarray:
        if self.features and self._is_encoded:
            return self.features.draw(clip, rng)
        return self.inputs.augmented(self.config, self.clips[clip], rng)

    def _batches(self) -> Callable[[int], Sequence[int]] | None:
        config = self.config
        if config.length_pool == 1:
            return self.order
        lengths = [self.clips[clip].length for clip in self.owners]
        sizes = config.batch_size, config.length_pool
        return partial(similar_length_batch, lengths, *sizes, config.seed)

    def _preview(self, examples: Examples) -> Sample:
        batch = self.load(examples)
        shown = enumerate(examples.indices[:6], start=1)
        titles = (f"{n}. {self.vocabulary.decode(self.captions[i])[:80]}" for n, i in shown)
        mask = batch["mask"] if self.inputs.modality.is_sound else None
        return self.inputs.preview(
            dict(zip(titles, unpad_batch(batch["values"], mask), strict=False))
        )
