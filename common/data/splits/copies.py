"""Finding the copies and near-copies among examples, which would flatter any figure.

No fixed likeness will do: in one set all spectra correlate at 0.99, and in another two encodings of
one picture do. A near-copy is told by the gap between it and the next neighbours, where the spacing
of those makes such a gap implausible (the ratios of Facco et al. 2017, and their dimension by
Levina and Bickel 2004).
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import scipy

SKETCH_VALUES = 256
SKETCH_COLUMNS = 8
SKETCH_SIDE = 12
SKETCH_NORM = 1000
"""Sketches are whole numbers, so their float32 products are exact, and alike on any machine."""
NEIGHBOURS = 40
MAX_COPIES = 24
MIN_BEYOND = 5
GAP, CHANCE = 0.5, 1e-4
"""The farthest copy is at most `GAP` as far as the next, and so wide a gap is this rare."""
FARTHEST = 0.3
"""As a fraction of the median distance between two examples."""
WHOLE_CLASS = 0.75
"""A cluster that holds this much of its class is what the class looks like, and not copies."""
COMPARISON_BATCH_SIZE = 4096
PARTITIONS = 2


def sketches_of(examples: Iterable[np.ndarray]) -> np.ndarray:
    """Shrink (time, columns) or (height, width, 3) arrays, without their level and scale."""
    return np.stack([_sketch(values) for values in examples])


def _sketch(values: np.ndarray) -> np.ndarray:
    values = values[:, None] if values.ndim == 1 else values
    columns = min(values.shape[1], SKETCH_COLUMNS)
    shape = (SKETCH_SIDE,) * 2 if values.ndim == 3 else (SKETCH_VALUES // columns, columns)
    for axis, bins in enumerate(shape):
        edges = np.arange(bins + 1) * values.shape[axis] // bins
        sums = np.add.reduceat(values, edges[:-1], axis, np.float64).swapaxes(axis, -1)
        values = (sums / np.diff(edges).clip(min=1)).swapaxes(axis, -1)
    values = np.nan_to_num(values).reshape(-1, values.shape[-1])
    centred = (values - values.mean(0)).ravel()
    return np.round(SKETCH_NORM * centred / (np.linalg.norm(centred) + 1e-12)).astype(np.float32)


def find_families(
    digests: Sequence[str], sketches: np.ndarray | None = None, labels: Sequence[Hashable] = ()
) -> np.ndarray:
    """Return for each example the first one that it is a copy or near-copy of, or else itself."""
    first = first_alike(digests)
    distinct = np.unique(first)
    links = [np.stack([np.arange(len(first)), first])]
    if sketches is not None:
        distinct = distinct[sketches[distinct].any(1)]  # a flat example has no shape to compare
        classes = first_alike([label or i for i, label in enumerate(labels or [0] * len(first))])
        links += [distinct[pair] for pair in _near_pairs(sketches[distinct], classes[distinct])]
    return connected(np.concatenate(links, axis=1), len(first))


def first_alike(values: Iterable[Hashable]) -> np.ndarray:
    """Return for each value the place where it first occurs."""
    places: dict[Hashable, int] = {}
    return np.array([places.setdefault(value, i) for i, value in enumerate(values)], np.int64)


def united(*partitions: np.ndarray) -> np.ndarray:
    """Join what any of several results of `first_alike` or `find_families` joins."""
    indices = np.arange(len(partitions[0]))
    return connected(
        np.concatenate([np.stack([indices, one]) for one in partitions], axis=1), len(indices)
    )


def connected(links: np.ndarray, count: int) -> np.ndarray:
    """Return for each of `count` rows the first that the (2, pairs) links connect it to."""
    graph = scipy.sparse.coo_array(
        (np.ones(links.shape[1], bool), tuple(links)), shape=(count, count)
    )
    return first_alike(scipy.sparse.csgraph.connected_components(graph, directed=False)[1].tolist())


def _near_pairs(sketches: np.ndarray, classes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield (2, pairs) rows of which each takes the other for a near-copy."""
    sizes = np.bincount(classes)[classes]
    for turn in range(1 if len(sketches) <= COMPARISON_BATCH_SIZE else PARTITIONS):
        for rows in halved(sketches, np.arange(len(sketches)), np.random.default_rng(turn)):
            if len(rows) > MIN_BEYOND + 1:
                takes = _takes_for_copy(sketches[rows], classes[rows], sizes[rows])
                yield rows[np.stack(np.nonzero(takes & takes.T))]


def halved(
    sketches: np.ndarray,
    rows: np.ndarray,
    rng: np.random.Generator,
    limit: int = COMPARISON_BATCH_SIZE,
) -> Iterator[np.ndarray]:
    """Halve along random directions, which seldom parts close examples, until few are left."""
    if len(rows) <= limit:
        yield rows
        return
    one, other = sketches[rng.choice(rows, 2, replace=False)]
    order = np.argsort(sketches[rows] @ (one - other), kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from halved(sketches, half, rng, limit)


def _takes_for_copy(sketches: np.ndarray, classes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return (examples, examples): whether the second is before a gap in the first's neighbours."""
    count = len(sketches)
    norms = np.square(sketches).sum(1)
    squares = norms[:, None] + norms - 2 * sketches @ sketches.T + 1
    typical = np.sqrt(np.median(squares[:: 1 + count // 64]))
    np.fill_diagonal(squares, np.inf)
    depth = min(NEIGHBOURS, count - 1)
    nearest = np.argpartition(squares, depth - 1, axis=1)[:, :depth]
    nearest = np.take_along_axis(nearest, np.take_along_axis(squares, nearest, 1).argsort(1), 1)
    logs = 0.5 * np.log(np.take_along_axis(squares, nearest, 1), dtype=np.float64)
    is_close = logs < np.log(FARTHEST * typical)
    copies = copies_before_gap(logs, is_close, classes[nearest] == classes[:, None], sizes)
    takes = np.zeros((count, count), bool)
    np.put_along_axis(takes, nearest, np.arange(depth) < copies[:, None], 1)
    return takes


def copies_before_gap(
    logs: np.ndarray,
    is_close: np.ndarray,
    is_same_class: np.ndarray,
    class_sizes: np.ndarray,
    chance: float = CHANCE,
) -> np.ndarray:
    """Return how many of each example's nearest neighbours lie before an implausible gap.

    The first three arguments are (examples, neighbours), the nearest first. `logs` are the logs of
    the distances. So wide a gap must have less than this `chance`.
    """
    of_own_class = 1 + is_same_class.cumsum(1)
    copies = np.zeros(len(logs), int)
    for inner in range(1, min(MAX_COPIES, logs.shape[1] - MIN_BEYOND) + 1):
        log_ratio = logs[:, inner - 1] - logs[:, inner]
        dimension = 1 / (logs[:, -1:] - logs[:, inner:]).mean(1).clip(min=1e-3)
        is_gap = (log_ratio < np.log(GAP)) & (inner * dimension * log_ratio < np.log(chance))
        is_class = (class_sizes > 1) & (of_own_class[:, inner - 1] >= WHOLE_CLASS * class_sizes)
        copies[is_gap & is_close[:, inner - 1] & ~is_class] = inner
    return copies
