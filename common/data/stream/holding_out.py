"""Validation data that lies in few blocks, so that a validation need not fetch all the data."""

from collections.abc import Iterable, Sequence

import numpy as np

from common.core.console import notice
from common.core.randomness import generator
from common.data.stream.examples import StreamedExamples, spread_blocks

MOST_HELD_OUT = 10_000
MOST_BLOCKS_SHARE, FEWEST_BLOCKS, MOST_BLOCKS = 8, 32, 512


def in_few_blocks(
    examples: StreamedExamples,
    sides: tuple[list[int], list[int]],
    labels: Sequence[Iterable[str]],
    has_groups: bool,
    seed: int,
) -> tuple[list[int], list[int]]:
    """Turn the usual indices for training and for validation into ones that suit a stream."""
    kept, held = sides
    trained, validated = (_labels_of(side, labels) for side in sides)
    if has_groups or (validated and not trained & validated):
        return kept, _thinned(examples, np.array(held))

    blocks = examples.blocks
    block_count = len(np.unique(blocks))
    count = round(min(len(held), MOST_HELD_OUT) * block_count / len(blocks))
    if block_count < 2:
        return sides
    turn = generator(seed, "held blocks").random()
    chosen = spread_blocks(examples.files.shards, blocks, min(max(count, 1), block_count - 1), turn)
    is_held = np.isin(blocks, chosen)
    if labels:  # a class that lies in those blocks alone must be trained on
        trained = _labels_of(np.flatnonzero(~is_held).tolist(), labels)
        for at in np.flatnonzero(is_held).tolist():
            is_held[at] = set(labels[at]) - {""} <= trained
    return np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()


def _labels_of(indices: Sequence[int], labels: Sequence[Iterable[str]]) -> set[str]:
    return {name for at in indices for name in labels[at]} - {""} if labels else set()


def _thinned(examples: StreamedExamples, held: np.ndarray) -> list[int]:
    """Of whole classes or groups, keep what lies in the blocks that hold most of them."""
    most = np.clip(len(np.unique(examples.blocks)) // MOST_BLOCKS_SHARE, FEWEST_BLOCKS, MOST_BLOCKS)
    blocks, counts = np.unique(examples.blocks[held], return_counts=True)
    richest = np.argsort(-counts, kind="stable")[:most]
    richest = richest[: 1 + counts[richest].cumsum().searchsorted(MOST_HELD_OUT)]
    taken = held[np.isin(examples.blocks[held], blocks[richest])]
    if len(taken) < len(held):
        notice(
            f"Of the {len(held):,} examples that are held out, {len(taken):,} lie close enough "
            "together to be validated on. The others are not used."
        )
    return taken.tolist()
