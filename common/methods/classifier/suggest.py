"""The command `suggest`: active learning, which names the examples most worth labelling."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from common.core.devices import default_device
from common.core.errors import UserError
from common.core.evaluation import Evaluator
from common.core.outputs import Outputs
from common.data.examples import ExampleSet
from common.data.reading import Reading
from common.data.tables.corrections import SUGGEST_COLUMNS
from common.embedding.commands import Stride, WindowSize
from common.encoding.modality import Modality
from common.methods.classifier.audit import sheet_of
from common.methods.classifier.auto import with_frozen_encoder
from common.methods.classifier.class_names import (
    embed_classes,
    name_scores,
    read_classes,
    self_trained_on_names,
)
from common.methods.classifier.inference import ClassifierPredictor
from common.methods.classifier.label_studio import (
    LabelStudioFile,
    check_has_files,
    tasks_file,
    tasks_of,
)
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.model import ProbeEncoder
from common.methods.classifier.novelty import fitted_novelty, subsampled
from common.methods.classifier.options import (
    IdColumn,
    InputKey,
    TimeColumn,
    make_reader_options,
    read_in_order,
)
from common.methods.classifier.settings import InputSettings
from common.modalities import open_modality
from common.models.exported import Exported
from common.models.trained_on import are_seen
from common.settings.files import make_config
from common.vision.text import text_columns_of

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
        classes: Annotated[
            str | None, Option(help="Without RUN, the classes' names to guess by: A,B,C or a file.")
        ] = None,
        label_studio: LabelStudioFile = None,
        seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Fixes the clustering.")] = 0,
        input_key: InputKey = None,
        id_column: IdColumn = None,
        time_column: TimeColumn = None,
        window: WindowSize = None,
        stride: Stride = None,
    ) -> None:
        """Name the examples most worth labelling (active learning), with or without a RUN.

        The table has a guess beside each empty label, and a sheet of the same name shows the first.
        """
        outputs.protect([classes])
        output = outputs.file(output, ".csv", is_editable=True)
        sheet = outputs.claim(output.with_suffix(".png"))
        label_studio = tasks_file(label_studio, outputs)
        named = dict(input_key=input_key, id_column=id_column, time_column=time_column)
        cutting = {"window": window, "stride": stride}
        if saved and (backbone or classes):
            name = "--backbone" if backbone else "--classes"
            raise UserError(f"{name} has no effect with RUN, which has its own. Leave it out.")
        if saved:
            predictor = ClassifierPredictor(saved)
            if predictor.scheme.mode == "normal":
                raise UserError(
                    "This run has no classes to be unsure of. Leave RUN out, or label the "
                    "examples to which `predict` gives the highest anomaly_score."
                )
            examples = read_in_order(
                predictor.modality, data, predictor.reader_options(reading, **named, **cutting)
            )
            seen = are_seen(saved.folder, [example.digest for example in examples])
            pool = _open_examples(examples, seen, count)
            modality = predictor.modality
            modality.check(pool)
            opinion = _by_model(predictor, pool)
        else:
            config = _settings(
                settings, data, reading, {**named, "backbone": backbone, "classes": classes}
            )
            modality = open_modality(config)
            options = replace(
                make_reader_options(config, reading),
                needs_labels=False,
                window=window,
                stride=stride,
            )
            check_windows(window, stride)
            examples = read_in_order(modality, data, options)
            pool = _open_examples(examples, np.zeros(len(examples), bool), count)
            opinion = _by_encoder(config, modality, pool, reading)
        if label_studio:
            check_has_files(modality)
        rows = pick(opinion.features.float(), min(count, len(pool)), opinion.doubt, seed)
        picked = pool.take(rows)
        guesses, confidences = opinion.guesses(rows)
        times = ("start", "end") if pool[0].window else ()
        cells = (
            (e.name, "", guess, confidence, *((e.window.start, e.window.end) if e.window else ()))
            for e, guess, confidence in zip(picked, guesses, confidences, strict=True)
        )
        outputs.write_csv(output, (*SUGGEST_COLUMNS, *times), cells)
        notes = [f"{guess}?" if guess else "To label" for guess in guesses]
        outputs.write(sheet, sheet_of(modality, picked, notes).render())
        if label_studio:
            outputs.write(label_studio, tasks_of(modality, picked, guesses, confidences))
        notice(
            f"Wrote {len(picked):,} examples to {output}, the most useful first, and drew some in "
            f"{sheet}.\nFill in the column label, and give the table to training as --table."
        )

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


@dataclass(frozen=True)
class Opinion:
    """What is known of a pool without labels."""

    features: Tensor
    doubt: np.ndarray | None = None
    scheme: LabelScheme | None = None
    outputs: np.ndarray | None = None
    """(examples, classes) probabilities, or for regression the numbers."""

    def guesses(self, rows: Sequence[int]) -> tuple[list[str], list[float | str]]:
        """Return these examples' likeliest labels and their confidence. Either may be empty."""
        if self.scheme is None or self.outputs is None:
            return [""] * len(rows), [""] * len(rows)
        outputs = self.outputs[list(rows)]
        guesses = [self.scheme.named(row) for row in self.scheme.favoured(outputs)]
        return guesses, [self.scheme.answer(row, np.nan).get("confidence", "") for row in outputs]


def _by_model(predictor: ClassifierPredictor, pool: ExampleSet) -> Opinion:
    scheme = predictor.scheme
    logits, features = predictor.cached_logits(pool)
    outputs = scheme.probabilities(logits).numpy()
    if scheme.mode != "regression":
        return Opinion(features, doubt_of(outputs, scheme.is_exclusive), scheme, outputs)
    novelty = fitted_novelty(predictor.model)  # numbers have no doubt, so the unfamiliar counts
    device = predictor.evaluator.device
    unlike = novelty(features.to(device)).cpu() if novelty else torch.zeros(len(pool))
    return Opinion(features, unlike.sigmoid().numpy(), scheme, outputs)


def _by_encoder(
    config: InputSettings, modality: Modality, pool: ExampleSet, reading: Reading
) -> Opinion:
    """Encode the pool, and guess by the names of any `--classes`."""
    encode = ProbeEncoder(config, modality, pool)
    if not config.classes:
        runs = chunks(len(pool), len(pool) if modality.caches_features else SERIES_BATCH_SIZE)
        return Opinion(torch.cat([subsampled(encode(pool.take(run))).clone() for run in runs]))
    if not modality.text_model:
        raise UserError("--classes needs a SigLIP backbone. Leave out --backbone.")
    described = read_classes(config.classes, reading)
    scheme = LabelScheme(list(described), "hard")
    evaluator = Evaluator(default_device(), config.seed)
    embedded = embed_classes(modality.text_model, scheme.classes, described, evaluator)
    features = encode(pool)
    encoder = encode.model.cpu().encoder
    names = name_scores(embedded, features, text_columns_of(encoder))
    head = self_trained_on_names(
        features, encoder.group_sizes(), names, torch.zeros_like(names.scores)
    )
    outputs = head.loo_scores.softmax(1).numpy()
    return Opinion(subsampled(features), doubt_of(outputs, True), scheme, outputs)
