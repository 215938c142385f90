"""The command `suggest`: active learning, which names the examples most worth labelling."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from typer import Option

from common.audio.windows import check_windows
from common.core.batches import chunks, evenly_spaced
from common.core.console import notice
from common.core.errors import UserError
from common.core.outputs import Outputs
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.data.reading import Reading
from common.methods.classifier.auto import with_frozen_encoder
from common.methods.classifier.evaluation import logits_and_features
from common.methods.classifier.inference import ClassifierPredictor
from common.methods.classifier.model import ProbeEncoder
from common.methods.classifier.novelty import fitted_novelty, subsampled
from common.methods.classifier.options import (
    IdColumn,
    InputKey,
    Stride,
    TimeColumn,
    WindowSize,
    make_reader_options,
    read_in_order,
)
from common.methods.classifier.settings import InputSettings
from common.modalities import open_modality
from common.models.exported import Exported
from common.models.trained_on import are_seen
from common.settings.files import make_config

# Which examples of a pool are most worth labelling: each stands for a cluster of the others.
#
# With a model, the clusters form where it is in doubt (Prabhu et al. 2021).

DOUBT_POWER = 0.25
AXES, WHITENING = 64, 0.25
"""Each main axis is divided by its variance to this power, so that no few of them rule."""


def pick(features: Tensor, count: int, doubt: np.ndarray | None, seed: int) -> list[int]:
    """Return so many different rows, the one that stands for the most first."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils.extmath import randomized_svd

    std = features.std(0, correction=0)
    x = (features - features.mean(0)) / (std + 0.02 * std.mean() + 1e-5)
    axes, lengths, _ = randomized_svd(x.numpy(), min(AXES, *x.shape), random_state=seed)
    points = F.normalize(torch.from_numpy(axes * lengths ** (1 - 2 * WHITENING)))
    weights = np.ones(len(points)) if doubt is None else doubt + 1e-6
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # of like rows
        clusters = KMeans(count, n_init=3, random_state=seed).fit(points, sample_weight=weights)
    distances = torch.cdist(torch.from_numpy(clusters.cluster_centers_).to(points), points)
    costs = distances / torch.from_numpy(weights).to(points) ** DOUBT_POWER
    picked: list[int] = []
    for cluster in np.argsort(-np.bincount(clusters.labels_, weights, count), kind="stable"):
        picked.append(int(costs[cluster].argmin()))
        costs[:, picked[-1]] = torch.inf
    return picked


def doubt_of(probabilities: np.ndarray, is_exclusive: bool) -> np.ndarray:
    """Return 1 less the margin: between the two likeliest classes, or of the least sure answer."""
    if not is_exclusive:
        return 1 - np.abs(2 * probabilities - 1).min(1)
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    return 1 - (first - second)


# The command `suggest`: what to label next.

MAX_CONSIDERED = 30_000
MAX_PICKED = 2000
SERIES_BATCH_SIZE = 2000


