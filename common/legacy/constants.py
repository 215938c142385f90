"""Constants of release 0.2 that nothing of ours reads any more."""

from common.data.rows import SPLITS

TABLES = (".csv", ".tsv", ".jsonl")
NOTE_WIDTH = 480
CLOTHO_SPLITS = SPLITS | {"development": "train", "evaluation": "test"}
