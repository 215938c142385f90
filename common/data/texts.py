"""Texts to train a language model on: the lines of a file, or a column of a table."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from common.core.cache_folder import digest_of
from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.files.listing import File, local_file, opened_if_gzipped
from common.data.load import DataSplits, load_splits
from common.data.reading import Listing, Reading, ReadingFlags, training_reading
from common.data.sources.opening import existing_path
from common.data.sources.rows_by_split import choose_column, read_splits
from common.data.splits.holding_out import hold_out
from common.data.tables.dialect import decode, decode_text
from common.data.tables.formats import read_any_table
from common.settings.config import Config

TEXT_COLUMNS = ("text", "content", "sentence", "document")
TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


@dataclass(frozen=True)
class TextSplits(DataSplits[list[str]]):
    """Training, validation and test texts."""

    def fingerprint(self) -> dict[str, str]:
        """Return the digests by which a resume on other texts is refused."""
        return {"training": digest_of(self.train), "validation": digest_of(self.val)}


def read_texts(source: str, reading: Reading) -> list[str]:
    """Read the texts that are not empty. `--label-column` names a table's column."""
    path = existing_path(source, reading)
    if path.is_dir():
        raise UserError(f"{source} is a folder. Give a .txt with an example a line, or a table.")
    file = opened_if_gzipped(local_file(path, path.name, reading.results))
    if file.suffix in TABLES:
        reading.report.used |= {"encoding", "delimiter", "label_column"}
        rows = read_any_table(file, _table_options(file, reading.options), lambda _: False).rows
        columns = list(dict.fromkeys(column for row in rows for column in row))
        column = choose_column(
            columns, "--label-column", reading.options.label_column, TEXT_COLUMNS
        )
        if rows and column is None:
            raise UserError(
                f"{source} has no column named text, only {first_few(columns, 10)}. Name the one "
                "to train on with --label-column."
            )
        texts = [row.get(column or "", "") for row in rows]
    else:
        texts = decode_text(file.content(), file.where, reading).splitlines()
    if not (texts := [text.strip() for text in texts if text.strip()]):
        raise UserError(f"{source} holds no text.")
    return texts


def _table_options(file: File, options: ReadingFlags) -> ReadingFlags:
    """Keep a table of one column from being split at its sentences' own spaces or semicolons."""
    if options.delimiter or file.suffix not in (".csv", ".tsv"):
        return options
    text, _ = decode(file.content(), file.where, options.encoding)
    header = column_key(text.lstrip().partition("\n")[0].strip().strip('"'))
    if header not in (*TEXT_COLUMNS, column_key(options.label_column or "text")):
        return options
    return replace(options, delimiter="," if file.suffix == ".csv" else "\t")


def load_texts(config: Config, demo: Callable[[], list[str]]) -> TextSplits:
    """Return the training, validation and test texts that the settings ask for."""
    reading = training_reading(config)
    splits = load_splits(
        config,
        read_splits(config, lambda source: {"train": read_texts(source, reading)}, demo),
        reading,
        decode=lambda texts, _: texts,
        hold_out=lambda texts: hold_out(
            [0] * len(texts), config.val_fraction, config.seed_of_split
        ),
        take=lambda texts, indices: [texts[index] for index in indices],
        describe=lambda texts, _: Listing(f"{len(texts):,} texts", [t[:40] for t in texts], texts),
    )
    return TextSplits(splits.train, splits.val, splits.test, splits.reading)
