"""Image retrieval by metric learning.

These are the names that its script uses. docs/api.md describes them.
"""

from common.methods.retrieval.auto import choose
from common.methods.retrieval.commands import COMMANDS
from common.methods.retrieval.losses import (
    angular,
    contrastive,
    l2_penalty,
    multi_similarity,
    npair,
    triplet,
)
from common.methods.retrieval.model import Embedder
from common.methods.retrieval.predictor import make_predictor, portable
from common.methods.retrieval.settings import EmbeddingSettings
from common.methods.retrieval.training_set import TrainingSet
from common.vision.build import freeze_backbone, make_image_encoder

__all__ = [
    "COMMANDS",
    "Embedder",
    "EmbeddingSettings",
    "TrainingSet",
    "angular",
    "choose",
    "contrastive",
    "freeze_backbone",
    "l2_penalty",
    "make_image_encoder",
    "make_predictor",
    "multi_similarity",
    "npair",
    "portable",
    "triplet",
]
