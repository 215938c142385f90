"""What the captioner does differently for sounds and for pictures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from common.audio.augmentation import spec_augment, vary_sound
from common.audio.encoders import (
    AudioEncoder,
    HubAudioEncoder,
    LayeredAudioEncoder,
    SmallAudioEncoder,
)
from common.audio.energy import silent_level
from common.audio.files import decode_audio
from common.audio.modality import AudioModality
from common.audio.windows import sound_windows
from common.core.batches import TensorDict
from common.core.console import flag, notice
from common.core.errors import UserError, first_few
from common.core.samples import Sample, Sound, Spectrograms
from common.data.cache.decoded import Decode
from common.data.cache.features import FrozenEncoder
from common.data.files.listing import File
from common.data.reading import Reading
from common.data.summary import describe_range
from common.methods.captioning.data import Captioned, Clip, Clips
from common.methods.captioning.demo import generated_sounds
from common.methods.captioning.model import Captioner
from common.methods.captioning.settings import (
    SMALL,
    CaptionerSettings,
    TrainingSettings,
    are_pictures,
)
from common.models import pretrained
from common.models.exported import Exported
from common.models.masked import pad_batch
from common.vision.modality import ImageModality
from common.vision.sheets import Sheet, Tile

DEFAULT_SECONDS = 60
"""A longer recording is captioned in parts, unless training has had longer ones."""
LONGEST_WHOLE_SECONDS = 600
CLIPS_FOR_STATISTICS = 24
CLIPS_PLAYED = 6
PICTURES_SHOWN = 12
PLAYING_RATE = 16_000

Assets = Mapping[str, Any] | None
"""An export's assets. With them nothing is downloaded, and the weights are still to load."""


class Inputs(ABC):
    """One kind of data that is captioned, with its encoder."""

    noun: ClassVar[str]
    singular: ClassVar[str]
    placeholder: ClassVar[str]
    """What stands for a folder of them in a command."""
    shown: ClassVar[int]
    """How many of them `samples` shows."""

    encoder: Any
    modality: Any

    @property
    @abstractmethod
    def assets(self) -> dict[str, Any]:
        """What an export keeps, to make this again."""

    # Reading

    @abstractmethod
    def decoder(self, found: Sequence[Captioned], reading: Reading) -> tuple[Decode, str]:
        """Return what decodes a file, and its identity."""

    @abstractmethod
    def generated(self) -> list[Captioned]:
        """Return the demo's data."""

    @abstractmethod
    def sizes(self, clips: Clips) -> list[str]:
        """Describe the sizes of some, for `inspect`."""

    @abstractmethod
    def windows(self, clips: Clips, seconds: float, stride: float | None) -> Clips:
        """Cut whole recordings into windows."""

    # Training

    @abstractmethod
    def prepare(self, config: CaptionerSettings, train: Clips) -> Clips:
        """Return the clips as they are trained on, and adapt the encoder to them."""

    @abstractmethod
    def augments(self, config: TrainingSettings) -> bool:
        """Whether an input differs each time, so that its features cannot be cached."""

    @abstractmethod
    def augmented(self, config: TrainingSettings, clip: Clip, rng: np.random.Generator) -> Any:
        """Return a clip's values for one training step."""

    @abstractmethod
    def frozen_encoder(self, model: Captioner) -> FrozenEncoder:
        """Describe `Captioner.encode` to `FrozenFeatures`."""

    # Captioning

    @abstractmethod
    def batch(self, clips: Sequence[Clip]) -> TensorDict:
        """Return the `values` and the `mask` that `Captioner.encode` takes."""

    @abstractmethod
    def max_length(self, max_seconds: float | None, trained_on: int) -> int:
        """Return the length beyond which a clip is captioned in parts."""

    @abstractmethod
    def prefix_length(self, model: Captioner, length: int) -> int:
        """Return how many vectors the decoder reads of a clip of this length, at most."""

    def is_silent(self, clip: Clip) -> bool:
        """Whether there is nothing to write about."""
        return False

    # Showing

    @abstractmethod
    def preview(self, panels: Mapping[str, np.ndarray]) -> Sample:
        """Draw the values of some training inputs under their titles."""

    @abstractmethod
    def samples(self, pairs: Sequence[tuple[Clip, str]]) -> dict[str, Sample]:
        """Return some clips to look at or listen to, beside the table of captions."""


def padded(sequences: Sequence[np.ndarray], coarsely: bool = False) -> TensorDict:
    """Pad spectrograms or features into `values` (batch, time, channels) and their `mask`."""
    batch = pad_batch(sequences, coarsely)
    whole = torch.ones(batch["values"].shape[:2], dtype=torch.bool)
    return {"values": batch["values"], "mask": batch.get("mask", whole)}


