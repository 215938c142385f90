"""What a frozen encoder makes of each example, kept on disk for every run and process.

On a CPU, and with `--exact`, an example's features do not depend on the examples beside it. So a
cache that was lost, or filled bit by bit, has the same bits as one that was filled at once.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from common.core.batches import Examples, batches_by_size, chunks
from common.core.cache_folder import cache_folder, digest_of, locked, use
from common.core.devices import (
    Halving,
    batch_factor,
    full_precision,
    mixed_precision,
    rounding,
    solving_device,
)
from common.core.environment import own_share_first, rank_and_count
from common.core.evaluation import Evaluator, evaluating
from common.core.prefetching import Prefetcher, Rows, may_defer
from common.core.progress import progress
from common.core.randomness import generator
from common.core.storage import remove_partials
from common.data.cache.arrow_files import Arrays, digests_in, is_intact, writing_table
from common.data.cache.files import FILE_BATCH_SIZE

# Keeping arrays that were computed from decoded files.


def computed_arrays(
    identity: str, digests: Sequence[str], compute: Callable[[], Sequence[np.ndarray]]
) -> Arrays:
    """Return an array for each digest from the cache, where `compute` puts them the first time.

    `identity` must name all else that they depend on.
    """
    name = f"{digest_of(identity)}-{digest_of(*digests)}"
    path = use(cache_folder() / "features" / f"{name}.arrow")
    if not is_intact(path):
        with locked(path):
            if not is_intact(path):  # unless another command made it while we waited
                remove_partials(path.parent, path.name)
                arrays = compute()
                with writing_table(path, arrays[0]) as append:
                    for run in chunks(len(arrays), 16 * FILE_BATCH_SIZE):
                        append(arrays[run.start : run.stop], digests[run.start : run.stop])
    return Arrays(path, lambda: computed_arrays(identity, digests, compute))


def stored_tables(identity: str, digests: Collection[str]) -> dict[Path, list[str]]:
    """Find whole tables of `computed_arrays` with some of `digests`. Return all that each has."""
    wanted = set(digests)
    found = {}
    for path in sorted((cache_folder() / "features").glob(f"{digest_of(identity)}-*.arrow")):
        with suppress(OSError, ValueError, KeyError, pa.ArrowException):  # damaged, or just pruned
            table_digests = digests_in(path)
            if not wanted.isdisjoint(table_digests) and is_intact(use(path)):
                found[path] = table_digests
                wanted.difference_update(table_digests)
    return found


# What a frozen encoder makes of each example, kept on disk for every run and process.

EXAMPLE_BATCH_SIZE = 64
VALUE_BATCH_SIZE = 1 << 21
UNCACHED_BATCH_SIZE = 256
UNCACHED_VALUE_BATCH_SIZE = 1 << 17
BATCHES_IN_A_TURN = 4
TENSORS_IN_A_COPY = 64
MIN_IN_A_FILE, MAX_FILES = 64, 64
"""An interrupted fill keeps its finished files, and each open file takes a descriptor."""

Generators = Sequence[np.random.Generator] | None
"""One for each example that is to be augmented, and None for plain examples."""
Encode = Callable[[list[int]], list[np.ndarray]]
"""Rows of the examples -> their features."""
Result = TypeVar("Result")


def digest_of_weights(tensors: Iterable[Tensor]) -> str:
    """Return a digest of these tensors' bits."""
    digest = sha256()
    as_bytes = [tensor.flatten().contiguous().view(torch.uint8) for tensor in tensors]
    for run in chunks(len(as_bytes), TENSORS_IN_A_COPY):
        parts = as_bytes[run.start : run.stop]
        if all(part.device == parts[0].device and not part.is_cpu for part in parts):
            parts = [torch.cat(parts)]  # for one wait in place of many
        for part in parts:
            digest.update(part.cpu().numpy().data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class FrozenEncoder:
    """A network whose weights stand still, and how examples go through it."""

    module: nn.Module
    key: str
    """Names all that the features depend on, besides the weights and the examples."""
    encode: Callable[[Any], Iterable[Tensor]]
    """What `load` gives, on the device, or without it the examples -> each example's features."""
    load: Callable[[Any, Generators, bool], Any] | None = None
    """(examples, the generators of an augmented view, `may_defer`) -> a batch's CPU tensors."""
    augmentation_key: str = ""
    """Names all that an augmented view depends on."""
    batch_size: int | None = 1
    """A batch's shape changes its rounding, so a CPU's always has this size. None takes any."""
    dtype: torch.dtype | None = None
    """What the features are stored as. By default, as the weights are."""
    is_cached: bool = True
    """Whether features go to the disk. Some are quicker to compute again."""
    parts: Sequence["FrozenEncoder"] = ()
    """Encoders whose features, side by side, are this one's. Each has a cache of its own."""


class FrozenFeatures:
    """A frozen encoder's features of some examples, and of so many augmented views of each.

    It keeps them in the cache, shares the encoding out over the processes, and shows the progress.
    """

    def __init__(self, encoder: FrozenEncoder, examples: Any, views: int = 0) -> None:
        self._parts = [
            [_ViewCache(part, examples, view) for view in range(1 + views)]
            for part in encoder.parts or [encoder]
        ]
        self._view_count = 1 + views

    @property
    def is_filled(self) -> bool:
        return self._parts[-1][-1].is_filled

    def fill(self, evaluator: Evaluator) -> None:
        """Encode what the cache lacks, with the weights as they are. Every process calls this."""
        for views in self._parts:
            _fill(views, evaluator)

    def __getitem__(self, index: int) -> np.ndarray:
        return self._of_view(index, 0)

    def _of_view(self, index: int, view: int) -> np.ndarray:
        return _side_by_side([views[view][index] for views in self._parts])

    def stacked(self, indices: Iterable[int] | None = None, view: int = 0) -> Tensor:
        """Return the features of these examples, or of all. View 0 is the plain example."""
        indices = range(len(self._parts[0][0].digests)) if indices is None else indices
        return torch.from_numpy(np.stack([self._of_view(index, view) for index in indices]))

    def draw(self, index: int, rng: np.random.Generator) -> np.ndarray:
        """Return the features of one of an example's views."""
        return self._of_view(index, int(rng.integers(self._view_count)))

    def batch(self, examples: Examples) -> Tensor:
        """Return a micro-batch's features, each of a random view."""
        if self._view_count == 1:
            return self.stacked(examples.indices)
        views = map(self.draw, examples.indices, examples.generators())
        return torch.from_numpy(np.stack(list(views)))

    def gather(self, evaluator: Evaluator) -> Tensor:
        """Return each view's features in turn. All processes encode, and the main one gets them."""
        plain = self._parts[0][0]
        networks = nn.ModuleList(views[0].encoder.module for views in self._parts)
        with evaluating(networks.to(evaluator.device)):
            if not plain.encoder.is_cached:
                return plain.computed(evaluator)
            self.fill(evaluator)
        if not evaluator.is_main:
            return torch.empty(0)
        return torch.cat([self.stacked(view=view) for view in range(self._view_count)])

    def solve(self, evaluator: Evaluator, fit: Callable[[Tensor], Result]) -> Result:
        """Call `fit` with what `gather` gives, in the main process. All get its result."""
        features = self.gather(evaluator)
        device = solving_device(evaluator.device)

        def fit_in_full_precision() -> Result:
            with full_precision(device):
                return fit(features.to(device))

        return evaluator.once(fit_in_full_precision)

    @contextmanager
    def encoding(
        self, plan: Sequence[list[int]], device: torch.device, tell: Callable[[int], None]
    ) -> Iterator[Encode]:
        """Yield what encodes plain examples and stores nothing. `plan` says which are to come."""
        *others, last = (views[0] for views in self._parts)
        with ExitStack() as stack:
            encoders = [stack.enter_context(other.encoding(plan, device)) for other in others]
            encoders.append(stack.enter_context(last.encoding(plan, device, tell)))
            yield lambda rows: [
                _side_by_side(parts) for parts in zip(*(e(rows) for e in encoders), strict=True)
            ]


def _side_by_side(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class _ViewCache:
    """The features of one view of each example. View 0 is the plain example."""

    def __init__(self, encoder: FrozenEncoder, examples: Any, view: int) -> None:
        self.encoder = encoder
        self.examples = examples
        self.view = view
        self.key = repr([encoder.key, (view, encoder.augmentation_key) if view else None])
        self.digests = [example.cache_key for example in examples]
        self.sizes = [example.size for example in examples]
        self._tables: list[Arrays] = []
        self._places = np.zeros((0, 2), np.int64)
        """Each example's table, and its row there."""
        self._halving = Halving()

    def __getstate__(self) -> dict[str, object]:
        """Leave the encoder behind: a spawned loader worker only reads."""
        return vars(self) | {"encoder": None, "examples": None}

    @property
    def is_filled(self) -> bool:
        return bool(self._tables)

    def __getitem__(self, index: int) -> np.ndarray:
        table, row = self._places[index].tolist()
        return self._tables[table][row]

    @contextmanager
    def _loading(self, batches: Sequence[Rows], device: torch.device) -> Iterator[Any]:
        """Yield rows -> what the encoder takes, with these batches loaded ahead."""
        load = self.encoder.load
        if load is None:
            yield self.examples.take
            return

        def load_view(rows: Rows) -> Any:
            generators = None
            if self.view:  # by the example's content and not by the seed, so that all runs share it
                generators = [generator(0, f"view of {self.digests[i]}", self.view) for i in rows]
            return load(self.examples.take(rows), generators, may_defer(device))

        with Prefetcher(load_view, batches, device) as loaded:
            yield loaded

    def computed(self, evaluator: Evaluator) -> Tensor:
        """Encode all examples past the cache. The main process gets their features."""

        def encode(rows: list[int]) -> np.ndarray:
            features: Any = self.encoder.encode(loaded(rows))
            return features.cpu().numpy()

        batches = batches_by_size(self.sizes, UNCACHED_BATCH_SIZE, UNCACHED_VALUE_BATCH_SIZE)
        features = torch.empty(0)
        done = 0
        with (
            self._loading(evaluator.own_share(batches), evaluator.device) as loaded,
            progress("Encoding", len(self.sizes), transient=True) as show,
        ):
            for turn in chunks(len(batches), BATCHES_IN_A_TURN * evaluator.process_count):
                some = batches[turn.start : turn.stop]
                found = evaluator.each(partial(evaluator.halving.apply, encode), some)
                for rows, parts in zip(some, found, strict=True) if evaluator.is_main else ():
                    if not done:
                        features = torch.empty(len(self.sizes), parts[0].shape[1])
                    features[rows] = torch.from_numpy(np.concatenate(parts))
                    done += len(rows)
                show(done, "")
        return features

    def _lacking(self, held: Iterable[Iterable[str]], device: torch.device) -> list[list[int]]:
        """Return the examples that no table has, in runs that each make a new table."""
        known = {digest for table_digests in held for digest in table_digests}
        rows = list({d: i for i, d in enumerate(self.digests) if d not in known}.values())
        least = MIN_IN_A_FILE * math.isqrt(batch_factor(device))
        size = least * max(1, math.ceil(len(rows) / (least * MAX_FILES)))
        return [rows[run.start : run.stop] for run in chunks(len(rows), size)]

    def _table(self, identity: str, rows: list[int], encode: Encode) -> Arrays:
        digests = [self.digests[row] for row in rows]
        return computed_arrays(identity, digests, lambda: encode(rows))

    def _open(self, identity: str, device: torch.device) -> None:
        """Open the tables. A machine with a cache of its own encodes what the others have."""

        def encode(rows: list[int]) -> list[np.ndarray]:
            with self.encoding([rows], device) as encode_planned:
                return encode_planned(rows)

        encoded = partial(self._table, identity, encode=encode)
        row_of = {digest: row for row, digest in enumerate(self.digests)}

        def remade(digests: list[str]) -> Arrays | None:
            return encoded([row_of[d] for d in digests]) if row_of.keys() >= {*digests} else None

        stored = stored_tables(identity, row_of)
        self._tables = [
            Arrays(path, partial(remade, table_digests)) for path, table_digests in stored.items()
        ]
        self._tables += map(encoded, self._lacking(stored.values(), device))
        places = {
            digest: (number, row)
            for number, table in enumerate(self._tables)
            for row, digest in enumerate(table.digests)
        }
        self._places = np.array([places[digest] for digest in self.digests])

    @contextmanager
    def encoding(
        self,
        plan: Sequence[list[int]],
        device: torch.device,
        tell: Callable[[int], None] = lambda _: None,
    ) -> Iterator[Encode]:
        """Yield what encodes without storing. `tell` hears how many more are done."""
        precision = mixed_precision(device)
        dtype = self.encoder.dtype or torch.get_default_dtype()

        def encode_batch(rows: list[int]) -> dict[int, np.ndarray]:
            batch = loaded(rows)
            with torch.no_grad(), torch.autocast(device.type, precision, enabled=bool(precision)):
                features = self.encoder.encode(batch)
            if isinstance(features, Tensor):  # one copy, and one wait for the device
                features = features.cpu()
            arrays = (feature.cpu().to(dtype).numpy() for feature in features)
            return dict(zip(rows, arrays, strict=True))

        def encode(rows: list[int]) -> list[np.ndarray]:
            found: dict[int, np.ndarray] = {}
            for batch in self._batches(rows, device):
                for part in self._halving.apply(encode_batch, batch):
                    found |= part
                tell(len(set(batch)))
            return [found[row] for row in rows]

        batches = [batch for rows in plan for batch in self._batches(rows, device)]
        with self._loading(batches, device) as loaded:
            yield encode

    def _batches(self, rows: list[int], device: torch.device) -> list[list[int]]:
        size = self.encoder.batch_size
        if size and (device.type == "cpu" or torch.are_deterministic_algorithms_enabled()):
            runs = (rows[run.start : run.stop] for run in chunks(len(rows), size))
            return [np.resize(run, size).tolist() for run in runs]  # filled with repeats
        sizes = [self.sizes[row] for row in rows]
        factor = batch_factor(device)
        batches = batches_by_size(sizes, factor * EXAMPLE_BATCH_SIZE, factor * VALUE_BATCH_SIZE)
        return [[rows[i] for i in batch] for batch in batches]


def _fill(caches: Sequence[_ViewCache], evaluator: Evaluator) -> None:
    """Encode what one encoder's caches lack, with its weights as they are. Processes share that."""
    device = evaluator.device
    weights = digest_of_weights(caches[0].encoder.module.state_dict().values())
    identities = [repr([2, cache.key, weights, rounding(device)]) for cache in caches]

    def list_jobs() -> list[list[list[int]]]:
        held = map(stored_tables, identities, (cache.digests for cache in caches))
        return [
            cache._lacking(tables.values(), device)
            for cache, tables in zip(caches, held, strict=True)
        ]

    jobs_by_view = evaluator.once(list_jobs)
    done = 0
    total = sum(len(rows) for jobs in jobs_by_view for rows in jobs)

    def tell(count: int) -> None:
        nonlocal done
        done = min(total, done + count * rank_and_count()[1])
        show(done, "")

    def fill(cache: _ViewCache, identity: str, jobs: list[list[int]]) -> None:
        if evaluator.process_count == 1:  # as in `auto`, where only the cache joins the processes
            jobs = own_share_first(jobs)

        def work(rows: list[int]) -> None:
            cache._table(identity, rows, encode)

        with cache.encoding(evaluator.own_share(jobs), device, tell) as encode:
            for turn in chunks(len(jobs), evaluator.process_count):  # a signal waits for one
                evaluator.each(work, jobs[turn.start : turn.stop])

    # One long recording may take longer than the watchdog waits, and one layer does not.
    with register_module_forward_hook(lambda *_: evaluator.beat()):
        with progress("Encoding", total, transient=True) as show:
            for view in zip(caches, identities, jobs_by_view, strict=True):
                fill(*view)
        for cache, identity in zip(caches, identities, strict=True):
            cache._open(identity, device)
