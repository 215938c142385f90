"""What the classes are called: `--classes`, and the scores that a text tower gives each name."""

import math
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from common.core.errors import UserError
from common.core.evaluation import Evaluator
from common.core.storage import expand_home
from common.data.cells import label_key
from common.data.files.listing import local_file
from common.data.reading import Reading
from common.data.sources.opening import missing_path_message
from common.data.tables.dialect import decode_text
from common.methods.classifier.label_noise import SCALES
from common.models.ridge import Ridge, standardise_groups
from common.vision.text import TextEncoder

PROMPTS = ("{}", "a photo of {}.")
"""A class's embedding is the mean over these (Radford et al. 2021)."""


def read_classes(value: str, reading: Reading) -> dict[str, str]:
    """Return each name of `--classes` with its description, which may be empty."""
    path = expand_home(value)
    if "," in value and not os.path.isfile(path):  # noqa: PTH113, since the name may be too long
        lines = value.split(",")
    elif path.is_file():
        lines = decode_text(local_file(path, path.name).content(), value, reading).splitlines()
    else:
        raise UserError(f"--classes {missing_path_message(value)} Or give names, as in cat,dog.")
    classes: dict[str, str] = {}
    keys = set()
    for line in filter(str.strip, lines):
        name, _, description = unicodedata.normalize("NFC", line).partition(":")
        if not name.strip() or label_key(name) in keys:
            problem = f"names {name.strip()} twice" if name.strip() else f"has no name in {line!r}"
            raise UserError(f"--classes {value} {problem}. Correct it.")
        keys.add(label_key(name))
        classes[name.strip()] = description.strip()
    if len(classes) < 2:
        raise UserError(f"--classes {value} must name two or more classes, one in each line.")
    return classes


def in_words(name: str) -> str:
    """Spell a folder's name as words: `Oat-Milk` and `03_OatMilk` become `Oat Milk`."""
    name = re.sub(r"^\d+[._ -]+(?=[^\W\d])", "", name)
    return " ".join(re.sub(r"[_/-]|(?<=[a-z])(?=[A-Z])", " ", name).split())


@dataclass(frozen=True)
class NameScores:
    """A zero-shot classifier, as a linear map of some of a picture's features."""

    columns: slice
    weight: Tensor
    """(classes, columns). Its outputs are logits, at the temperature that the backbone learned."""
    scores: Tensor
    """(examples, classes): those of the plain training examples."""


def embed_classes(
    model: str, classes: Sequence[str], descriptions: Mapping[str, str], evaluator: Evaluator
) -> Tensor:
    """Return (classes, features), times the model's logit scale. Every process calls this."""
    described = {label_key(name): text for name, text in descriptions.items()}
    texts = [described.get(label_key(name)) or in_words(name) for name in classes]
    encoder = TextEncoder(model)
    prompts = [prompt.format(text) for text in texts for prompt in PROMPTS]
    features = encoder.cached(prompts).gather(evaluator)
    if not evaluator.is_main:
        return features
    return encoder.logit_scale * F.normalize(features.unflatten(0, (-1, len(PROMPTS))).mean(1))


def name_scores(embedded: Tensor, plain_features: Tensor, columns: slice) -> NameScores:
    """Divide by the pictures' mean length, and not by each one's, so that a head can absorb it."""
    outputs = plain_features[:, columns]
    weight = embedded.to(outputs) / outputs.norm(dim=1).mean()
    return NameScores(columns, weight, outputs @ weight.T)


# How much the names count beside a linear probe.

SHARES = [0.0, *(2 ** (power / 2) for power in range(-14, 1))]
ONE_SHOT_SHARE = 0.4


def share_of_names(held_out: Tensor, names: Tensor, targets: Tensor, is_exclusive: bool) -> float:
    """Return how much of the names' scores to add to the probe's, by their leave-one-out loss.

    It is 0 unless that gains by more than a standard error, as with names that say nothing.
    """
    losses = [_calibrated(held_out + share * names, targets, is_exclusive)[1] for share in SHARES]
    best = min(range(len(SHARES)), key=lambda index: float(losses[index].mean()))
    # With an example left out, its class has one fewer than the head will, which favours the names.
    class_size = max(2.0, float(targets.sum() / targets.any(0).sum()))
    discount = (1 - 1 / class_size) ** 2
    return discount * SHARES[best] if _is_clear(losses[0] - losses[best]) else 0.0