def suggest_command(settings: type[InputSettings]) -> Callable[..., None]:
    """Return the command, which without RUN takes the encoder that these settings default to."""

    def suggest(
        saved: Exported[InputSettings] | None = None,
        *,
        reading: Reading,
        outputs: Outputs,
        data: Annotated[list[str], Option(help="The pool to choose from. It may be repeated.")],
        count: Annotated[int, Option(min=1, max=MAX_PICKED, help="How many examples to name.")],
        output: Annotated[Path, Option(help="A .csv file.")],
        backbone: Annotated[
            str | None, Option(help="Without RUN, an encoder other than auto's.")
        ] = None,
        seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Fixes the clustering.")] = 0,
        input_key: InputKey = None,
        id_column: IdColumn = None,
        time_column: TimeColumn = None,
        window: WindowSize = None,
        stride: Stride = None,
    ) -> None:
        """Name the examples most worth labelling (active learning), with or without a RUN."""
        output = outputs.file(output, ".csv", is_editable=True)
        named = dict(input_key=input_key, id_column=id_column, time_column=time_column)
        cutting = {"window": window, "stride": stride}
        if saved and backbone:
            raise UserError(
                "--backbone has no effect with RUN, whose own features count. Leave it out."
            )
        if saved:
            predictor = ClassifierPredictor(saved)
            examples = read_in_order(
                predictor.modality, data, predictor.reader_options(reading, **named, **cutting)
            )
            seen = are_seen(saved.folder, [example.digest for example in examples])
            pool = _open_examples(examples, seen, count)
            predictor.modality.check(pool)
            features, doubt = _by_model(predictor, pool)
        else:
            config = _settings(settings, data, reading, {**named, "backbone": backbone})
            modality = open_modality(config)
            options = replace(make_reader_options(config, reading), window=window, stride=stride)
            check_windows(window, stride)
            examples = read_in_order(modality, data, options)
            pool = _open_examples(examples, np.zeros(len(examples), bool), count)
            encode = ProbeEncoder(config, modality, pool)
            doubt = None
            runs = chunks(len(pool), len(pool) if modality.caches_features else SERIES_BATCH_SIZE)
            features = torch.cat([subsampled(encode(pool.take(run))).clone() for run in runs])
        picked = pool.take(pick(features.float(), min(count, len(pool)), doubt, seed))
        header = ("name", "start", "end") if pool[0].window else ("name",)
        outputs.write_csv(
            output,
            header,
            ((i.name, i.window.start, i.window.end) if i.window else (i.name,) for i in picked),
        )
        notice(f"Wrote the names of {len(picked):,} examples to {output}, the most useful first.")

    return suggest


def _settings(
    settings: type[InputSettings], data: list[str], reading: Reading, named: dict[str, Any]
) -> InputSettings:
    given = {name: value for name, value in named.items() if value is not None}
    config = make_config(settings, {"data": data[0], **given})
    config._reading = reading
    reading.report.may_measure_pixels = True
    return with_frozen_encoder(config)


def _open_examples(examples: ExampleSet, seen: np.ndarray, count: int) -> ExampleSet:
    """Leave out what has a label or is known to the run, with its copies."""
    has_label = np.array([bool(example.label) for example in examples])
    if has_label.all() and all(
        example.label.keys() <= set(Path(example.name).parts) for example in examples
    ):
        notice("Every example lies in a folder, so the folders are not taken for labels.")
        has_label[:] = False
    closed = {examples[i].digest for i in np.flatnonzero(has_label | seen)}
    pool = ExampleSet(
        {
            example.digest: example
            for example in reversed(examples)
            if example.digest not in closed
        }.values()
    )
    if not pool:
        raise UserError("Every example is labelled already. Give --data some that are not.")
    if len(pool) < len(examples):
        notice(
            f"Skipped {len(examples) - len(pool):,} examples that are labelled already, or copies."
        )
    if len(pool) < count:
        notice(f"Only {len(pool):,} examples are left to label.")
    pool.reverse()
    return pool.take(evenly_spaced(len(pool), MAX_CONSIDERED))


def _by_model(predictor: ClassifierPredictor, pool: ExampleSet) -> tuple[Tensor, np.ndarray]:
    """Return the pool's features, and how far the model is in doubt of each example."""
    model = predictor.model
    scheme = predictor.scheme
    evaluator = predictor.evaluator
    if predictor.config.head == "ridge":  # by the cache, so that a later round encodes nothing
        cache = FrozenFeatures(predictor.modality.frozen_encoder(model.encoder), pool)
        cache.fill(evaluator)
        whole = cache.stacked()
        scores = torch.cat([model.head(rows.to(evaluator.device)) for rows in whole.split(1024)])
        logits = model(scores=scores).cpu()
        features = subsampled(whole)
    else:
        logits, features = logits_and_features(predictor.modality, model, evaluator, pool)
    if scheme.mode == "regression":  # which has no doubt, so the unfamiliar counts
        novelty = fitted_novelty(model)
        unlike = novelty(features.to(evaluator.device)).cpu() if novelty else torch.zeros(len(pool))
        return features, unlike.sigmoid().numpy()
    return features, doubt_of(scheme.probabilities(logits).numpy(), scheme.is_exclusive)
