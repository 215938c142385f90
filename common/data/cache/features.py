"""What a frozen encoder makes of each example, kept on disk for every run and process.

On a CPU, and with `--exact`, an example's features do not depend on the examples beside it. So a
cache that was lost, or filled bit by bit, has the same bits as one that was filled at once.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from common.core.batches import Examples, batches_by_size, chunks
from common.core.devices import batch_factor, mixed_precision, rounding
from common.core.evaluation import Evaluator
from common.core.memory import Halving
from common.core.progress import progress
from common.core.randomness import generator
from common.data.cache.arrays import computed_arrays, stored_tables
from common.data.cache.arrow_files import Arrays

EXAMPLES_AT_ONCE, VALUES_AT_ONCE = 64, 1 << 21
IMAGES_AT_ONCE = 4
FEWEST_IN_A_FILE, MOST_FILES = 64, 64
"""An interrupted fill keeps its finished files, and each open file takes a descriptor."""


def digest_of_weights(tensors: Iterable[Tensor]) -> str:
    digest = sha256()
    for tensor in tensors:
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class FeatureCache:
    """An array of features for each example, once `fill` has been called."""

    def __init__(
        self,
        encoder: nn.Module,
        settings: str,
        digests: Sequence[str],
        sizes: Sequence[int],
        encode: Callable[[list[int], torch.device], Iterable[Tensor]],
        dtype: torch.dtype | None = None,
        at_once: int | None = 1,
    ) -> None:
        """`encode` gives the features of some examples, whose inputs have `sizes` values each.

        `settings` must name all that it depends on, besides the encoder's weights and the digests.
        The features are stored as `dtype`, by default that of the weights. A batch's shape changes
        its rounding, so a CPU's always has `at_once` examples. None says that any batch will do.
        """
        self.dtype = dtype or torch.get_default_dtype()
        self.encoder, self.settings, self.encode = encoder, settings, encode
        self.digests, self.sizes, self.at_once = digests, sizes, at_once
        self._tables: list[Arrays] = []
        self._places = np.zeros((0, 2), np.int64)
        """Each example's table, and its row there."""
        self._halving = Halving()

    def __getstate__(self) -> dict[str, object]:
        """Leave the encoder behind: a spawned loader worker only reads."""
        return vars(self) | {"encoder": None, "encode": None}

    @property
    def is_filled(self) -> bool:
        return bool(self._tables)

    def __getitem__(self, index: int) -> np.ndarray:
        table, row = self._places[index].tolist()
        return self._tables[table][row]

    def stacked(self, indices: Iterable[int]) -> Tensor:
        return torch.from_numpy(np.stack([self[index] for index in indices]))

    def fill(self, evaluator: Evaluator) -> None:
        fill_caches([self], evaluator)

    def _lacking(self, held: Iterable[Iterable[str]]) -> list[list[int]]:
        """Return the examples that no table has, in runs that each make a new table."""
        known = {digest for own in held for digest in own}
        rows = list({d: at for at, d in enumerate(self.digests) if d not in known}.values())
        size = FEWEST_IN_A_FILE * max(1, -(-len(rows) // (FEWEST_IN_A_FILE * MOST_FILES)))
        return [rows[run.start : run.stop] for run in chunks(len(rows), size)]

    def _table(
        self, identity: str, rows: list[int], device: torch.device, tell: Callable[[int], None]
    ) -> Arrays:
        digests = [self.digests[row] for row in rows]
        return computed_arrays(identity, digests, lambda: self.encoded(rows, device, tell))

    def _open(self, identity: str, device: torch.device) -> None:
        """Open the tables. A machine with a cache of its own encodes what the others have."""
        encoded = partial(self._table, identity, device=device, tell=lambda _: None)
        row_of = {digest: row for row, digest in enumerate(self.digests)}

        def remade(digests: list[str]) -> Arrays | None:
            return encoded([row_of[d] for d in digests]) if row_of.keys() >= {*digests} else None

        stored = stored_tables(identity, row_of)
        self._tables = [Arrays(path, partial(remade, own)) for path, own in stored.items()]
        self._tables += map(encoded, self._lacking(stored.values()))
        places = {
            digest: (number, row)
            for number, own in enumerate(self._tables)
            for row, digest in enumerate(own.digests)
        }
        self._places = np.array([places[digest] for digest in self.digests])

    def encoded(
        self, rows: list[int], device: torch.device, tell: Callable[[int], None]
    ) -> list[np.ndarray]:
        """Return features without storing them. `tell` hears how many more are done."""
        precision = mixed_precision(device)

        def encode(some: list[int]) -> dict[int, np.ndarray]:
            with torch.no_grad(), torch.autocast(device.type, precision, enabled=bool(precision)):
                features = self.encode(some, device)
            arrays = (own.cpu().to(self.dtype).numpy() for own in features)
            return dict(zip(some, arrays, strict=True))

        found: dict[int, np.ndarray] = {}
        for batch in self._batches(rows, device):
            for part in self._halving.apply(encode, batch):
                found |= part
            tell(len(set(batch)))
        return [found[row] for row in rows]

    def _batches(self, rows: list[int], device: torch.device) -> list[list[int]]:
        if self.at_once and (device.type == "cpu" or torch.are_deterministic_algorithms_enabled()):
            runs = (rows[run.start : run.stop] for run in chunks(len(rows), self.at_once))
            return [np.resize(run, self.at_once).tolist() for run in runs]  # filled with repeats
        sizes, factor = [self.sizes[row] for row in rows], batch_factor(device)
        batches = batches_by_size(sizes, factor * EXAMPLES_AT_ONCE, factor * VALUES_AT_ONCE)
        return [[rows[at] for at in batch] for batch in batches]


def fill_caches(caches: Sequence[FeatureCache], evaluator: Evaluator) -> None:
    """Encode what one encoder's caches lack, with its weights as they are. Processes share that."""
    device, weights = evaluator.device, digest_of_weights(caches[0].encoder.state_dict().values())
    identities = [repr([2, cache.settings, weights, rounding(device)]) for cache in caches]

    def list_jobs() -> list[tuple[int, list[int]]]:
        held = map(stored_tables, identities, (cache.digests for cache in caches))
        runs = (cache._lacking(own.values()) for cache, own in zip(caches, held, strict=True))
        return [(number, rows) for number, own in enumerate(runs) for rows in own]

    jobs, done = evaluator.once(list_jobs), 0
    total = sum(len(rows) for _, rows in jobs)

    def tell(count: int) -> None:
        nonlocal done
        done = min(total, done + count * evaluator.process_count)
        show(done, "")

    def work(job: tuple[int, list[int]]) -> None:
        caches[job[0]]._table(identities[job[0]], job[1], device, tell)

    # One long recording may take longer than the watchdog waits, and one layer does not.
    with register_module_forward_hook(lambda *_: evaluator.beat()):
        with progress("Encoding", total, transient=True) as show:
            for turn in chunks(len(jobs), evaluator.process_count):  # a signal waits for one
                evaluator.each(work, jobs[turn.start : turn.stop])
        for cache, identity in zip(caches, identities, strict=True):
            cache._open(identity, device)


class CachedViews:
    """The switch between encoding each batch, and reading a frozen encoder's cached features.

    Features are cached where they cannot change: the encoder is frozen, and an example has only
    fixed views. A stream is not cached, since that would read it all before the first step.
    """

    def __init__(
        self,
        cache_of_view: Callable[[int], FeatureCache],
        *,
        is_frozen: bool,
        is_augmented: bool,
        is_streamed: bool,
        views: int = 1,
    ) -> None:
        is_fixed = is_frozen and not (is_augmented or is_streamed)
        self.caches = [cache_of_view(view) for view in range(views)] if is_fixed else []

    @property
    def is_filled(self) -> bool:
        return bool(self.caches) and self.caches[-1].is_filled

    @property
    def prepare(self) -> Callable[[Evaluator], None] | None:
        """A task's `prepare`, if there is anything to cache."""
        return partial(fill_caches, self.caches) if self.caches else None

    def draw(self, index: int, rng: np.random.Generator) -> np.ndarray:
        """Return the features of one of an example's views."""
        return self.caches[rng.integers(len(self.caches))][index]

    def batch(self, examples: Examples) -> Tensor:
        if len(self.caches) == 1:
            return self.caches[0].stacked(examples.indices)
        views = map(self.draw, examples.indices, examples.generators())
        return torch.from_numpy(np.stack(list(views)))


def view_generators(digests: Sequence[str], view: int) -> list[np.random.Generator] | None:
    """Return a generator for each example's view, or None for view 0, which is the plain one.

    They follow the example's content and not the seed, so that all runs share the features.
    """
    return [generator(0, f"view of {digest}", view) for digest in digests] if view else None
