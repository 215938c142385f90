"""Captioned recordings as an encoder's spectrograms: read, split and batched."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from common.audio.encoders import AudioEncoder
from common.core.batches import Named
from common.core.config import Config
from common.core.console import notice
from common.core.errors import UserError, some
from common.data.cache import Arrays, decode_usable, digest_of
from common.data.files import File
from common.data.intake import Listing, intake
from common.data.overview import announce, extent
from common.data.sources import read_splits
from common.data.splits import hold_out, usual_fraction
from common.methods.captioning.demo import generated_sounds
from common.methods.captioning.layouts import Captioned, read_captioned
from common.methods.captioning.metrics import words
from common.models.masked import padded

MOST_HELD_OUT = 500
"""Unless the user asks for more. Writing captions is slow."""


@dataclass(frozen=True)
class Clip:
    name: str
    captions: Sequence[str]
    file: File
    _arrays: Arrays
    _index: int
    _longest: int

    @property
    def values(self) -> np.ndarray:
        """(time, mels)."""
        return self._arrays[self._index][: self._longest]

    @property
    def digest(self) -> str:
        return self._arrays.digests[self._index]


class Clips(list[Clip]):
    def fingerprint(self) -> str:
        return f"{len(self)} clips, {digest_of([(c.digest, list(c.captions)) for c in self])}"


@dataclass(frozen=True)
class ClipReader:
    encoder: AudioEncoder
    max_seconds: float
    caption_column: str | None

    def find(self, source: str) -> dict[str, list[Captioned]]:
        return read_captioned(source, self.caption_column)

    def decode(self, found: Sequence[Captioned]) -> Clips:
        encoder = self.encoder
        found, arrays = decode_usable(
            found, lambda one: one.file, encoder.spectrogram, encoder.identity
        )
        longest = 1 + round(self.max_seconds * encoder.inputs_per_second)
        if cut := [one.name for at, one in enumerate(found) if len(arrays[at]) > longest]:
            notice(
                f"Warning: only the first {self.max_seconds:g} s of {len(cut):,} clips are heard: "
                f"{some(cut)}. A larger --max-seconds takes more."
            )
        return Clips(
            Clip(one.name, [c for c in one.captions if words(c)], one.file, arrays, at, longest)
            for at, one in enumerate(found)
        )

    def each_once(self, source: str) -> Clips:
        """All splits, with or without captions. Clips that share a name go by their paths."""
        found = [one for part in self.find(source).values() for one in part]
        clips = Clips({(clip.name, clip.digest): clip for clip in self.decode(found)}.values())
        counts = Counter(clip.name for clip in clips)
        return Clips(replace(c, name=c.file.name) if counts[c.name] > 1 else c for c in clips)

    def captioned(self, found: Sequence[Captioned], what: str) -> Clips:
        """Those with a caption. Copies of one recording become one clip with all their captions."""
        has_words = [any(map(words, one.captions)) for one in found]
        if not any(has_words):
            column = self.caption_column or "caption (or caption_1, caption_2, ...)"
            raise UserError(
                f"No clip of {what} has a caption. Put a CSV with the columns file_name and "
                f"{column} in or beside its folder, or name another column with --caption-column."
            )
        if bare := [one.name for one, has in zip(found, has_words, strict=True) if not has]:
            notice(f"Warning: left out {len(bare):,} clips without a caption: {some(bare)}.")
        merged: dict[str, Clip] = {}
        for clip in self.decode([one for one, has in zip(found, has_words, strict=True) if has]):
            if (first := merged.setdefault(clip.digest, clip)) is not clip:
                merged[clip.digest] = replace(first, captions=[*first.captions, *clip.captions])
                intake().ignored[clip.file.where] = "copies of a clip, which gets their captions"
        return Clips(merged.values())

    def splits(self, config: Config) -> tuple[Clips, Clips | None, Clips | None]:
        """Training, validation and test. Clips are held out whole, with all their captions."""
        found = read_splits(config, self.find, generated_sounds)
        parts = {name: self.captioned(part, f"the {name} data") for name, part in found.items()}
        if "val" not in parts:
            whole, fraction = parts["train"], config.val_fraction
            if fraction is None:
                fraction = usual_fraction(len(whole), "clips", "test" in parts)
                fraction = min(fraction, MOST_HELD_OUT / len(whole))
            sides = hold_out([0] * len(whole), fraction, config.seed)
            parts["train"], parts["val"] = (Clips(whole[at] for at in side) for side in sides)
        kind = "clips" if config.data else "generated clips"
        listings = {name: self._listing(part, kind) for name, part in parts.items() if part}
        announce(listings, bool(config.data))
        return parts["train"], parts["val"] or None, parts.get("test")

    def _listing(self, clips: Clips, kind: str) -> Listing:
        def sizes() -> Iterator[str]:
            rate = self.encoder.inputs_per_second
            yield extent("duration", [len(clip.values) / rate for clip in clips], " s")
            yield extent("captions of a clip", [len(clip.captions) for clip in clips])
            yield extent("words of a caption", [len(words(t)) for c in clips for t in c.captions])

        summary = f"{len(clips):,} {kind} with {sum(len(c.captions) for c in clips):,} captions"
        return Listing(summary, [c.name for c in clips], [c.digest for c in clips], sizes=sizes)


def sound_batch(spectrograms: Sequence[np.ndarray], coarsely: bool = False) -> Named:
    """`sound` (batch, time, mels) and its `mask`."""
    batch = padded(spectrograms, coarsely)
    whole = torch.ones(batch["values"].shape[:2], dtype=torch.bool)
    return {"sound": batch["values"], "mask": batch.get("mask", whole)}