def scale_of_names(names: Tensor, targets: Tensor) -> float:
    """Return what makes logits of the names' scores, or 0 if they are no better than chance."""
    scale, losses = _calibrated(names / SCALES[-1], targets, True)
    return scale / SCALES[-1] if _is_clear(math.log(targets.shape[1]) - losses, 2) else 0.0


def _calibrated(scores: Tensor, targets: Tensor, is_exclusive: bool) -> tuple[float, Tensor]:
    """Return the best inverse temperature, and each example's loss at it."""

    def losses(scale: float) -> Tensor:
        if is_exclusive:
            return F.cross_entropy(scale * scores, targets.to(scores), reduction="none")
        logits = scale * (scores - 0.5)
        return F.binary_cross_entropy_with_logits(logits, targets.to(scores), reduction="none").sum(
            1
        )

    scale = min(SCALES, key=lambda scale: float(losses(scale).mean()))
    return scale, losses(scale)


def _is_clear(gains: Tensor, standard_errors: float = 1) -> bool:
    return bool(gains.mean() > standard_errors * gains.std() / len(gains) ** 0.5)


# Learning from the names and a pool, with few labels or none.

ROUNDS = 3
BALANCE = 0.7
"""How far the classes' shares of the pool are pulled towards equal: 1 is Sinkhorn's algorithm."""
PROBE_WEIGHT = 15.0
PENALTY = 1.0
LABELLED_WEIGHT = 5.0
TEMPERATURE = 2.0


def self_trained_on_names(
    features: Tensor, group_sizes: Mapping[str, int], names: NameScores, labels: Tensor
) -> Ridge:
    """Return a head whose outputs are logits. `labels` has a row of zeros where there is none.

    The names' guesses are balanced over the classes (Chizat et al. 2018), since some names draw
    far too many pictures. A ridge head learns them, and corrects each picture's by the others'.
    """
    starts = dict(zip(group_sizes, accumulate([0, *group_sizes.values()]), strict=False))
    last_mean = [name for name in group_sizes if name.endswith("/mean")][-1]
    of_mean = range(starts[last_mean], starts[last_mean] + group_sizes[last_mean])
    columns = [*range(names.columns.start, names.columns.stop), *of_mean]
    mean = features.mean(0)
    x = (features[:, columns] - mean[columns]).double()
    factors = standardise_groups(x, [len(columns)])
    is_labelled = labels.any(1, keepdim=True)
    weights = torch.where(is_labelled, LABELLED_WEIGHT, 1.0).to(x)
    solver = torch.linalg.solve(
        x.T @ (weights * x) + PENALTY * torch.eye(len(columns)).to(x), (weights * x).T
    )
    leverage = (x * solver.T).sum(1, keepdim=True)
    logits = names.scores.double()
    bias = _balancing_bias(logits)
    for _ in range(ROUNDS):
        guesses = torch.where(is_labelled, labels.to(x), (logits + bias).softmax(1))
        guesses = guesses - guesses.mean(0)
        solution = solver @ guesses
        held_out = (x @ solution - leverage * guesses) / (1 - leverage)
        logits = names.scores + PROBE_WEIGHT * held_out
        bias = _balancing_bias(logits)
    weight = features.new_zeros(labels.shape[1], len(mean))
    weight[:, columns] = (PROBE_WEIGHT * solution.T * factors).to(weight)
    weight[:, names.columns] += names.weight
    scores = (logits + bias) / TEMPERATURE
    return Ridge(
        mean, weight / TEMPERATURE, (bias + names.scores.mean(0)) / TEMPERATURE, scores, []
    )


def _balancing_bias(logits: Tensor) -> Tensor:
    """A pool with few pictures of each class says little of their shares."""
    count, classes = logits.shape
    balance = BALANCE * min(1, count / (2 * classes))
    bias = logits.new_zeros(classes)
    for _ in range(30):
        shares = (logits + bias).softmax(1).mean(0) * classes
        bias = balance * (bias - shares.clamp(min=1e-12).log())
    return bias
