"""What lets a text search a model's embeddings: a linear map from a text tower's output."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from common.core.errors import UserError
from common.core.evaluation import Evaluator
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.embedding.examples import embed_examples
from common.methods.retrieval.model import Embedder, TextSpace
from common.methods.retrieval.settings import EmbeddingSettings
from common.models.ridge import solve_ridge
from common.vision.backbones import load_pretrained
from common.vision.encoders import ImageEncoder
from common.vision.text import text_columns_of

MAX_PICTURES = 384


def text_space(
    config: EmbeddingSettings, modality: Any, assets: Mapping[str, Any] | None = None
) -> TextSpace | None:
    """Describe the text tower of `--text-encoder`. A trained run's `assets` need no download."""
    if assets:
        return TextSpace(*assets["text_space"]) if assets.get("text_space") else None
    if not config.text_encoder:
        return None
    if modality.framing.bands:
        raise UserError("--text-encoder is for photographs, and not for bands. Leave it out.")
    if modality.text_model == config.text_encoder and config.mode == "probe":
        return TextSpace(modality.encoder.group_sizes()[modality.encoder.text_group or ""], True)
    return TextSpace(_picture_tower(config).features, False)


def _picture_tower(config: EmbeddingSettings) -> ImageEncoder:
    assert config.text_encoder
    tower = load_pretrained(config.text_encoder, None, flag="--text-encoder")
    if not tower.text_group:
        raise UserError(f"--text-encoder {config.text_encoder} must be a SigLIP model.")
    return tower


def fit_text_map(
    config: EmbeddingSettings,
    modality: Any,
    train: ExampleSet,
    model: Embedder,
    evaluator: Evaluator,
) -> None:
    """Regress SigLIP's embeddings of some training pictures on the model's own.

    A text's product with that prediction is linear in the model's embedding, and so is a query.
    """
    assert model.text
    pictures = train.sample(MAX_PICTURES)
    tower = _picture_tower(config)
    columns = text_columns_of(tower)
    embeddings = F.normalize(embed_examples(model, modality, pictures, evaluator))
    features = FrozenFeatures(modality.frozen_encoder(tower), pictures).gather(evaluator)
    if evaluator.is_main:
        ridge = solve_ridge(embeddings, [model.size], [1.0], F.normalize(features[:, columns]))
        model.text.assign(torch.zeros(ridge.weight.shape[0]), ridge.weight.T)
