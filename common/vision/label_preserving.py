"""Finding out from labelled images which augmentations leave their labels as they are.

A ridge regression is solved with and without each kind of view, and scored on plain images that it
has not seen. If arrows point left or right, learning from mirror images then ruins that score.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import evenly_spaced
from common.core.devices import default_device
from common.core.evaluation import Evaluator
from common.core.randomness import generator
from common.data.cache.features import FrozenEncoder, FrozenFeatures
from common.data.cells import to_number
from common.data.examples import ExampleSet
from common.data.files.listing import File, Unreadable
from common.data.tables.labels import Label, are_measurements
from common.models.ridge import solve_ridge
from common.vision.augmentation import Augmentation
from common.vision.encoders import ImageEncoder
from common.vision.files import Framing, decode_image, open_image

OFF = {"flip": 0.0, "jitter": 0.0, "min_crop": 1.0, "warp": 0.0}
MIN_IMAGES = 160
MAX_IMAGES = 400
BATCH_SIZE = 16
OF_A_CLASS = 5
LEAST_EVIDENCE = 0.05
"""Below this mean R², the images show nothing of what their labels survive."""
CONFUSED, MAX_CONFUSED = 0.4, 0.05
"""A view is confused if it is this much nearer to another image. So many may be."""
MEAN_LOSS, CLASS_LOSS, WELL_KNOWN = 0.15, 0.3, 0.6
"""A view harms if it takes this fraction of the mean R², or of that of one well-known class."""


def label_changing_views(
    views: Mapping[str, float],
    files: Sequence[File],
    labels: Sequence[Label],
    encoder: ImageEncoder | None,
    may_cache: bool = True,
) -> list[str]:
    """Name the `views`, of those in `OFF`, that the labels are not seen to survive.

    Without an encoder, only colours are looked at, and a view is harmless unless they show harm.
    """
    is_one_shot = is_one_of_each(labels)
    framing = encoder.framing.fitted("whole") if encoder and not is_one_shot else Framing(16, 16)
    pictures = {}
    for index in (
        evenly_spaced(len(labels), MAX_IMAGES)
        if is_one_shot
        else labelled_sample(labels, MAX_IMAGES, MIN_IMAGES)
    ):
        with suppress(Unreadable):  # training reports it
            content = files[index].read()
            if framing.bands:
                pictures[index] = decode_image(content, framing)
            else:
                pictures[index] = framing.store(open_image(content, 4 * framing.side))
    if is_one_shot and pictures:
        return _confusing_views(views, np.stack(list(pictures.values())))
    targets = varying_targets([labels[i] for i in pictures])
    if len(pictures) < 4 or not targets.shape[1]:
        return list(views) if encoder else []
    stored = np.stack(list(pictures.values()))

    def features(pixels: Tensor) -> list[Tensor]:
        if encoder is None:
            return [F.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 4).flatten(1)]
        return _encoded(encoder, pixels, may_cache)

    plain = features(torch.from_numpy(stored))
    before = _explained([plain], targets)
    if before.mean() < LEAST_EVIDENCE:
        return list(views) if encoder else []
    harmful = []
    for name, strength in views.items():
        lost = before - _explained([plain, features(_view(stored, name, strength))], targets)
        harms_one = ((before > WELL_KNOWN) & (lost > CLASS_LOSS * before)).any()
        if harms_one or lost.mean() > MEAN_LOSS * before.mean() + 0.02:
            harmful.append(name)
    return harmful


def _encoded(encoder: ImageEncoder, pixels: Tensor, may_cache: bool) -> list[Tensor]:
    """Return the encoder's groups of features. Processes share the work through the cache."""
    frozen = FrozenEncoder(
        encoder,
        repr(["views", encoder.assets, pixels.shape[1:]]),
        encoder.joined_groups,
        lambda examples, *_: torch.from_numpy(examples.stacked()),
        batch_size=BATCH_SIZE,
        is_cached=may_cache,
    )
    examples = ExampleSet.of_arrays(pixels.numpy())
    features = FrozenFeatures(frozen, examples).gather(Evaluator(default_device(), 0))
    return list(features.split(list(encoder.group_sizes().values()), dim=1))


def is_one_of_each(labels: Sequence[Label]) -> bool:
    """Whether most labelled images are alone in their class, as in a catalogue."""
    sizes = Counter(tuple(label) for label in labels if label)
    is_hard = all(len(names) == 1 for names in sizes) and not are_measurements(labels)
    return is_hard and 2 * sum(size == 1 for size in sizes.values()) > sizes.total()


def _view(stored: np.ndarray, name: str, strength: float) -> Tensor:
    option: dict[str, Any] = {name: 1.0 if name == "flip" else strength}
    generators = [generator(0, "harmless views", index) for index in range(len(stored))]
    return Augmentation(stored.shape[1], **option)(stored, generators)


def _confusing_views(views: Mapping[str, float], stored: np.ndarray) -> list[str]:
    """With one image of each class, name the views that turn some into another class's image."""
    plain = torch.from_numpy(stored).flatten(1).float()
    confusing = []
    for name, strength in views.items():
        distances = torch.cdist(_view(stored, name, strength).flatten(1).float(), plain)
        is_confused = distances.amin(1) < CONFUSED * distances.diagonal()
        if is_confused.float().mean() > MAX_CONFUSED:
            confusing.append(name)
    return confusing


def labelled_sample(labels: Sequence[Label], limit: int, enough: int | None = None) -> list[int]:
    """Take a few images of each class, or of many classes only some. Few classes get `enough`."""
    enough = enough or limit
    known = [i for i, label in enumerate(labels) if label]
    members = defaultdict(list)
    for index in known:
        members[max(labels[index], key=labels[index].__getitem__)].append(index)
    classes = [member for member in members.values() if len(member) > 1]
    if not classes or are_measurements(labels):
        return [known[i] for i in evenly_spaced(len(known), enough)] if known else []
    each = max(OF_A_CLASS, enough // len(classes))
    taken = ([members[i] for i in evenly_spaced(len(members), each)] for members in classes)
    return list(islice(chain.from_iterable(taken), limit))


def varying_targets(labels: Sequence[Label]) -> Tensor:
    """Return (images, classes or numbers), without the columns that never vary."""
    if are_measurements(labels) and all(len(label) == 1 for label in labels):
        labels = [{"": to_number(name, "")} for label in labels for name in label]
    names = sorted({name for label in labels for name in label})
    rows = [[label.get(name, 0.0) for name in names] for label in labels]
    targets = torch.tensor(rows, dtype=torch.float64).view(len(labels), len(names)).nan_to_num()
    return targets[:, (targets != targets[:1]).any(0)]


def _explained(views: Sequence[list[Tensor]], targets: Tensor) -> Tensor:
    """Return each target's R² on the first view, with all views of one image left out at a time."""
    features = torch.cat([torch.cat(groups, dim=1) for groups in views])
    sizes = [group.shape[1] for group in views[0]]
    folds = torch.arange(len(targets))
    repeated = targets.repeat(len(views), 1), folds.repeat(len(views))
    scores = solve_ridge(features, sizes, [1.0] * len(sizes), *repeated).loo_scores[: len(targets)]
    return 1 - (scores - targets).square().mean(0) / targets.var(0, correction=0)
