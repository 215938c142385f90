"""Names of tables and splits that the captioner's own reader had."""

from common.data.rows import SPLITS

TABLES = (".csv", ".tsv", ".jsonl")


CLOTHO_SPLITS = SPLITS | {"development": "train", "evaluation": "test"}
