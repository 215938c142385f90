"""The command `audit`: wrong labels, near-copies and outliers."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.console import notice, quietly
from common.core.errors import UserError
from common.core.evaluation import Evaluator
from common.core.outputs import Outputs
from common.core.samples import Message, Sample, Table
from common.data.examples import Example, ExampleSet
from common.data.reading import training_reading, with_changed_reading
from common.data.splits.copies import first_alike
from common.data.tables.corrections import (
    AUDIT_COLUMNS,
    FIRST_LABEL,
    ORIGINAL,
    POSITION,
    SOURCE,
    VALUES,
    VOTES,
    WEIGHTS,
)
from common.data.tables.labels import Label, from_cell
from common.encoding.modality import Modality
from common.methods.classifier.auto import with_frozen_encoder
from common.methods.classifier.class_names import embed_classes, name_scores
from common.methods.classifier.label_noise import LabelNoise
from common.methods.classifier.label_studio import (
    LabelStudioFile,
    check_has_files,
    tasks_file,
    tasks_of,
)
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.linear_probe import LinearProbe, ProbeFeatures
from common.methods.classifier.model import ProbeEncoder
from common.methods.classifier.novelty import Novelty, stratified_group_folds, subsampled
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import (
    families_of_items,
    leave_out_folds,
    named_classes,
    read_labelled,
    with_window_groups,
)
from common.methods.classifier.targets import VALUE, Targets
from common.modalities import open_modality
from common.models.ridge import prior_shifts
from common.models.trained_on import Ancestry
from common.vision.text import text_columns_of

# A list of examples as something to look at or, for sounds, to hear.


def sheet_of(modality: Modality, examples: Sequence[Example], notes: Sequence[str]) -> Sample:
    """Draw the first examples, each with its number, its note and its name."""
    shown = zip(examples[: modality.examples_on_a_sheet], notes, strict=False)
    titles = [f"{n}. {note} ({example.title})" for n, (example, note) in enumerate(shown, start=1)]
    return modality.show(examples[: len(titles)], titles)


def sheets_of(
    name: str, modality: Modality, examples: Sequence[Example], notes: Sequence[str]
) -> dict[str, Sample]:
    """Return the first examples' picture and, if they are sounds, all of those in a row."""
    if not examples:
        return {f"{name}.png": Message("None were found.")}
    sheets = {f"{name}.png": sheet_of(modality, examples, notes)}
    if sound := modality.play(examples):
        sheets[f"{name}.wav"] = sound
    return sheets


# How likely each label is wrong, by scores that never saw its example.

WRONG_NUMBERS, WIDER = 0.03, 6
"""This fraction of measurements is taken to be wrong, with errors so many times the usual ones."""


@dataclass(frozen=True)
class Suspicion:
    """How likely each label is wrong, and what it may be instead."""

    log_odds: np.ndarray
    """That each example's label is wrong."""
    suggested: list[str]


def suspect(scheme: LabelScheme, targets: Targets, held_out: Tensor) -> Suspicion:
    """Judge each label by its example's leave-one-out scores."""
    values = targets.batch(list(range(len(held_out))))["targets"].double()
    if scheme.mode == "regression":
        log_odds = _of_numbers(held_out, values)
        believed = scheme.probabilities(held_out)
    elif scheme.mode == "multi":
        log_odds, believed = _of_several(held_out, values, targets.known)
    else:
        given = F.one_hot(values.argmax(1), values.shape[1]).double()
        votes = targets.votes_at(list(range(len(values)))) if scheme.are_votes else given
        log_odds, believed = _of_classes(held_out, given, votes)
    return Suspicion(log_odds.numpy(), [scheme.named(row) or "[]" for row in believed.numpy()])


