"""Reading captioned files for one encoder, and splitting them for training."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from common.core.console import notice
from common.core.errors import first_few
from common.data.examples import decode_usable
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading
from common.data.sources.rows_by_split import read_splits
from common.data.splits.holding_out import default_val_fraction, hold_out
from common.data.summary import describe_range
from common.data.tables.labels import Unlabelled
from common.methods.captioning.data import Captioned, Clip, Clips, read_captioned
from common.methods.captioning.inputs import Inputs
from common.methods.captioning.vocabulary import split_words
from common.settings.config import Config

MAX_WORDS = 250
MAX_HELD_OUT = 500
"""Unless the user asks for more. Writing captions is slow."""


@dataclass(frozen=True)
class ClipReader:
    """Finds captioned files, and decodes them for one encoder."""

    inputs: Inputs
    caption_column: str | None
    reading: Reading

    def find(self, source: str) -> dict[str, list[Captioned]]:
        """List a source's splits, without decoding anything."""
        return read_captioned(source, self.caption_column, self.reading, self.inputs.modality.kind)

    def decode(self, found: Sequence[Captioned]) -> Clips:
        """Decode files as the encoder's spectrograms or pixels."""
        decode, identity = self.inputs.decoder(found, self.reading)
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

    def captioned(self, found: Sequence[Captioned], what: str) -> Clips:
        """Decode the clips that have a caption, and merge copies of one recording."""
        found = self._without_overlong(found)
        has_words = [any(map(split_words, one.captions)) for one in found]
        if not any(has_words):
            column = self.caption_column or "caption (or caption_1, caption_2, ...)"
            raise Unlabelled(
                f"No {self.inputs.singular} of {what} has a caption. Put a CSV with the columns "
                f"file_name and {column} in or beside its folder, or name another column with "
                "--caption-column."
            )
        if bare := [one.name for one, has in zip(found, has_words, strict=True) if not has]:
            noun = self.inputs.noun
            notice(f"Warning: left out {len(bare):,} {noun} without a caption: {first_few(bare)}.")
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
            yield from self.inputs.sizes(clips)
            counts = [len(clip.captions) for clip in clips]
            yield describe_range(f"captions of a {self.inputs.singular}", counts)
            yield describe_range(
                "words of a caption", [len(split_words(t)) for c in clips for t in c.captions]
            )

        summary = f"{len(clips):,} {kind} with {sum(len(c.captions) for c in clips):,} captions"
        names = [clip.name for clip in clips]
        digests = [clip.digest for clip in clips]
        groups = [clip.group for clip in clips]
        return Listing(summary, names, digests, (), sizes, groups, lambda i: clips[i].values)


def load_clips(config: Config, reader: ClipReader) -> DataSplits[Clips]:
    """Return the training, validation and test clips. A clip's captions stay on one side."""
    found = read_splits(config, reader.find, reader.inputs.generated)
    noun = reader.inputs.noun

    def hold_out_clips(clips: Clips) -> tuple[list[int], list[int]]:
        fraction = config.val_fraction
        if fraction is None:
            fraction = default_val_fraction(len(clips), noun, "test" in found)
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
            clips, noun if config.data else f"generated {noun}"
        ),
    )
