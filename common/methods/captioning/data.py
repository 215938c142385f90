"""Captioned recordings as an encoder's spectrograms: found or generated, split and batched."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from common.audio.encoders import AudioEncoder
from common.audio.files import AUDIO
from common.audio.modality import AudioModality
from common.audio.windows import SoundWindow, even_parts, sound_windows
from common.core.batches import TensorDict
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.core.randomness import generator
from common.core.samples import Sound
from common.data.cache.decoded import Decoded, extent_of
from common.data.examples import DecodedExample, Example, ExampleList, decode_usable
from common.data.files.listing import File
from common.data.layout.captions import caption_target, captions_of
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading
from common.data.sources.rows_by_split import read_source, read_splits
from common.data.splits.holding_out import default_val_fraction, hold_out
from common.data.splits.names import split_of_word
from common.data.summary import describe_range
from common.data.tables.labels import Unlabelled
from common.methods.captioning.vocabulary import IGNORED, split_words
from common.models.masked import pad_batch
from common.settings.config import Config

# Recordings with their captions, from any layout that `--data` takes.


@dataclass(frozen=True)
class Captioned:
    """A recording's file, with its captions."""

    file: File
    name: str
    """As the data's own table names it, else its path relative to the data."""
    captions: list[str] = field(default_factory=list)
    group: str = ""


def read_captioned(source: str, column: str | None, reading: Reading) -> dict[str, list[Captioned]]:
    """Return each split's recordings, in their tables' order. Some may have no caption."""
    target = caption_target(column, "--caption-column")
    splits: dict[str, list[Captioned]] = {}
    for split, rows in read_source(source, AUDIO, reading, target).items():
        clips = splits.setdefault(split_of_word(split) or split, [])
        for row in sorted(rows, key=lambda row: row.place):
            captions = captions_of(row, column)
            clips.append(Captioned(row.file, row.listed_name, captions, row.group))
    return splits


# Generated recordings for the demo: a few sounds in a row, with a caption that names them.

VERSION = 1
RATE = 16_000
SOUNDS = ("a beep", "a hum", "a hiss", "a siren", "a rising whistle", "some clicks")


def generated_sounds(count: int = 600) -> list[Captioned]:
    """Generate clips with captions. A sound is made only when its file is read."""
    clips = []
    for index in range(count):
        rng = generator(0, "sound order", index)
        name = f"sounds-{index}.wav"
        sounds = rng.choice(SOUNDS, rng.choice((1, 2, 2, 3, 3, 3)), replace=False).tolist()
        file = File(name, name, f"generated:{VERSION}:{name}", partial(_wav, sounds, index))
        clips.append(Captioned(file, name, [" and then ".join(sounds)]))
    return clips


def _wav(sounds: list[str], index: int) -> bytes:
    rng = generator(0, "sounds", index)
    parts = []
    for sound in sounds:
        time = np.arange(int(RATE * rng.uniform(0.45, 0.8))) / RATE
        fade = np.minimum(1, 50 * np.minimum(time, time[::-1]))
        parts += [np.zeros(int(RATE * rng.uniform(0.05, 0.25))), fade * _make(sound, time, rng)]
    wave = np.concatenate(parts) * rng.uniform(0.1, 0.4)
    return Sound(wave + 0.002 * rng.standard_normal(len(wave)), RATE).render()