def make_audio_encoder(config: CaptionerSettings, assets: Assets = None) -> AudioEncoder:
    """Make the encoder of sounds. With an export's `assets` nothing is downloaded."""
    if config.encoder == SMALL:
        return SmallAudioEncoder(config.width)
    if assets:
        encoder = HubAudioEncoder.remake(assets["encoder"])
    else:
        encoder = HubAudioEncoder.load(pretrained.locate(config.encoder, "--encoder", (SMALL,)))
        encoder.padded_to(config.pad_seconds)
    return LayeredAudioEncoder(encoder) if config.encoder_layers == "several" else encoder


class Sounds(Inputs):
    """Recordings, as an audio encoder's spectrograms."""

    noun = "clips"
    singular = "clip"
    placeholder = "SOUNDS/"
    shown = CLIPS_PLAYED

    def __init__(self, config: CaptionerSettings, assets: Assets) -> None:
        self.encoder = make_audio_encoder(config, assets)
        self.modality = AudioModality.of_encoder(self.encoder)
        self._silence = silent_level(self.encoder.spectrogram)

    @property
    def assets(self) -> dict[str, Any]:
        return {"encoder": self.encoder.assets}

    def _frames_in(self, seconds: float) -> int:
        return 1 + round(seconds * self.encoder.inputs_per_second)

    def decoder(self, found: Sequence[Captioned], reading: Reading) -> tuple[Decode, str]:
        return self.modality.decoder((), reading)

    def generated(self) -> list[Captioned]:
        return generated_sounds()

    def sizes(self, clips: Clips) -> list[str]:
        rate = self.modality.frames_per_second
        return [describe_range("duration", [clip.length / rate for clip in clips], " s")]

    def windows(self, clips: Clips, seconds: float, stride: float | None) -> Clips:
        rate = self.modality.frames_per_second
        return Clips(
            replace(clip, window=window, frames=slice(window.frames.start, window.frames.stop))
            for clip in clips
            for window in sound_windows(len(clip.values), rate, seconds, stride)
        )

    def prepare(self, config: CaptionerSettings, train: Clips) -> Clips:
        """Cut the clips to `--max-seconds`. Without it they are heard whole."""
        limit = self._frames_in(config.max_seconds or LONGEST_WHOLE_SECONDS)
        too_long = [clip.name for clip in train if clip.length > limit]
        if too_long and not config.max_seconds:
            raise UserError(
                f"{len(too_long):,} clips last over {LONGEST_WHOLE_SECONDS} s, too long for one "
                f"caption: {first_few(too_long)}. Caption shorter segments, or train on the start "
                "of each with --max-seconds 60."
            )
        if too_long:
            notice(
                f"As --max-seconds says, training hears only the first {config.max_seconds:g} s of "
                f"{len(too_long):,} clips: {first_few(too_long)}."
            )
        train = Clips(replace(clip, frames=slice(limit)) for clip in train)
        if isinstance(self.encoder, LayeredAudioEncoder):
            self.encoder.adapt([clip.values for clip in train.sample(CLIPS_FOR_STATISTICS)])
        return train

    def augments(self, config: TrainingSettings) -> bool:
        return bool(config.spec_augment or (config.distortion and config.encoder == SMALL))

    def augmented(self, config: TrainingSettings, clip: Clip, rng: np.random.Generator) -> Any:
        mels = clip.values
        if config.distortion and config.encoder == SMALL:
            start = rng.integers(1 + min(16, len(mels) // 20))
            mels = vary_sound(mels[start:], config.distortion, rng)
        return spec_augment(mels, config.spec_augment, rng) if config.spec_augment else mels

    def frozen_encoder(self, model: Captioner) -> FrozenEncoder:
        def encode(batch: TensorDict) -> list[Tensor]:
            features, mask = (part.cpu() for part in model.encode(batch["values"], batch["mask"]))
            return [frames[is_real] for frames, is_real in zip(features, mask, strict=True)]

        key = repr(["captioning", self.encoder.identity, self.encoder.assets, model.stride])
        return FrozenEncoder(model.encoder, key, encode, lambda clips, *_: self.batch(clips))

    def batch(self, clips: Sequence[Clip]) -> TensorDict:
        return padded([clip.values for clip in clips])

    def max_length(self, max_seconds: float | None, trained_on: int) -> int:
        if max_seconds:
            return self._frames_in(max_seconds)
        return max(self._frames_in(DEFAULT_SECONDS), trained_on)

    def prefix_length(self, model: Captioner, length: int) -> int:
        frames = length * self.encoder.frames_per_second / self.encoder.inputs_per_second
        return math.ceil((frames + 1) / model.stride) + 1

    def is_silent(self, clip: Clip) -> bool:
        return clip.values.max() <= self._silence

    def preview(self, panels: Mapping[str, np.ndarray]) -> Sample:
        return Spectrograms(dict(panels), self.encoder.inputs_per_second)

    def samples(self, pairs: Sequence[tuple[Clip, str]]) -> dict[str, Sample]:
        return {f"clip-{n}": AudioSample(clip.file) for n, (clip, _) in enumerate(pairs, start=1)}


@dataclass(frozen=True)
class AudioSample:
    """A recording to listen to beside its caption."""

    file: File
    suffix: ClassVar[str] = ".wav"

    def render(self) -> bytes:
        wave = decode_audio(self.file.content(), PLAYING_RATE)
        return Sound(wave[: 30 * PLAYING_RATE], PLAYING_RATE).render()


class Pictures(Inputs):
    """Pictures, as the pixels of a backbone."""

    noun = "pictures"
    singular = "picture"
    placeholder = "PICTURES/"
    shown = PICTURES_SHOWN

    def __init__(self, config: CaptionerSettings, assets: Assets) -> None:
        self.modality = ImageModality(config, assets)
        self.modality.assets |= assets or {}
        self.encoder = self.modality.encoder
        self._reading = Reading()

    @property
    def assets(self) -> dict[str, Any]:
        return self.modality.assets | {"pixel_range": self._reading.report.pixel_range}

    def decoder(self, found: Sequence[Captioned], reading: Reading) -> tuple[Decode, str]:
        self._reading = reading
        return self.modality.decoder(found, reading)

    def generated(self) -> list[Captioned]:
        raise UserError("The demo is of sounds. To caption pictures, give some with --data.")

    def sizes(self, clips: Clips) -> list[str]:
        return self.modality.sizes(clips)

    def windows(self, clips: Clips, seconds: float, stride: float | None) -> Clips:
        raise UserError("--window is for sounds, and this model captions pictures.")

    def prepare(self, config: CaptionerSettings, train: Clips) -> Clips:
        self.modality.networks(train)
        return train

    def augments(self, config: TrainingSettings) -> bool:
        return self.modality.augment.is_random

    def augmented(self, config: TrainingSettings, clip: Clip, rng: np.random.Generator) -> Any:
        generators = [rng] if self.augments(config) else None
        return self.modality.batch(Clips([clip]), generators)["values"][0].numpy()

    def frozen_encoder(self, model: Captioner) -> FrozenEncoder:
        """Its cache is shared with the other recipes."""
        return self.modality.frozen_encoder(model.encoder)

    def batch(self, clips: Sequence[Clip]) -> TensorDict:
        return unpadded(self.modality.plain(Clips(clips)))

    def max_length(self, max_seconds: float | None, trained_on: int) -> int:
        if max_seconds:
            raise UserError("--max-seconds is for sounds, and this model captions pictures.")
        return trained_on

    def prefix_length(self, model: Captioner, length: int) -> int:
        return model.bridge.vectors

    def preview(self, panels: Mapping[str, np.ndarray]) -> Sample:
        return Sheet([[Tile(pixels)] for pixels in panels.values()], notes=list(panels))

    def samples(self, pairs: Sequence[tuple[Clip, str]]) -> dict[str, Sample]:
        return {"pictures": self.modality.show(*zip(*pairs, strict=True))}


def unpadded(values: Tensor) -> TensorDict:
    """Return pictures or their features as a batch. Each is one real place."""
    return {"values": values, "mask": torch.ones(len(values), 1, dtype=torch.bool)}


def collate(arrays: Sequence[np.ndarray], coarsely: bool = False) -> TensorDict:
    """Make a batch of sequences, which are (time, channels), or of pictures or their features."""
    if arrays[0].ndim == 2:
        return padded(arrays, coarsely)
    return unpadded(torch.from_numpy(np.stack(arrays)))


def open_inputs(config: CaptionerSettings) -> Inputs:
    """Tell whether the data is of sounds or of pictures, and make the encoder."""
    is_pictures = are_pictures(config)
    of_other_kind = ("encoder",) if is_pictures else ("backbone", "second_backbone")
    for name in of_other_kind:
        if getattr(config, name) not in (SMALL, None):
            kind, right = ("pictures", "--backbone") if is_pictures else ("sounds", "--encoder")
            raise UserError(f"{flag(name)} is not for {kind}. Name their encoder with {right}.")
    return (Pictures if is_pictures else Sounds)(config, None)


def inputs_of(saved: Exported[Any]) -> Inputs:
    """Return a trained run's inputs. Nothing is downloaded, and the encoder has no weights."""
    return saved.once(_restore_inputs)


def _restore_inputs(saved: Exported[Any]) -> Inputs:
    return (Pictures if "backbone" in saved.assets else Sounds)(saved.config, saved.assets)
