"""The captioner's data as a task takes it. An example is one caption, with its clip."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from common.audio.augmentation import mixup, spec_augment, vary_sound
from common.audio.encoders import AudioEncoder, LayeredAudioEncoder
from common.core.batches import Examples, similar_length_batch
from common.core.environment import is_compiled
from common.core.samples import Sample, Spectrograms
from common.data.cache.features import FrozenFeatures
from common.data.examples import fingerprints
from common.data.load import DataSplits
from common.data.reading import training_reading
from common.data.stream.order import stream_order
from common.encoding.freezing import name_in_words
from common.methods.captioning.build import (
    adapted_parts,
    frozen_encoder,
    frozen_parts,
    make_clip_reader,
    make_writer,
)
from common.methods.captioning.data import (
    Clips,
    as_trained_on,
    in_few_shapes,
    load_clips,
    sound_batch,
)
from common.methods.captioning.decoding import shortest_unrepeated
from common.methods.captioning.model import Captioner
from common.methods.captioning.settings import SMALL, CaptionerSettings, TrainingSettings
from common.methods.captioning.vocabulary import Vocabulary, teacher_forced
from common.models.masked import unpad_batch
from common.models.pretrained import blocks_of, frozen_names
from common.training.optimizers import is_matrix
from common.training.task import Evaluation, Export, TrainingData, Weights

CLIPS_FOR_STATISTICS = 24
SOUND_SHAPES = 4


@dataclass(frozen=True)
class CaptionedData:
    """The splits of captioned recordings."""

    splits: DataSplits[Clips]
    texts: list[str]
    """Every training caption."""


def load(config: CaptionerSettings, encoder: AudioEncoder) -> CaptionedData:
    """Read the clips as the encoder's spectrograms, and give it any statistics that it needs."""
    splits = load_clips(config, make_clip_reader(config, encoder, training_reading(config)))
    splits = replace(splits, train=as_trained_on(splits.train, config.max_seconds, encoder))
    if isinstance(encoder, LayeredAudioEncoder):
        encoder.adapt([clip.values for clip in splits.train.sample(CLIPS_FOR_STATISTICS)])
    return CaptionedData(splits, [text for clip in splits.train for text in clip.captions])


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
        self.distortion = config.distortion if config.encoder == SMALL else 0
        self.longest_input = max(clip.length for clip in self.clips)

        longest = max(map(len, self.captions))
        search = {"no_repeat": shortest_unrepeated(self.captions), "max_tokens": longest}
        search["frames"] = self.longest_input
        writer = make_writer(config, vocabulary, model.encoder, search)
        writer.check_room(model, [*self.clips, *(self.val or ()), *(self.test or ())])
        self.evaluation = Evaluation(
            evaluate=writer.evaluate,
            val=self.val,
            test=self.test,
            best_by="cider_d" if self.val and len(self.val) > 1 else None,
            higher_is_better=True,
        )
        next_command = "lockstep {recipe} caption {run} --data SOUNDS/ --output captions.csv"
        if not config.data:
            next_command = "lockstep {recipe} --data SOUNDS/  # with a metadata.csv"
        self.export = Export(
            exported=("encoder.", "bridge.", "decoder."),  # without `keywords`
            assets={
                "encoder": model.encoder.assets,
                "decoder": model.decoder.assets,
                "vocabulary": vocabulary.assets,
                "search": search,
            },
            next_command=next_command,
        )

        fixed = [part for part in frozen_parts(config) if part not in adapted_parts(config)]
        self.weights = Weights(
            layers=model.layers(),
            decays=is_matrix,
            skipped_keys=self._skipped_keys,
            required_keys=tuple(f"{part}." for part in fixed),
            frozen=self._frozen(),
            blocks=blocks_of(model.decoder),
        )
        self.features: FrozenFeatures | None = None
        if "encoder" in fixed and not (config.spec_augment or self.distortion or self.order):
            self.features = FrozenFeatures(frozen_encoder(model, config), self.clips)
        length = "a small decoder" if config.decoder == SMALL else "a pretrained decoder"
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
        names = []
        for part in ("encoder", "decoder"):
            name = getattr(self.config, part)
            name = f"a new {part}" if name == SMALL else name_in_words(name)
            names.append(f"frozen {name}" if part in frozen_parts(self.config) else name)
        return f"Captioning by {names[0]} and {names[1]}"

    @property
    def _is_encoded(self) -> bool:
        return self.features is not None and self.features.is_filled

    def _frozen(self) -> tuple[str, ...]:
        """The pretrained weights that never change."""
        config = self.config
        prefixes = [f"{part}." for part in frozen_parts(config) if getattr(config, part) != SMALL]
        # The statistics depend on the data and on rounding, so a checkpoint must hold them.
        if isinstance(self.model.encoder, LayeredAudioEncoder):
            prefixes = [prefix.replace("encoder.", "encoder.encoder.") for prefix in prefixes]
        return frozen_names(self.model, tuple(prefixes))

    def _skipped_keys(self, source_assets: Mapping[str, Any]) -> tuple[str, ...]:
        """Leave out an `--init-from` run's embedding unless it is for the same words."""
        words = self.vocabulary.assets
        return () if source_assets.get("vocabulary", words) == words else ("decoder.embedding",)

    def load(self, examples: Examples) -> dict[str, Any]:
        """Return `sound`, its `mask`, whether it is `encoded`, the `tokens` and their `targets`."""
        at_hand = self.order(examples.step) if self.order and self.config.mixup else None
        draws = zip(examples.indices, examples.generators(), strict=True)
        sounds = [self._mixed(self.owners[index], rng, at_hand) for index, rng in draws]
        text = teacher_forced(self.vocabulary, [self.captions[i] for i in examples.indices])
        batch = sound_batch(sounds, coarsely=is_compiled() and self.config.encoder == SMALL) | text
        if examples.may_defer:
            encoder = self.model.encoder
            longest = self.longest_input
            if self._is_encoded:
                inputs_per_frame = encoder.inputs_per_second / encoder.frames_per_second
                longest //= round(self.model.stride * inputs_per_frame)
            batch = in_few_shapes(batch, longest // SOUND_SHAPES + 2)
        return {"encoded": self._is_encoded, **batch}

    def _mixed(
        self, clip: int, rng: np.random.Generator, at_hand: Sequence[int] | None
    ) -> np.ndarray:
        """Mix in another clip. This one keeps the larger weight, and so its caption."""
        sound = self._sound(clip, rng)
        alpha = self.config.mixup
        if not alpha:
            return sound
        weight = rng.beta(alpha, alpha)
        other = int(rng.integers(len(self.clips)))
        if at_hand:  # a stream has only the step's own clips to mix with
            other = self.owners[at_hand[other % len(at_hand)]]
        return mixup(sound, self._sound(other, rng), max(weight, 1 - weight))

    def _sound(self, clip: int, rng: np.random.Generator) -> np.ndarray:
        if self.features and self._is_encoded:
            return self.features.draw(clip, rng)
        mels = self.clips[clip].values
        masking = self.config.spec_augment
        if self.distortion:
            start = rng.integers(1 + min(16, len(mels) // 20))
            mels = vary_sound(mels[start:], self.distortion, rng)
        return spec_augment(mels, masking, rng) if masking else mels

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
        panels = dict(zip(titles, unpad_batch(batch["sound"], batch["mask"]), strict=False))
        return Spectrograms(panels, self.model.encoder.inputs_per_second)