def _make(sound: str, time: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pitch = rng.uniform(0.8, 1.25)
    noise = rng.standard_normal(len(time))

    def tone(hertz: np.ndarray | float) -> np.ndarray:
        return np.sin(2 * np.pi * np.cumsum(pitch * hertz * np.ones_like(time)) / RATE)

    match sound:
        case "a beep":
            return tone(1500)
        case "a hum":
            return np.sum([tone(110 * n) / (n + 1) for n in range(1, 5)], axis=0)
        case "a hiss":
            return 0.2 * np.diff(noise, prepend=0)
        case "a siren":
            return tone(800 + 200 * np.sin(2 * np.pi * 5 * time))
        case "a rising whistle":
            return tone(1200 + 2500 * time / time[-1])
    return 0.6 * noise * np.exp(-300 * (time % (0.1 * pitch)))


# Captioned recordings as an encoder's spectrograms: read, split and batched.

TOKENS_IN_A_SHAPE = 16
MAX_WORDS = 250
LONGEST_WHOLE_SECONDS = 600
MAX_HELD_OUT = 500
"""Unless the user asks for more. Writing captions is slow."""


@dataclass(frozen=True)
class Clip(DecodedExample):
    """A decoded recording or a part of one, with its captions."""

    name: str
    captions: Sequence[str]
    file: File
    _arrays: Decoded | Sequence[np.ndarray]
    _index: int
    group: str = ""
    window: SoundWindow | None = None
    frames: slice = field(default_factory=lambda: slice(None))
    """The part of the recording that this clip is."""

    @classmethod
    def of(cls, example: Example) -> "Clip":
        """Return an example that a modality has decoded as a clip without captions."""
        file = example.file or File(example.name, example.name, "", bytes)
        return cls(example.name, (), file, [example.values], 0)

    @property
    def values(self) -> np.ndarray:
        """(time, mels)."""
        return self._arrays[self._index][self.frames]

    @property
    def length(self) -> int:
        """Like `size`, it is known without reading the values, and for a stream is an estimate."""
        return len(range(extent_of(self._arrays, self._index)[0])[self.frames])

    @property
    def size(self) -> int:
        length, size = extent_of(self._arrays, self._index)
        return self.length * (size // length)

    @property
    def cache_key(self) -> str:
        return f"{self.digest} {self.frames}"

    def parts(self, max_frames: int) -> list["Clip"]:
        """Cut a long clip into even parts."""
        if self.length <= max_frames:
            return [self]
        first = self.frames.start or 0
        runs = even_parts(self.length, max_frames)
        return [replace(self, frames=slice(first + run.start, first + run.stop)) for run in runs]


class Clips(ExampleList[Clip]):
    """A set of captioned recordings."""

    noun = "clips"

    def _supervision(self, example: Clip) -> Any:
        return list(example.captions)


@dataclass(frozen=True)
class ClipReader:
    """Finds captioned recordings, and decodes them for one encoder."""

    modality: AudioModality
    caption_column: str | None
    reading: Reading

    def find(self, source: str) -> dict[str, list[Captioned]]:
        """List a source's splits, without decoding anything."""
        return read_captioned(source, self.caption_column, self.reading)

    def decode(self, found: Sequence[Captioned]) -> Clips:
        """Decode recordings as the encoder's spectrograms."""
        decode, identity = self.modality.decoder((), self.reading)
        found, arrays = decode_usable(found, lambda one: one.file, decode, identity, self.reading)
        return Clips(
            Clip(
                one.name,
                [c for c in one.captions if split_words(c)],
                one.file,
                arrays,
                i,
                one.group,
            )
            for i, one in enumerate(found)
        )

    def each_once(self, source: str) -> Clips:
        """Read all splits, with or without captions. Clips that share a name go by their paths."""
        found = [one for part in self.find(source).values() for one in part]
        clips = Clips({(clip.name, clip.digest): clip for clip in self.decode(found)}.values())
        counts = Counter(clip.name for clip in clips)
        return Clips(replace(c, name=c.file.name) if counts[c.name] > 1 else c for c in clips)

    def windows(self, source: str, seconds: float, stride: float | None) -> Clips:
        """Read whole recordings, however long, and cut each into windows."""
        rate = self.modality.frames_per_second
        return Clips(
            replace(clip, window=window, frames=slice(window.frames.start, window.frames.stop))
            for clip in self.each_once(source)
            for window in sound_windows(len(clip.values), rate, seconds, stride)
        )

    def captioned(self, found: Sequence[Captioned], what: str) -> Clips:
        """Decode the clips that have a caption, and merge copies of one recording."""
        found = self._without_overlong(found)
        has_words = [any(map(split_words, one.captions)) for one in found]
        if not any(has_words):
            column = self.caption_column or "caption (or caption_1, caption_2, ...)"
            raise Unlabelled(
                f"No clip of {what} has a caption. Put a CSV with the columns file_name and "
                f"{column} in or beside its folder, or name another column with --caption-column."
            )
        if bare := [one.name for one, has in zip(found, has_words, strict=True) if not has]:
            notice(f"Warning: left out {len(bare):,} clips without a caption: {first_few(bare)}.")
        merged: dict[str, Clip] = {}
        for clip in self.decode([one for one, has in zip(found, has_words, strict=True) if has]):
            if (first := merged.setdefault(clip.digest, clip)) is not clip:
                merged[clip.digest] = replace(first, captions=[*first.captions, *clip.captions])
                ignored = self.reading.report.ignored
                ignored[clip.file.where] = "copies of a clip, which gets their captions"
        return Clips(merged.values())

    def _without_overlong(self, found: Sequence[Captioned]) -> Sequence[Captioned]:
        """Refuse a caption that is an essay: it would set the cost of every search and batch."""
        reading = self.reading
        longest = [
            max((len(split_words(text)) for text in one.captions), default=0) for one in found
        ]
        problems = {
            one.file.where: f"{one.name} has a caption of {words:,} words, and the limit is "
            f"{MAX_WORDS} (a stray quote may have joined rows)"
            for one, words in zip(found, longest, strict=True)
            if words > MAX_WORDS
        }
        reading.set_aside(problems, has_others=len(problems) < len(found))
        return [one for one in found if one.file.where not in problems]

    def listing(self, clips: Clips, kind: str) -> Listing:
        """List clips, to report them and to look for copies."""

        def sizes() -> Iterator[str]:
            rate = self.modality.frames_per_second
            yield describe_range("duration", [clip.length / rate for clip in clips], " s")
            yield describe_range("captions of a clip", [len(clip.captions) for clip in clips])
            yield describe_range(
                "words of a caption", [len(split_words(t)) for c in clips for t in c.captions]
            )

        summary = f"{len(clips):,} {kind} with {sum(len(c.captions) for c in clips):,} captions"
        names = [clip.name for clip in clips]
        digests = [clip.digest for clip in clips]
        groups = [clip.group for clip in clips]
        return Listing(summary, names, digests, (), sizes, groups, lambda i: clips[i].values)


def frames_in(seconds: float, encoder: AudioEncoder) -> int:
    """Return how many frames of spectrogram so many seconds have."""
    return 1 + round(seconds * encoder.inputs_per_second)


def as_trained_on(clips: Clips, max_seconds: float | None, encoder: AudioEncoder) -> Clips:
    """Cut the clips to `--max-seconds`. Without it they are heard whole."""
    limit = frames_in(max_seconds or LONGEST_WHOLE_SECONDS, encoder)
    too_long = [clip.name for clip in clips if clip.length > limit]
    if too_long and not max_seconds:
        raise UserError(
            f"{len(too_long):,} clips last over {LONGEST_WHOLE_SECONDS} s, too long for one "
            f"caption: {first_few(too_long)}. Caption shorter segments, or train on the start of "
            "each with --max-seconds 60."
        )
    if too_long:
        notice(
            f"As --max-seconds says, training hears only the first {max_seconds:g} s of "
            f"{len(too_long):,} clips: {first_few(too_long)}."
        )
    return Clips(replace(clip, frames=slice(limit)) for clip in clips)


def load_clips(config: Config, reader: ClipReader) -> DataSplits[Clips]:
    """Return the training, validation and test clips. A clip's captions stay on one side."""
    found = read_splits(config, reader.find, generated_sounds)

    def hold_out_clips(clips: Clips) -> tuple[list[int], list[int]]:
        fraction = config.val_fraction
        if fraction is None:
            fraction = default_val_fraction(len(clips), "clips", "test" in found)
            fraction = min(fraction, MAX_HELD_OUT / len(clips))
        return hold_out([0] * len(clips), fraction, config.seed_of_split)

    return load_splits(
        config,
        found,
        reader.reading,
        decode=lambda part, name: reader.captioned(part, f"the {name} data"),
        hold_out=hold_out_clips,
        take=Clips.take,
        describe=lambda clips, _: reader.listing(
            clips, "clips" if config.data else "generated clips"
        ),
    )


def in_few_shapes(batch: TensorDict, multiple: int) -> TensorDict:
    """Pad the sound to a `multiple` of frames, and the text too, since a GPU plans by shape."""
    frames = -batch["sound"].shape[1] % multiple
    tokens = -batch["tokens"].shape[1] % TOKENS_IN_A_SHAPE
    return {
        "sound": F.pad(batch["sound"], (0, 0, 0, frames)),
        "mask": F.pad(batch["mask"], (0, frames)),
        "tokens": F.pad(batch["tokens"], (0, tokens)),
        "targets": F.pad(batch["targets"], (0, tokens), value=IGNORED),
    }


def sound_batch(spectrograms: Sequence[np.ndarray], coarsely: bool = False) -> TensorDict:
    """Pad spectrograms into `sound` (batch, time, mels) and its `mask`."""
    batch = pad_batch(spectrograms, coarsely)
    whole = torch.ones(batch["values"].shape[:2], dtype=torch.bool)
    return {"sound": batch["values"], "mask": batch.get("mask", whole)}
