"""The cache of a frozen image encoder's features, for the plain images or for one fixed view."""

from collections.abc import Callable

import torch
from torch import Tensor

from common.data.cache.features import IMAGES_AT_ONCE, FeatureCache, view_generators
from common.vision.augmentation import Augmentation
from common.vision.data.images import Images
from common.vision.encoders import ImageEncoder


def cache_of_view(
    encoder: ImageEncoder,
    features_of: Callable[[Tensor], Tensor],
    settings: str,
    images: Images,
    augment: Augmentation | None,
    view: int,
) -> FeatureCache:
    """View 0 is the plain image. `settings` names all that `features_of` and the view depend on."""
    digests = images.digests()

    def encode(rows: list[int], device: torch.device) -> Tensor:
        if augment and (generators := view_generators([digests[row] for row in rows], view)):
            return features_of(augment(images.stored(rows), generators).to(device))
        return features_of(torch.from_numpy(images.plain(rows)).to(device))

    sizes = [3 * encoder.framing.size**2] * len(images)
    return FeatureCache(encoder, settings, digests, sizes, encode, at_once=IMAGES_AT_ONCE)
