"""Solving the head again on all examples, where there are more than one solve can hold."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from common.core.batches import chunks
from common.core.console import notice
from common.core.devices import batch_factor, solving_device
from common.core.evaluation import Evaluator, evaluating
from common.core.progress import progress
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.modalities.interface import Modality
from common.methods.classifier.ridge.blend import Blend
from common.methods.classifier.ridge.solving import view_cache
from common.models.ridge import Ridge
from common.models.ridge_sums import RidgeSums

EXAMPLES_AT_ONCE = 32


def solve_on_all(
    model: Blend,
    modality: Modality,
    items: Labelled,
    targets: Callable[[list[int]], Tensor],
    sample: Ridge,
    evaluator: Evaluator,
) -> None:
    """Encode each example once and keep no features. The `sample` gives the scales and penalty."""
    assert sample.factors is not None
    device, stream = evaluator.device, items.streamed
    sums = RidgeSums(sample.mean, sample.factors, sample.bias, solving_device(device))
    order = stream.blocks.argsort(kind="stable") if stream else np.arange(len(items))
    size, done = EXAMPLES_AT_ONCE * batch_factor(device), 0
    encoder = view_cache(model, modality, items)

    def tell(count: int) -> None:
        nonlocal done
        done = min(len(items), done + count * evaluator.process_count)
        show(done, "")

    def add(run: range) -> None:
        rows = order[run.start : run.stop].tolist()
        if stream:
            stream.fetch_ahead(order[run.start : run.stop + 4 * size])
            rows = list(filter(stream.is_usable, rows))
        if rows:
            sums.add(torch.from_numpy(np.stack(encoder.encoded(rows, device, tell))), targets(rows))

    with evaluating(model.to(device)), progress("Summing", len(items), transient=True) as show:
        evaluator.each(add, list(chunks(len(items), size)))
    evaluator.add_up(sums.products)

    def solve() -> None:
        model.cpu().head.load_state_dict(sums.solve(sample.penalty))
        notice(f"Solved it again on all {len(items):,} examples.")

    evaluator.once(solve)
