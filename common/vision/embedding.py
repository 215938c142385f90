"""Embedding a set of images, and the `.npz` files that hold the result."""

import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.core.batches import chunks
from common.core.console import notice
from common.core.devices import batch_factor
from common.core.errors import UserError, first_line
from common.core.evaluation import Evaluator
from common.core.outputs import Outputs
from common.data.sources.rows_by_split import each_source
from common.vision.data.images import ImageReader, Images

PIXELS_AT_ONCE = 1 << 16


def embed_images(
    network: Callable[[Tensor], Tensor], images: Images, evaluator: Evaluator
) -> Tensor:
    """Return the images' features, (images, features), on the CPU."""

    def embed(indices: range) -> np.ndarray:
        pixels = torch.from_numpy(images.plain(indices)).to(evaluator.device)
        return network(pixels).cpu().numpy()

    size = max(8, PIXELS_AT_ONCE // images.framing.size**2) * batch_factor(evaluator.device)
    batches = chunks(len(images), size)
    features = np.concatenate(evaluator.map_batches(embed, batches))
    evaluator.check_finite(features, images.names)
    return torch.from_numpy(features)


def embed_sources(
    network: Callable[[Tensor], Tensor],
    reader: ImageReader,
    sources: str | Sequence[str],
    evaluator: Evaluator,
) -> tuple[list[str], Tensor]:
    """Return the names and the features of all images of one or several sources."""
    parts = [(reader.read_all(source), prefix) for source, prefix in each_source(sources)]
    reader.reading.refuse_unused_options()
    names = [prefix + name for images, prefix in parts for name in images.names]
    return names, torch.cat([embed_images(network, images, evaluator) for images, _ in parts])


def write_embeddings(
    outputs: Outputs, path: Path, names: Sequence[str], embeddings: Tensor, model: str
) -> None:
    """Write an .npz. `model` names the weights, so that two models are never compared."""
    replaced = ", in place of the file that was there" if path.exists() else ""
    with outputs.writing(path) as partial, partial.open("wb") as file:
        np.savez(file, names=np.array(names), embeddings=embeddings.numpy(), model=model)
    notice(f"Wrote {len(names):,} embeddings of size {embeddings.shape[1]} to {path}{replaced}.")


def read_embeddings(path: Path, model: str, size: int) -> tuple[list[str], Tensor]:
    remedy = "Write it with this run's `embed`."
    try:
        with np.load(path) as arrays:
            names, vectors = arrays["names"], arrays["embeddings"].astype(np.float32)
            maker = str(arrays.get("model", model))
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a file of embeddings ({first_line(error)}). {remedy}"
        ) from None
    if maker != model:
        raise UserError(f"{path} holds the embeddings of another model. {remedy}")
    if not names.size or vectors.shape != (*names.shape, size) or not np.isfinite(vectors).all():
        raise UserError(f"{path} must hold {size} finite numbers for each name. {remedy}")
    return [str(name) for name in names], torch.from_numpy(vectors)