def _of_classes(held_out: Tensor, given: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
    logits = LabelNoise.of(held_out, votes).logits(held_out, votes)
    others = logits.masked_fill(given.bool(), -torch.inf).logsumexp(1)
    return others - (logits * given).sum(1), held_out


def _of_several(
    held_out: Tensor, values: Tensor, known: np.ndarray | None
) -> tuple[Tensor, Tensor]:
    """Judge each class as a question of yes or no. The most doubtful answer counts."""
    says_yes = (values >= 0.5).double()
    asked = torch.ones_like(values) if known is None else torch.from_numpy(known).double()
    columns = []
    for scores, yes, is_asked in zip(held_out.T, says_yes.T, asked.T, strict=True):
        given = torch.stack([1 - yes, yes], dim=1)
        log_odds, _ = _of_classes(
            torch.stack([1 - scores, scores], 1), given, given * is_asked[:, None]
        )
        columns.append(log_odds.masked_fill(is_asked == 0, -torch.inf))
    each = torch.stack(columns, dim=1)
    return each.amax(1), torch.where(each > 0, 1 - says_yes, says_yes)


def _of_numbers(held_out: Tensor, values: Tensor) -> Tensor:
    errors = (held_out - values).abs()
    typical_error = 1.4826 * errors.median(0).values.clamp(
        min=1e-6
    )  # as a normal's standard deviation
    squares = (errors / typical_error).square().amax(1)
    return np.log(WRONG_NUMBERS / (1 - WRONG_NUMBERS) / WIDER) + squares / 2 * (1 - WIDER**-2)


# The command `audit`: wrong labels, near-copies and outliers.

FILES = [
    name + suffix
    for name in ("labels", "copies", "outliers")
    for suffix in (".csv", ".png", ".wav")
]
MIN_EXAMPLES = 10
MIN_OUTLIERS = 10
VIEWS = 2
"""The features of enlarged images are noisy, and cheap, so they are averaged over more views."""


def audit(
    config: InputSettings,
    outputs: Outputs,
    evaluator: Evaluator,
    *,
    label_studio: LabelStudioFile = None,
) -> None:
    """Rank the labels by how likely they are wrong, and list near-copies and outliers.

    It takes training's flags. --output names a folder.
    """
    if not (config.data and config.output):
        raise UserError("audit needs --data, and --output for a folder of results.")
    output = outputs.folder(Path(config.output), names=FILES, data=config.data_sources)
    label_studio = tasks_file(label_studio, outputs)
    config = with_changed_reading(config, is_inspected=True)  # sounds keep their files, to play
    reading = training_reading(config)
    config = with_frozen_encoder(config, evaluator)
    modality = open_modality(config)
    if label_studio:
        check_has_files(modality)
    parts, scheme = read_labelled(config, modality, reading)
    reading.refuse_unused_options()
    parts = {
        name: examples
        for name, examples in parts.items()
        if any(example.label for example in examples)
    }
    parts = {
        name: scheme.usable(examples, f"the {name} examples") for name, examples in parts.items()
    }
    examples = ExampleSet(example for part in parts.values() for example in part)
    if len(examples) < MIN_EXAMPLES:
        raise UserError(
            f"An audit needs {MIN_EXAMPLES} labelled examples, and there are {len(examples)}."
        )
    if scheme.mode != "regression":
        scheme = replace(scheme, classes=[*scheme.classes, *scheme.unseen(examples)])
    _refuse_learned_examples(config, examples)
    targets = Targets.of(examples, scheme, ())
    held_out, novelty = _leave_out(config, modality, scheme, examples, targets, evaluator)
    if not evaluator.is_main:
        return
    review = Review(modality, examples, _labels_as_text(scheme, examples))
    files = review.copies(config) | review.outliers(novelty)
    suspicion = suspect(scheme, targets, held_out)
    further = _original_labels(scheme, examples, review.texts) | _origins(config, parts)
    if modality.names_are_files:
        further[POSITION] = list(map(str, range(len(examples))))
    labels = review.labels(suspicion.log_odds, suspicion.suggested, further)
    for name, sample in (labels | files).items():
        outputs.write(output / name, sample.render())
    if label_studio:
        order = np.argsort(-suspicion.log_odds, kind="stable")
        flagged = order[suspicion.log_odds[order] > 0].tolist()
        guesses = [suspicion.suggested[row] for row in flagged]
        chances = scipy.special.expit(suspicion.log_odds[flagged]).tolist()
        outputs.write(label_studio, tasks_of(modality, examples.take(flagged), guesses, chances))
    notice(
        f"{np.sum(suspicion.log_odds > 0):,} of {len(examples):,} labels are likely wrong. "
        f"Wrote labels, copies and outliers to {output}, each as a table and a sheet.\n"
        "Correct the column label in labels.csv, and give it to training as --table."
    )


def _refuse_learned_examples(config: InputSettings, examples: ExampleSet) -> None:
    """Refuse an encoder that has learned these labels, since it would agree with the wrong ones."""
    is_learned = Ancestry.of(config).has_learned([example.digest for example in examples])
    if is_learned.any():
        raise UserError(
            f"The run in --backbone or --init-from was trained on {is_learned.sum():,} of these "
            "labels, so it cannot judge them. Leave that flag out."
        )


def _original_labels(
    scheme: LabelScheme, examples: ExampleSet, texts: Sequence[str]
) -> dict[str, Sequence[str]]:
    """Return the columns from which training gets each unedited label back exactly."""

    def as_json(label: Label | None) -> str:
        return json.dumps(label, ensure_ascii=False) if label else ""

    columns: dict[str, Sequence[str]] = {ORIGINAL: texts}
    if any(
        example.label != from_cell(text, ";") for example, text in zip(examples, texts, strict=True)
    ):
        name = VOTES if scheme.are_votes else WEIGHTS
        if scheme.mode == "regression" and list(scheme.classes) != [VALUE]:
            name = VALUES
        columns[name] = [as_json(example.label) for example in examples]
    if any(example.first_label for example in examples):
        columns[FIRST_LABEL] = [as_json(example.first_label) for example in examples]
    return columns


def _origins(config: InputSettings, parts: Mapping[str, ExampleSet]) -> dict[str, Sequence[str]]:
    """Return the columns of each example's split, flag and group, where those differ."""
    examples = [example for part in parts.values() for example in part]
    splits = [split for split, part in parts.items() for _ in part]
    columns: dict[str, Sequence[str]] = {"split": splits} if len(parts) > 1 else {}
    flags = {split: f"{split}-data" for split in parts if getattr(config, f"{split}_data", None)}
    if flags:
        columns[SOURCE] = [flags.get(split, "") for split in splits]
    if any(example.group not in ("", example.digest) for example in examples):
        columns["group"] = [example.group for example in examples]
    return columns


def _leave_out(
    config: InputSettings,
    modality: Modality,
    scheme: LabelScheme,
    examples: ExampleSet,
    targets: Targets,
    evaluator: Evaluator,
) -> tuple[Tensor, np.ndarray]:
    """Return each example's scores and novelty, by models that saw neither it nor its relatives.

    More examples than one solve holds are divided among several.
    """
    encoder = ProbeEncoder(config, modality, examples)
    strata = np.array(scheme.strata(examples))
    folds = leave_out_folds(with_window_groups(examples), scheme, config)
    if any(len(set(folds[rows])) > 1 for rows in _groups_of(examples)):
        notice("A class lies in one group alone, so examples are judged by their own group too.")
    parts = stratified_group_folds(
        folds, strata.tolist(), math.ceil(len(examples) / modality.max_probe_rows("standard"))
    )
    held_out = torch.zeros(len(examples), len(scheme.classes), dtype=torch.float64)
    novelty = np.zeros(len(examples))
    has_views = modality.has_noisy_features or (
        config.effort == "best" and modality.caches_features
    )
    embedded = None
    if modality.text_model and config.use_names and scheme.mode != "regression":
        descriptions = named_classes(config, training_reading(config))
        embedded = embed_classes(modality.text_model, scheme.classes, descriptions, evaluator)
    views = VIEWS if has_views else 0
    for part in np.unique(parts):
        rows = np.flatnonzero(parts == part).tolist()
        features = encoder(examples.take(rows), views, evaluator)
        if not evaluator.is_main:
            continue
        values = targets.batch(rows)["targets"]
        teller = Novelty(features.shape[1], len(scheme.classes))
        novelty[rows] = teller.fit(subsampled(features), strata[rows].tolist(), folds[rows])
        labels = values, folds[rows], targets.known_at(rows)
        problem = ProbeFeatures.of(encoder.model, modality, examples, features, *labels)
        if embedded is not None and problem.known is None:
            problem.names = name_scores(embedded, features, text_columns_of(encoder.model.encoder))
        with quietly():
            probe = LinearProbe(problem, values)
            if problem.names:
                probe.add_names(scheme.mode)
            held_out[rows] = probe.ridge.loo_scores
        if scheme.is_exclusive:
            held_out[rows] += prior_shifts(values, torch.from_numpy(folds[rows]))
    return held_out, novelty


def _groups_of(examples: ExampleSet) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(example.group, []).append(index)
    return [rows for name, rows in groups.items() if name]


def _labels_as_text(scheme: LabelScheme, examples: ExampleSet) -> list[str]:
    """Write each label as plain text. A distribution becomes its likeliest class."""
    if scheme.mode == "regression":
        return [";".join(f"{value:.15g}" for value in row) for row in scheme.truth(examples)]
    return [scheme.named(row) or "[]" for row in scheme.truth(examples)]


@dataclass(frozen=True)
class Review:
    """Makes each list's files, by their names."""

    modality: Modality
    examples: ExampleSet
    texts: Sequence[str]

    def labels(
        self, log_odds: np.ndarray, suggested: Sequence[str], further: Mapping[str, Sequence[str]]
    ) -> dict[str, Sample]:
        """Return the table of labels, the most suspect first, and its sheets."""
        order = np.argsort(-log_odds, kind="stable").tolist()
        cells = [
            (suggested[i], float(scipy.special.expit(log_odds[i])), int(log_odds[i] > 0))
            for i in order
        ]
        notes = [f"{self.texts[i]}, or {suggested[i]}?" for i in order]
        return self._files("labels", order, AUDIT_COLUMNS[2:], cells, notes, further)

    def copies(self, config: InputSettings) -> dict[str, Sample]:
        """List each copy beside the first of its family, those with different labels first."""
        examples = self.examples
        texts = self.texts
        families = first_alike(example.digest for example in examples).tolist()
        if not examples[0].window:
            families = families_of_items(examples, texts, config).tolist()
        pairs = [(i, first) for i, first in enumerate(families) if i != first]
        pairs.sort(key=lambda pair: (texts[pair[0]] == texts[pair[1]], pair[1]))
        cells = [(examples[b].title, texts[b], int(texts[a] != texts[b])) for a, b in pairs]
        header = ("copy_of", "its_label", "labels_differ")
        files = self._files("copies", [i for i, _ in pairs], header, cells, [], {})
        both = [i for pair in pairs for i in pair]
        return files | sheets_of(
            "copies", self.modality, examples.take(both), [texts[i] for i in both]
        )

    def outliers(self, novelty: np.ndarray) -> dict[str, Sample]:
        """Return the table of the examples that are least like the others, and its sheets."""
        order = np.argsort(-novelty, kind="stable").tolist()
        order = order[: max(MIN_OUTLIERS, int(np.sum(novelty > 0)))]
        cells = [(float(novelty[i]),) for i in order]
        notes = [self.texts[i] for i in order]
        return self._files("outliers", order, ("score",), cells, notes, {})

    def _files(
        self,
        name: str,
        order: Sequence[int],
        header: Sequence[str],
        cells: Sequence[Sequence[object]],
        notes: Sequence[str],
        further: Mapping[str, Sequence[str]],
    ) -> dict[str, Sample]:
        examples = self.examples.take(order)
        times = ("start", "end") if self.examples[0].window else ()
        rows = [
            (
                example.name,
                "" if example.is_withheld else self.texts[i],
                *cell,
                *_times(example),
                *(c[i] for c in further.values()),
            )
            for i, example, cell in zip(order, examples, cells, strict=True)
        ]
        table = Table(("name", "label", *header, *times, *further), rows)
        sheets = sheets_of(name, self.modality, examples, notes) if notes else {}
        return {f"{name}.csv": table, **sheets}


def _times(example: Example) -> tuple[str, ...]:
    return (example.window.start, example.window.end) if example.window else ()
