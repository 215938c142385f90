"""Retrieval of pictures, sounds and series, by metric learning.

These are the names that its script uses. docs/api.md describes them.
"""

from common.encoding.freezing import freeze_backbone
from common.methods.retrieval.captions import (
    caption_batches,
    caption_evaluation,
    caption_export,
    caption_weights,
    load_captioned,
)
from common.methods.retrieval.inference import COMMANDS, make_predictor, portable
from common.methods.retrieval.losses import (
    angular,
    contrastive,
    l2_penalty,
    multi_similarity,
    npair,
    triplet,
)
from common.methods.retrieval.model import (
    CaptionEmbedder,
    Embedder,
    fisher_weights,
    make_encoder,
    principal_axes,
    start_at_class_means,
    within_class_whitening,
)
from common.methods.retrieval.settings import EmbeddingSettings, choose
from common.methods.retrieval.task import (
    class_sampler,
    load,
    make_batches,
    make_evaluation,
    make_export,
    make_weights,
    on_frozen_features,
)
from common.methods.retrieval.text_search import text_space
from common.modalities import modality_of
from common.models.linear_maps import mean_and_scale

__all__ = [
    "COMMANDS",
    "CaptionEmbedder",
    "Embedder",
    "EmbeddingSettings",
    "angular",
    "caption_batches",
    "caption_evaluation",
    "caption_export",
    "caption_weights",
    "choose",
    "class_sampler",
    "contrastive",
    "fisher_weights",
    "freeze_backbone",
    "l2_penalty",
    "load",
    "load_captioned",
    "make_batches",
    "make_encoder",
    "make_evaluation",
    "make_export",
    "make_predictor",
    "make_weights",
    "mean_and_scale",
    "modality_of",
    "multi_similarity",
    "npair",
    "on_frozen_features",
    "portable",
    "principal_axes",
    "start_at_class_means",
    "text_space",
    "triplet",
    "within_class_whitening",
]
