"""Solving a blend's head on the training data, and estimating its quality without other data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common.core.batches import TensorDict, batches_by_size, chunks, evenly_spaced
from common.core.console import notice
from common.core.devices import device_of, full_precision, solving_device
from common.core.evaluation import Evaluator, evaluating
from common.core.progress import progress
from common.data.cache.features import FeatureCache, fill_caches, view_generators
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.modalities.interface import Modality, examples_at_once
from common.methods.classifier.ridge.blend import Blend
from common.methods.classifier.ridge.one_shot import with_prototypes
from common.methods.classifier.settings import InputSettings
from common.models.ridge import Ridge, solve_masked, solve_ridge
from common.vision.build import make_augmentation

PRIORS = {"share": 2.0, "place": 0.5, "run": 0.5, "match": 2.0, "quantiles": 0.5}
"""How far a kind of feature is trusted before the data has spoken, where that is not 1."""
EXAMPLES_AT_ONCE, VALUES_AT_ONCE = 256, 1 << 17
MOST_SOLVED_CLASSES = 2000
"""A solved head holds a score for every example and class."""


def in_fixed_order(items: Labelled) -> Labelled:
    """Sort examples by their content, so that the files' order and names change no weight."""
    return Labelled(sorted(items, key=lambda item: (item.digest, sorted(item.label.items()))))


def most_solved(modality: Modality, effort: str) -> int:
    """Return how many rows one solve holds. Series have ten times as many features."""
    if modality.assets["modality"] != "series":
        return 30_000
    return 6000 if effort == "quick" else 10_000


def rows_to_solve(strata: Sequence[int], most: int) -> list[int]:
    """Return all rows or, of very many, the same share of each class and at least one of each."""
    if len(strata) <= most:
        return list(range(len(strata)))
    by_class = np.argsort(strata, kind="stable")
    firsts = np.unique(strata, return_index=True)[1]
    return sorted({*by_class[evenly_spaced(len(strata), most)].tolist(), *firsts.tolist()})


def on_device(batch: TensorDict, device: torch.device) -> TensorDict:
    return {name: tensor.to(device) for name, tensor in batch.items()}


def view_cache(
    model: Blend, modality: Modality, items: Labelled, view: int = 0, how: str = ""
) -> FeatureCache:
    """Return the cache of a pretrained encoder's features of one view, whose settings are `how`."""

    def encode(rows: list[int], device: torch.device) -> Tensor:
        some = items.take(rows)
        batch = modality.batch(some, view_generators([item.digest for item in some], view))
        return model.features(**on_device(batch, device))

    settings = repr(["groups", modality.identity, (view, how) if view else None])
    digests, sizes = [item.digest for item in items], [item.size for item in items]
    return FeatureCache(
        model.encoder, settings, digests, sizes, encode, at_once=examples_at_once(modality)
    )


def _cached_features(caches: Sequence[FeatureCache], evaluator: Evaluator) -> Tensor:
    fill_caches(caches, evaluator)
    if not evaluator.is_main:
        return torch.empty(0)
    return torch.cat([cache.stacked(range(len(cache.digests))) for cache in caches])


def _computed_features(
    model: Blend, modality: Modality, items: Labelled, evaluator: Evaluator
) -> Tensor:
    """Return features that are quicker to compute than to read from a disk."""

    def encode(rows: list[int]) -> np.ndarray:
        batch = on_device(modality.batch(items.take(rows), None), evaluator.device)
        return model.features(**batch).cpu().numpy()

    batches = batches_by_size([item.size for item in items], EXAMPLES_AT_ONCE, VALUES_AT_ONCE)
    values, done = torch.empty(len(items) * evaluator.is_main, len(model.head.mean)), 0
    with progress("Encoding", len(items), transient=True) as show:
        for turn in chunks(len(batches), evaluator.process_count):
            some = batches[turn.start : turn.stop]
            found = evaluator.each(partial(evaluator.halving.apply, encode), some)
            for rows, parts in zip(some, found, strict=True) if evaluator.is_main else ():
                values[rows], done = torch.from_numpy(np.concatenate(parts)), done + len(rows)
            show(done, "")
    return values


def encode_for_head(
    model: Blend, config: InputSettings, modality: Modality, items: Labelled, evaluator: Evaluator
) -> Tensor:
    """Return each view's features in turn. All processes encode, and the main one gets them."""
    with evaluating(model.to(evaluator.device)):
        if config.head != "ridge":
            return _computed_features(model, modality, items, evaluator)
        how = repr([make_augmentation(config, 0), config.distortion, config.crop_seconds])
        views = range(1 + config.views)
        return _cached_features(
            [view_cache(model, modality, items, v, how) for v in views], evaluator
        )


def solve_head(
    model: Blend,
    features: Tensor,
    example: TensorDict,
    targets: Tensor,
    folds: np.ndarray,
    known: Tensor | None = None,
    relabel: Callable[[Tensor], Tensor | None] = lambda _: None,
    is_one_shot: bool = False,
) -> Ridge:
    """Return the head on the CPU, with each example's scores without those of the same fold.

    `relabel` is given those scores, and may return better targets. With `is_one_shot`, one view of
    all examples is left out at a time.
    """
    if known is not None:  # so that an empty cell moves no mean
        targets = torch.where(known, targets, targets.sum(0) / known.sum(0).clamp(min=1))
    with evaluating(model):
        groups = model.encoder.groups(example["values"].to(device_of(model)))
    sizes = [own.shape[1] for own in groups.values()]
    priors = [PRIORS.get(name.rpartition("/")[2], 1.0) for name in groups]
    device, views = solving_device(device_of(model)), len(features) // len(targets)
    numbers = torch.from_numpy(np.unique(folds, return_inverse=True)[1]).repeat(views).to(device)
    unscaled = features.clone() if is_one_shot else None
    if is_one_shot and views > 1:
        numbers = torch.arange(views, device=device).repeat_interleave(len(targets))
    problem = features.to(device), sizes, priors, targets.repeat(views, 1).to(device), numbers

    def relabel_views(held_out: Tensor) -> Tensor | None:
        better = relabel(held_out[: len(targets)].nan_to_num(0, 0, 0).cpu())
        return None if better is None else better.repeat(views, 1).to(device)

    with full_precision(device):
        if known is None:
            ridge = solve_ridge(*problem, relabel_views)
        else:
            ridge = solve_masked(*problem, known.repeat(views, 1).to(device))
    if unscaled is not None:
        ridge = with_prototypes(
            ridge.cpu(), unscaled, dict(zip(groups, sizes, strict=True)), targets
        )
    leaders = sorted(zip(ridge.shares, groups, strict=True), reverse=True)[:3]
    notice(
        f"Solved a ridge head on {sum(sizes):,} features of {len(targets):,} examples. It leans "
        f"most on {', '.join(f'{name} ({share:.0%})' for share, name in leaders)}."
    )
    return replace(ridge, held_out=ridge.held_out[: len(targets)].nan_to_num(0, 0, 0)).cpu()
