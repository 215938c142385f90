"""Recordings with their speakers, as log-mel spectrograms."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from common.audio.f0 import RATE
from common.audio.files import AUDIO, decode_audio, log_mels
from common.audio.spectrogram import LogMel
from common.core.config import Config
from common.data.cache import decode_usable
from common.data.cache_folder import digest_of
from common.data.decoded import Decoded, extent_of
from common.data.files import File
from common.data.intake import or_default
from common.data.loading import DataSplits, load_splits
from common.data.overview import describe_range
from common.data.reading import Listing, Reading
from common.data.rows import Row, Splits
from common.data.sources import choose_column, choose_split, columns_of, read_source, read_splits
from common.data.splits import hold_out
from common.data.stream.examples import StreamedExamples, streamed
from common.data.tables import column_key
from common.data.targets import Target
from common.methods.vae.adain_features import (
    FEATURES_STAMP,
    decode_features,
    feature_rows,
    is_features,
)
from common.methods.vae.demo import generated_rows

SPEAKER_COLUMNS = ("speaker", "speaker_id", "speaker_name", "spk", "spk_id", "client_id")
MOST_FETCHED = 200
WORDS_COLUMNS = ("word", "words", "keyword", "command", "digit")


@dataclass(frozen=True)
class Recording:
    name: str
    speaker: str
    """Empty where it is not known."""
    words: str
    """A label for what is said, or empty."""
    _arrays: Decoded
    _index: int
    _file: File | None = None

    @property
    def has_sound(self) -> bool:
        """Whether there is a recording behind the features."""
        return self._file is not None

    def wave(self, sample_rate: int = RATE) -> np.ndarray:
        """Decode the file again."""
        assert self._file
        return decode_audio(self._file.content(), sample_rate)

    @property
    def mels(self) -> np.ndarray:
        """(frames, mels) in half precision, mapped from the cache."""
        return self._arrays[self._index]

    @property
    def frames(self) -> int:
        """It is known without reading the mels, and for a stream is an estimate."""
        return extent_of(self._arrays, self._index)[0]

    @property
    def digest(self) -> str:
        return self._arrays.digests[self._index]


class Speech(list[Recording]):
    """A list of recordings."""

    @cached_property
    def voices(self) -> list[list[int]]:
        """Which recordings share a speaker. One whose speaker is unknown stands alone."""
        found: dict[str | int, list[int]] = {}
        for index, recording in enumerate(self):
            found.setdefault(recording.speaker or index, []).append(index)
        return list(found.values())

    @cached_property
    def streamed(self) -> StreamedExamples | None:
        return streamed(self[0]._arrays, (own._index for own in self)) if self else None

    def sample(self, most: int) -> list[Recording]:
        """Return evenly spaced recordings, for statistics that need not read a whole corpus."""
        if self.streamed:
            return [self[at] for at in self.streamed.sample(min(most, MOST_FETCHED))]
        return self[:: -(-len(self) // most)]

    def fingerprint(self) -> str:
        digests = [recording.digest for recording in self]
        return f"{len(self)} recordings, {digest_of(digests, self.voices)}"

    def listing(self, features: LogMel, source: str) -> Listing:
        def sizes() -> list[str]:
            return [
                describe_range(
                    "duration", [r.frames / features.frames_per_second for r in self], " s"
                )
            ]

        names, digests = [r.name for r in self], [r.digest for r in self]
        return Listing(
            self.describe(features) + source, names, digests, [(r.speaker,) for r in self], sizes
        )

    def describe(self, features: LogMel) -> str:
        minutes = sum(r.frames for r in self) / features.frames_per_second / 60
        speakers = Counter(recording.speaker for recording in self)
        unknown = speakers.pop("", 0)
        rest = f" ({unknown:,} of unknown speakers)" if unknown else ""
        length = f"about {minutes:.0f} min" if self.streamed else f"{minutes:.1f} min"
        return f"{len(self):,} recordings{rest}, {len(speakers):,} speakers, {length}"


@dataclass(frozen=True)
class SpeechReader:
    """Finds recordings, and decodes them into log-mels."""

    features: LogMel
    speaker_column: str | None = None
    words_column: str | None = None
    usual_speaker_columns: Sequence[str] = SPEAKER_COLUMNS
    usual_words_columns: Sequence[str] = WORDS_COLUMNS
    reading: Reading | None = None

    def for_other_data(
        self, speaker_column: str | None, words_column: str | None
    ) -> "SpeechReader":
        """Return a reader that prefers this one's columns, but does not need them."""
        speaker_column = speaker_column or or_default(self.reading).options.label_column
        speakers = (column_key(self.speaker_column or "speaker"), *SPEAKER_COLUMNS)
        words = (column_key(self.words_column or "word"), *WORDS_COLUMNS)
        return SpeechReader(
            self.features, speaker_column, words_column, speakers, words, self.reading
        )

    def read(self, source: str) -> Speech:
        """Read data to evaluate on: its test split, where it has several."""
        return self.decode(choose_split(self.find(source), "test", source))

    def find(self, source: str) -> Splits:
        if is_features(source):
            return {"train": feature_rows(source, self.features)}
        words = (self.words_column,) if self.words_column else self.usual_words_columns
        target = Target(
            "speaker",
            "--speaker-column",
            self.usual_speaker_columns,
            self.speaker_column,
            also=words,
        )
        return read_source(source, AUDIO, self.reading, target)

    def decode(self, rows: Sequence[Row]) -> Speech:
        columns = columns_of(rows)
        speaker = choose_column(
            columns, "--speaker-column", self.speaker_column, self.usual_speaker_columns
        )
        words = choose_column(
            columns, "--words-column", self.words_column, self.usual_words_columns
        )
        is_made = rows[0].file.stamp.startswith(FEATURES_STAMP)
        decode = decode_features if is_made else partial(log_mels, self.features)
        settings = f"speech 1 {self.features}"
        rows, arrays = decode_usable(rows, lambda row: row.file, decode, settings, self.reading)
        return Speech(
            Recording(
                row.file.name,
                unicodedata.normalize("NFC", row.columns.get(speaker or " ", row.folder)),
                row.columns.get(words, "") if words else "",
                arrays,
                index,
                None if is_made else row.file,
            )
            for index, row in enumerate(rows)
        )


def load_speech(config: Config, reader: SpeechReader) -> DataSplits[Speech]:
    """Return the training, validation and test recordings that the settings ask for."""

    def hold_out_recordings(speech: Speech) -> tuple[list[int], list[int]]:
        speakers = [recording.speaker for recording in speech]
        return hold_out(speakers, config.val_fraction, config.seed_of_split)

    def describe(speech: Speech, is_demo: bool) -> Listing:
        return speech.listing(reader.features, " of generated speech" if is_demo else "")

    return load_splits(
        config,
        read_splits(config, reader.find, generated_rows),
        reader.reading,
        decode=lambda rows, _: reader.decode(rows),
        hold_out=hold_out_recordings,
        take=lambda speech, indices: Speech(speech[index] for index in indices),
        describe=describe,
    )
