"""What a frozen encoder makes of each example, kept on disk for every run and process.

Examples are always encoded in the same batches, so a cache that was lost gets the same bits again.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor, nn

from common.core.batches import Examples, batches_by_size, chunks
from common.core.console import quietly
from common.core.devices import batch_factor, mixed_precision
from common.core.evaluation import Evaluator
from common.core.memory import Halving
from common.core.progress import progress
from common.core.randomness import generator
from common.data.cache.arrays import computed_arrays
from common.data.cache.arrow_files import Arrays

EXAMPLES_AT_ONCE, VALUES_AT_ONCE = 64, 1 << 21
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
    ) -> None:
        """`encode` gives the features of some examples, whose inputs have `sizes` values each.

        `settings` must name all that it depends on, besides the encoder's weights and the digests.
        The features are stored as `dtype`, by default that of the weights.
        """
        self.dtype = dtype or torch.get_default_dtype()
        self.encoder, self.settings, self.encode = encoder, settings, encode
        self.digests, self.sizes = digests, sizes
        self.file_size = max(FEWEST_IN_A_FILE, -(-len(digests) // MOST_FILES))
        self.files: list[Arrays] = []
        self._halving = Halving()

    def __getstate__(self) -> dict[str, object]:
        """Leave the encoder behind: a spawned loader worker only reads."""
        return vars(self) | {"encoder": None, "encode": None}

    @property
    def is_filled(self) -> bool:
        return bool(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        number, place = divmod(index, self.file_size)
        return self.files[number][place]

    def stacked(self, indices: Iterable[int]) -> Tensor:
        return torch.from_numpy(np.stack([self[index] for index in indices]))

    def fill(self, evaluator: Evaluator) -> None:
        """Encode what the cache lacks, with the weights as they are now. Processes share that."""
        device, runs = evaluator.device, chunks(len(self.digests), self.file_size)
        weights = digest_of_weights(self.encoder.state_dict().values())
        precision = mixed_precision(device)
        identity = repr(
            [1, self.settings, weights, device.type, precision, torch.get_default_dtype()]
        )

        def open_file(run: range) -> Arrays:
            digests = [self.digests[index] for index in run]
            return computed_arrays(identity, digests, lambda: self._encode(run, device, precision))

        with progress("Encoding", len(self.digests), transient=True) as show:
            for turn in chunks(len(runs), evaluator.process_count):
                with quietly():
                    evaluator.map(lambda run: len(open_file(run)), runs[turn.start : turn.stop])
                show(runs[turn.stop - 1].stop, "")
        self.files = list(map(open_file, runs))

    def _encode(
        self, run: range, device: torch.device, precision: torch.dtype | None
    ) -> list[np.ndarray]:
        def encode(rows: list[int]) -> dict[int, np.ndarray]:
            with torch.no_grad(), torch.autocast(device.type, precision, enabled=bool(precision)):
                features = self.encode(rows, device)
            arrays = (own.to("cpu", self.dtype).numpy() for own in features)
            return dict(zip(rows, arrays, strict=True))

        found: dict[int, np.ndarray] = {}
        sizes = [self.sizes[index] for index in run]
        factor = batch_factor(device)
        for batch in batches_by_size(sizes, factor * EXAMPLES_AT_ONCE, factor * VALUES_AT_ONCE):
            for part in self._halving.apply(encode, [run[at] for at in batch]):
                found |= part
        return [found[index] for index in run]


class CachedViews:
    """The switch between encoding each batch, and reading a frozen encoder's cached features.

    Features are cached where they cannot change: the encoder is frozen, and an example has only
    fixed views. A stream is never cached, since that would read it all before the first step.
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
        return self._fill if self.caches else None

    def _fill(self, evaluator: Evaluator) -> None:
        for cache in self.caches:
            cache.fill(evaluator)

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
