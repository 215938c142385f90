"""Embedding one set of images for retrieval."""

from torch import Tensor
from torch.nn import functional as F

from common.core.evaluation import Evaluator
from common.methods.retrieval.model import Embedder
from common.vision.dataset import Images
from common.vision.embedding import embed_images


def unit_embeddings(model: Embedder, images: Images, evaluator: Evaluator) -> Tensor:
    return F.normalize(embed_images(model, images, evaluator))
