"""Recordings with their speakers, as log-mel spectrograms."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from common.audio.files import AUDIO, decode_audio
from common.audio.spectrogram import LogMel, log_mels
from common.audio.speech.f0 import RATE
from common.core.cache_folder import digest_of
from common.data.cache.decoded import Decoded
from common.data.cells import column_key
from common.data.examples import DecodedExample, ExampleList, decode_usable
from common.data.files.listing import File
from common.data.layout.targets import Target
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading
from common.data.rows import Row, Splits, columns_of
from common.data.sources.rows_by_split import (
    choose_column,
    choose_split,
    read_source,
    read_splits,
    row_names,
)
from common.data.splits.holding_out import hold_out
from common.data.summary import describe_range
from common.methods.vae.data.adain_features import (
    FEATURES_STAMP,
    decode_features,
    feature_rows,
    is_features,
)
from common.methods.vae.data.demo import generated_rows
from common.settings.config import Config

SPEAKER_COLUMNS = ("speaker", "speaker_id", "speaker_name", "spk", "spk_id", "client_id")
MAX_FETCHED = 200
WORDS_COLUMNS = ("word", "words", "keyword", "command", "digit")


@dataclass(frozen=True)
class Recording(DecodedExample):
    """Its `values` are log-mels, (frames, mels) in half precision."""

    name: str
    speaker: str
    """Empty where it is not known."""
    words: str
    """A label for what is said, or empty."""
    _arrays: Decoded
    _index: int
    _file: File | None = None
    group: str = ""

    @property
    def has_sound(self) -> bool:
        """Whether there is a recording behind the features."""
        return self._file is not None

    def wave(self, sample_rate: int = RATE) -> np.ndarray:
        """Decode the file again."""
        assert self._file
        return decode_audio(self._file.content(), sample_rate)


class Speech(ExampleList[Recording]):
    """A set of recordings with their speakers."""

    noun = "recordings"

    @cached_property
    def voices(self) -> list[list[int]]:
        """Which recordings share a speaker. One whose speaker is unknown stands alone."""
        found: dict[str | int, list[int]] = {}
        for index, recording in enumerate(self):
            found.setdefault(recording.speaker or index, []).append(index)
        return list(found.values())

    def sample(self, limit: int) -> Self:
        if self.streamed:
            return super().sample(min(limit, MAX_FETCHED))
        return self.take(range(0, len(self), -(-len(self) // limit)))

    def fingerprint(self) -> str:
        return f"{len(self)} {self.noun}, {digest_of(self.digests(), self.voices)}"

    def listing(self, features: LogMel, source: str) -> Listing:
        def sizes() -> list[str]:
            return [
                describe_range(
                    "duration", [r.length / features.frames_per_second for r in self], " s"
                )
            ]

        names = [r.name for r in self]
        digests = [r.digest for r in self]
        speakers = [(r.speaker,) for r in self]
        groups = [r.group for r in self]
        summary = self.describe(features) + source
        return Listing(summary, names, digests, speakers, sizes, groups, lambda i: self[i].values)

    def describe(self, features: LogMel) -> str:
        minutes = sum(r.length for r in self) / features.frames_per_second / 60
        speakers = Counter(recording.speaker for recording in self)
        unknown = speakers.pop("", 0)
        rest = f" ({unknown:,} of unknown speakers)" if unknown else ""
        length = f"about {minutes:.0f} min" if self.streamed else f"{minutes:.1f} min"
        return f"{len(self):,} recordings{rest}, {len(speakers):,} speakers, {length}"


@dataclass(frozen=True)
class SpeechReader:
    """Finds recordings, and decodes them into log-mels."""

    features: LogMel
    reading: Reading
    speaker_column: str | None = None
    words_column: str | None = None
    default_speaker_columns: Sequence[str] = SPEAKER_COLUMNS
    default_words_columns: Sequence[str] = WORDS_COLUMNS

    def for_other_data(
        self, speaker_column: str | None, words_column: str | None
    ) -> "SpeechReader":
        """Return a reader that prefers this one's columns, but does not need them."""
        speaker_column = speaker_column or self.reading.options.label_column
        speakers = (column_key(self.speaker_column or "speaker"), *SPEAKER_COLUMNS)
        words = (column_key(self.words_column or "word"), *WORDS_COLUMNS)
        return SpeechReader(
            self.features, self.reading, speaker_column, words_column, speakers, words
        )

    def read(self, source: str) -> Speech:
        """Read data to evaluate on: its test split, where it has several."""
        return self.decode(choose_split(self.find(source), "test", source))

    def find(self, source: str) -> Splits:
        """List a source's splits, without decoding anything."""
        if is_features(source):
            rows = partial(feature_rows, source, self.features)
            return {"train": self.reading.once(("features", source), rows)}
        words = (self.words_column,) if self.words_column else self.default_words_columns
        target = Target(
            "speaker",
            "--speaker-column",
            self.default_speaker_columns,
            self.speaker_column,
            also=words,
        )
        return read_source(source, AUDIO, self.reading, target)

    def decode(self, rows: Sequence[Row]) -> Speech:
        """Decode recordings as log-mels, or find them in the cache."""
        key = "speech", self.features, id(rows)  # which stays theirs while they are held beside it
        return self.reading.once(key, lambda: (rows, self._decode(rows)))[1]

    def _decode(self, rows: Sequence[Row]) -> Speech:
        columns = columns_of(rows)
        words = choose_column(
            columns, "--words-column", self.words_column, self.default_words_columns
        )
        is_made = rows[0].file.stamp.startswith(FEATURES_STAMP)
        decode = decode_features if is_made else partial(log_mels, self.features)
        settings = f"speech 2 {self.features}"
        rows, arrays = decode_usable(rows, lambda row: row.file, decode, settings, self.reading)
        speakers = row_names(
            rows,
            self.speaker_column,
            self.reading,
            self.default_speaker_columns,
            "--speaker-column",
        )
        return Speech(
            Recording(
                row.file.name,
                speakers[index],
                row.columns.get(words, "") if words else "",
                arrays,
                index,
                None if is_made else row.file,
                row.group,
            )
            for index, row in enumerate(rows)
        )


def find_speech(config: Config, reader: SpeechReader) -> Splits:
    """List the splits that the settings name, once for a whole run."""
    key = "splits", config.data_sources, config.val_data, config.test_data, config.val_fraction
    return reader.reading.once(key, lambda: read_splits(config, reader.find, generated_rows))


def load_speech(config: Config, reader: SpeechReader) -> DataSplits[Speech]:
    """Return the training, validation and test recordings that the settings ask for."""

    def hold_out_recordings(speech: Speech) -> tuple[list[int], list[int]]:
        speakers = [recording.speaker for recording in speech]
        return hold_out(speakers, config.val_fraction, config.seed_of_split)

    def describe(speech: Speech, is_demo: bool) -> Listing:
        return speech.listing(reader.features, " of generated speech" if is_demo else "")

    return load_splits(
        config,
        find_speech(config, reader),
        reader.reading,
        decode=lambda rows, _: reader.decode(rows),
        hold_out=hold_out_recordings,
        take=Speech.take,
        describe=describe,
    )
