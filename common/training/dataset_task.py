"""`dataset_task`: a `Task` from the parts that a plain training loop already has."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.core.batches import TensorDict, chunks
from common.core.cache_folder import digest_of
from common.core.devices import DeviceTransfer
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report
from common.core.storage import expand_home
from common.data.files.listing import list_files
from common.data.reading import Reading
from common.data.stream.order import StreamOrder
from common.data.torch_datasets import Collate, DatasetLoader, LabelledFiles
from common.run.folder import FILES
from common.settings.config import Config
from common.training.task import Task

# A digest of the files that `--data` names, for a recipe that reads them by itself.

BYTES_READ, BYTES_IN_A_BLOCK = 1 << 28, 1 << 16
"""Of more data, evenly spaced blocks are read, and each file's name and size count."""
NO_DATA = (".py", ".pyc", ".ipynb", ".sh", ".log", ".out", ".err", ".md", ".yaml", ".yml", ".lock")
"""Scripts and logs may lie among the data, and change while it stays the same."""


def digest_of_source(source: str) -> str:
    """Digest a file's or a folder's content, wherever it lies. Any other name is taken as it is."""
    path = expand_home(source)
    if not path.exists():
        return digest_of(source)
    files = {"": path}
    if path.is_dir():
        listed = list_files(path, Reading())
        files = {f.name: Path(f.where) for f in listed if f.is_on_disk and f.suffix not in NO_DATA}
    sizes = {name: file.stat().st_size for name, file in files.items() if file.is_file()}
    digest = sha256(repr(sizes).encode(errors="replace"))
    blocks = sum(ceil(size / BYTES_IN_A_BLOCK) for size in sizes.values())
    stride = BYTES_IN_A_BLOCK * (1 + blocks * BYTES_IN_A_BLOCK // BYTES_READ)
    start = 0
    for name, size in sizes.items():
        if start < size:
            with files[name].open("rb") as file:
                for offset in range(start, size, stride):
                    file.seek(offset)
                    digest.update(file.read(BYTES_IN_A_BLOCK))
        start = (start - ceil(size / BYTES_IN_A_BLOCK) * BYTES_IN_A_BLOCK) % stride
    return digest.hexdigest()[:16]


# The loss that a model of transformers computes by itself, and what that is a mean over.

IGNORED = -100


def built_in_loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Return the loss that a model of transformers computes by itself."""
    loss = getattr(model(**batch), "loss", None) if isinstance(batch, Mapping) else None
    if loss is None:
        raise UserError(
            "The model gave no loss. Give each batch the `labels` that it expects, or give "
            "dataset_task a `loss` function."
        )
    if _ctc_reduction(model) == "sum":
        return loss / len(batch["labels"])
    return loss


def _ctc_reduction(model: nn.Module) -> str | None:
    """A CTC model's loss is a sum or a mean over its examples, and never over tokens."""
    if any(type(part).__name__.endswith("ForCTC") for part in model.modules()):
        return getattr(getattr(model, "config", None), "ctc_loss_reduction", None)
    return None


def label_counter(model: nn.Module) -> Callable[[Any], float]:
    """Return the function that counts what the model's loss averages in a batch."""
    if _ctc_reduction(model):
        return lambda batch: len(batch["labels"])
    names = (kind.__name__ for part in model.modules() for kind in type(part).__mro__)
    predicts_next = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    config = getattr(model, "config", None)
    if any(hasattr(part, "generate") for part in model.modules()):  # such as one that sees images
        predicts_next = True
    return partial(_count, predicts_next and not getattr(config, "is_encoder_decoder", False))


def _count(skips_first: bool, batch: Any) -> float:
    """Count the labelled tokens, or the examples where there is no label for each token."""
    if not isinstance(batch, Mapping):
        return 0.0  # `built_in_loss` says what is wrong
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return next(len(value) for value in batch.values() if isinstance(value, Tensor))
    return float(((labels[..., 1:] if skips_first else labels) != IGNORED).sum())


# `dataset_task`: a `Task` from the parts that a plain training loop already has.

Loss = Callable[[Any, Any], Tensor | Mapping[str, Tensor]]


def dataset_task(
    config: Config,
    model: nn.Module,
    train: Any,
    loss: Loss | None = None,
    *,
    collate: Collate | None = None,
    val: Any = None,
    test: Any = None,
    weight: Callable[[Any], float] | None = None,
    batch_loss: Callable[[TensorDict], Tensor | Mapping[str, Tensor]] | None = None,
    **fields: Any,
) -> Task:
    """Make a task from data sets that have a length and an index.

    `loss(model, batch)` gives a mean over the batch, or named means of which "loss" is minimised.
    Without it, `model(**batch).loss` is taken as a mean over tokens. `weight(batch)` counts what a
    mean is over, by default the examples. `fields` are any other fields of `Task`.

    A loss that couples examples, such as Dice over the batch, comes in two parts: `loss` returns
    named tensors with a row for each example, and `batch_loss(outputs)` the loss of all rows.
    """
    if batch_loss and loss is None:
        raise UserError("`batch_loss` needs a `loss(model, batch)` that returns its inputs.")
    if loss is None:
        loss = built_in_loss
        weight = weight or label_counter(model)
    loader = DatasetLoader(train, collate)
    forward = partial(_named, loss)
    fingerprint = {"training": _fingerprint(train), "validation": _fingerprint(val)}
    if not callable(getattr(train, "fingerprint", None)):
        fingerprint |= fingerprint_of_files(config)
    if batch_loss:
        fields["batch_loss"] = partial(_named_batch_loss, batch_loss)
    if isinstance(train, LabelledFiles) and (examples := train.streamed):
        fields.setdefault("batches", StreamOrder(examples, config))
    if "evaluate" not in fields:
        size = config.micro_batch_size or config.batch_size
        fields["evaluate"] = partial(_mean_losses, forward, weight, size)
        if batch_loss:
            fields["evaluate"] = partial(_batch_losses, forward, fields["batch_loss"], config)
        val, test = (
            DatasetLoader(dataset, collate) if _has_any(dataset) else None
            for dataset in (val, test)
        )
    return Task(
        model=model,
        train_size=len(loader),
        load=loader,
        forward=forward,
        reduction="mean",
        weight=weight,
        val=val,
        test=test,
        **{"fingerprint": fingerprint, "reading": getattr(train, "reading", None), **fields},
    )


def fingerprint_of_files(config: Config) -> dict[str, str]:
    """Return the fingerprint of the training and validation files that the settings name."""
    sources = [*config.data_sources, *config.paths("val_data")]
    return {FILES: digest_of(*map(digest_of_source, sources))} if sources else {}


def _has_any(dataset: Any) -> bool:
    return dataset is not None and (not hasattr(dataset, "__len__") or len(dataset) > 0)


def _fingerprint(dataset: Any) -> str:
    """Ask a data set for its fingerprint. Without one, its length stands in."""
    if callable(fingerprint := getattr(dataset, "fingerprint", None)):
        return str(fingerprint())
    return f"{len(dataset)} examples" if hasattr(dataset, "__len__") else "none"


def _named(loss: Loss, model: nn.Module, batch: Any, step: int) -> TensorDict:
    value = loss(model, batch)
    return dict(value) if isinstance(value, Mapping) else {"loss": value}


def _named_batch_loss(batch_loss: Callable[..., Any], outputs: TensorDict, step: int) -> TensorDict:
    takes_step = len(inspect.signature(batch_loss).parameters) > 1  # as `Task.batch_loss` does
    value = batch_loss(outputs, step) if takes_step else batch_loss(outputs)
    return dict(value) if isinstance(value, Mapping) else {"loss": value}


def _batch_losses(
    forward: Callable[[Any, Any, int], TensorDict],
    batch_loss: Callable[[TensorDict, int], TensorDict],
    config: Config,
    model: nn.Module,
    evaluator: Evaluator,
    loader: DatasetLoader,
) -> Report:
    """Average a loss that couples examples over whole batches of `--batch-size`."""
    to_device = DeviceTransfer(evaluator.device)

    def losses(indices: range) -> dict[str, float]:
        runs = chunks(len(indices), config.micro_batch_size or len(indices))
        batches = (loader.for_evaluation(indices[r.start : r.stop], evaluator.seed) for r in runs)
        parts = [forward(model, to_device(batch), 0) for batch in batches]
        outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return {name: len(indices) * float(mean) for name, mean in batch_loss(outputs, 0).items()}

    sums = evaluator.map(losses, chunks(len(loader), config.batch_size))
    return Report({name: sum(part[name] for part in sums) / len(loader) for name in sums[0]})


def _mean_losses(
    forward: Callable[[Any, Any, int], TensorDict],
    weight: Callable[[Any], float] | None,
    batch_size: int,
    model: nn.Module,
    evaluator: Evaluator,
    loader: DatasetLoader,
) -> Report:
    """Average the losses over a whole data set, as if it were one batch."""
    to_device = DeviceTransfer(evaluator.device)

    def batch_means(indices: range) -> tuple[float, dict[str, float]]:
        batch = loader.for_evaluation(indices, evaluator.seed)
        count = float(weight(batch)) if weight else len(indices)
        means = forward(model, to_device(batch), 0) if count else {}
        return count, {name: float(mean) for name, mean in means.items()}

    parts = evaluator.map_batches(batch_means, chunks(len(loader), batch_size))
    sums: dict[str, float] = defaultdict(float)
    for count, means in parts:
        for name, mean in means.items():
            sums[name] += count * mean
    if not (total := sum(count for count, _ in parts)):
        raise UserError(
            "Nothing counts in the data to evaluate: every label is masked, or `weight` is 0. "
            "Check its labels, and that no truncation cuts them off."
        )
    return Report({name: value / total for name, value in sums.items()})
