"""The command `audit`: wrong labels, near-copies and outliers."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from common.core.console import notice, quietly
from common.core.errors import UserError
from common.core.outputs import Outputs
from common.core.samples import Message, Sample, Table
from common.data.examples import Item, Labelled
from common.data.reading import training_reading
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
from common.methods.classifier.label_noise import LabelNoise
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.linear_probe import LinearProbe, ProbeFeatures
from common.methods.classifier.model import ProbeEncoder
from common.methods.classifier.novelty import Novelty, dealt, thinned
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import (
    families_of_items,
    leave_out_folds,
    read_labelled,
    with_window_groups,
)
from common.methods.classifier.targets import VALUE, Targets
from common.modalities import open_modality
from common.models.ridge import prior_shifts
from common.models.trained_on import Ancestry

# A list of examples as something to look at or, for sounds, to hear.


def sheets_of(
    name: str, modality: Modality, items: Sequence[Item], notes: Sequence[str]
) -> dict[str, Sample]:
    """Return the first examples' picture and, if they are sounds, all of those in a row."""
    if not items:
        return {f"{name}.png": Message("None were found.")}
    shown = zip(items[: modality.examples_on_a_sheet], notes, strict=False)
    titles = [f"{n}. {note} ({item.title})" for n, (item, note) in enumerate(shown, start=1)]
    sheets = {f"{name}.png": modality.show(items[: len(titles)], titles)}
    if sound := modality.play(items):
        sheets[f"{name}.wav"] = sound
    return sheets


# How likely each label is wrong, by scores that never saw its example.

WRONG_NUMBERS, WIDER = 0.03, 6
"""This fraction of measurements is taken to be wrong, with errors so many times the usual ones."""


@dataclass(frozen=True)
class Suspicion:
    log_odds: np.ndarray
    """That each example's label is wrong."""
    suggested: list[str]


def suspect(scheme: LabelScheme, targets: Targets, held_out: Tensor) -> Suspicion:
    values = targets.batch(list(range(len(held_out))))["targets"].double()
    if scheme.mode == "regression":
        log_odds, believed = _of_numbers(held_out, values), scheme.probabilities(held_out)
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
    usual = 1.4826 * errors.median(0).values.clamp(min=1e-6)  # as a normal's standard deviation
    squares = (errors / usual).square().amax(1)
    return np.log(WRONG_NUMBERS / (1 - WRONG_NUMBERS) / WIDER) + squares / 2 * (1 - WIDER**-2)


# The command `audit`: wrong labels, near-copies and outliers.

FILES = [
    name + suffix
    for name in ("labels", "copies", "outliers")
    for suffix in (".csv", ".png", ".wav")
]
FEWEST_EXAMPLES, FEWEST_OUTLIERS = 10, 10
VIEWS = 2
"""The features of enlarged images are noisy, and cheap, so they are averaged over more views."""


def audit(config: InputSettings, outputs: Outputs) -> None:
    """Rank the labels by how likely they are wrong, and list near-copies and outliers.

    It takes training's flags. --output names a folder.
    """
    if not (config.data and config.output):
        raise UserError("audit needs --data, and --output for a folder of results.")
    output = outputs.folder(Path(config.output), names=FILES, data=config.data_sources)
    reading = training_reading(config)
    reading.is_inspected = True  # so that sounds keep their files, to be played
    config = with_frozen_encoder(config)
    modality = open_modality(config)
    parts, scheme = read_labelled(config, modality, reading)
    reading.refuse_unused_options()
    parts = {name: items for name, items in parts.items() if any(item.label for item in items)}
    parts = {name: scheme.usable(items, f"the {name} examples") for name, items in parts.items()}
    items = Labelled(item for own in parts.values() for item in own)
    if len(items) < FEWEST_EXAMPLES:
        raise UserError(
            f"An audit needs {FEWEST_EXAMPLES} labelled examples, and there are {len(items)}."
        )
    if scheme.mode != "regression":
        scheme = replace(scheme, classes=[*scheme.classes, *scheme.unseen(items)])
    _refuse_learned_examples(config, items)
    targets = Targets.of(items, scheme, ())
    held_out, novelty = _leave_out(config, modality, scheme, items, targets)
    review = Review(modality, items, _labels_as_text(scheme, items))
    files = review.copies(config) | review.outliers(novelty)
    suspicion = suspect(scheme, targets, held_out)
    further = _original_labels(scheme, items, review.texts) | _origins(config, parts)
    if modality.names_are_files:
        further[POSITION] = list(map(str, range(len(items))))
    labels = review.labels(suspicion.log_odds, suspicion.suggested, further)
    for name, sample in (labels | files).items():
        outputs.write(output / name, sample.render())
    notice(
        f"{np.sum(suspicion.log_odds > 0):,} of {len(items):,} labels are likely wrong. "
        f"Wrote labels, copies and outliers to {output}, each as a table and a sheet.\n"
        "Correct the column label in labels.csv, and give it to training as --table."
    )


def _refuse_learned_examples(config: InputSettings, items: Labelled) -> None:
    """Refuse an encoder that has learned these labels, since it would agree with the wrong ones."""
    is_learned = Ancestry.of(config).has_learned([item.digest for item in items])
    if is_learned.any():
        raise UserError(
            f"The run in --backbone or --init-from was trained on {is_learned.sum():,} of these "
            "labels, so it cannot judge them. Leave that flag out."
        )


def _original_labels(
    scheme: LabelScheme, items: Labelled, texts: Sequence[str]
) -> dict[str, Sequence[str]]:
    """Return the columns from which training gets each unedited label back exactly."""

    def as_json(label: Label | None) -> str:
        return json.dumps(label, ensure_ascii=False) if label else ""

    columns: dict[str, Sequence[str]] = {ORIGINAL: texts}
    if any(item.label != from_cell(text, ";") for item, text in zip(items, texts, strict=True)):
        name = VOTES if scheme.are_votes else WEIGHTS
        if scheme.mode == "regression" and list(scheme.classes) != [VALUE]:
            name = VALUES
        columns[name] = [as_json(item.label) for item in items]
    if any(item.first_label for item in items):
        columns[FIRST_LABEL] = [as_json(item.first_label) for item in items]
    return columns


def _origins(config: InputSettings, parts: Mapping[str, Labelled]) -> dict[str, Sequence[str]]:
    """Return the columns of each example's split, flag and group, where those differ."""
    items = [item for part in parts.values() for item in part]
    splits = [split for split, part in parts.items() for _ in part]
    columns: dict[str, Sequence[str]] = {"split": splits} if len(parts) > 1 else {}
    flags = {split: f"{split}-data" for split in parts if getattr(config, f"{split}_data", None)}
    if flags:
        columns[SOURCE] = [flags.get(split, "") for split in splits]
    if any(item.group not in ("", item.digest) for item in items):
        columns["group"] = [item.group for item in items]
    return columns


def _leave_out(
    config: InputSettings,
    modality: Modality,
    scheme: LabelScheme,
    items: Labelled,
    targets: Targets,
) -> tuple[Tensor, np.ndarray]:
    """Return each example's scores and novelty, by models that saw neither it nor its relatives.

    More examples than one solve holds are dealt out to several.
    """
    encoder, strata = ProbeEncoder(config, modality, items), np.array(scheme.strata(items))
    folds = leave_out_folds(with_window_groups(items), scheme, config)
    if any(len(set(folds[rows])) > 1 for rows in _groups_of(items)):
        notice("A class lies in one group alone, so examples are judged by their own group too.")
    parts = dealt(
        folds, strata.tolist(), math.ceil(len(items) / modality.most_probe_rows("standard"))
    )
    held_out = torch.zeros(len(items), len(scheme.classes), dtype=torch.float64)
    novelty = np.zeros(len(items))
    has_views = modality.has_noisy_features or (
        config.effort == "best" and modality.caches_features
    )
    views = VIEWS if has_views else 0
    for part in np.unique(parts):
        rows = np.flatnonzero(parts == part).tolist()
        features, values = encoder(items.take(rows), views), targets.batch(rows)["targets"]
        teller = Novelty(features.shape[1], len(scheme.classes))
        novelty[rows] = teller.fit(thinned(features), strata[rows].tolist(), folds[rows])
        labels = values, folds[rows], targets.known_at(rows)
        problem = ProbeFeatures.of(encoder.model, modality, items, features, *labels)
        with quietly():
            ridge = LinearProbe(problem, values).ridge
        held_out[rows] = ridge.held_out
        if scheme.is_exclusive:
            held_out[rows] += prior_shifts(values, torch.from_numpy(folds[rows]))
    return held_out, novelty


def _groups_of(items: Labelled) -> list[list[int]]:
    groups: dict[str, list[int]] = {}
    for at, item in enumerate(items):
        groups.setdefault(item.group, []).append(at)
    return [rows for name, rows in groups.items() if name]


def _labels_as_text(scheme: LabelScheme, items: Labelled) -> list[str]:
    """Write each label as plain text. A distribution becomes its likeliest class."""
    if scheme.mode == "regression":
        return [";".join(f"{value:.15g}" for value in row) for row in scheme.truth(items)]
    return [scheme.named(row) or "[]" for row in scheme.truth(items)]


@dataclass(frozen=True)
class Review:
    """Makes each list's files, by their names."""

    modality: Modality
    items: Labelled
    texts: Sequence[str]

    def labels(
        self, log_odds: np.ndarray, suggested: Sequence[str], further: Mapping[str, Sequence[str]]
    ) -> dict[str, Sample]:
        order = np.argsort(-log_odds, kind="stable").tolist()
        cells = [(suggested[at], float(expit(log_odds[at])), int(log_odds[at] > 0)) for at in order]
        notes = [f"{self.texts[at]}, or {suggested[at]}?" for at in order]
        return self._files("labels", order, AUDIT_COLUMNS[2:], cells, notes, further)

    def copies(self, config: InputSettings) -> dict[str, Sample]:
        """List each copy beside the first of its family, those with different labels first."""
        items, texts = self.items, self.texts
        families = first_alike(item.digest for item in items).tolist()
        if not items[0].window:
            families = families_of_items(items, texts, config).tolist()
        pairs = [(at, first) for at, first in enumerate(families) if at != first]
        pairs.sort(key=lambda pair: (texts[pair[0]] == texts[pair[1]], pair[1]))
        cells = [(items[b].title, texts[b], int(texts[a] != texts[b])) for a, b in pairs]
        header = ("copy_of", "its_label", "labels_differ")
        files = self._files("copies", [at for at, _ in pairs], header, cells, [], {})
        both = [at for pair in pairs for at in pair]
        return files | sheets_of(
            "copies", self.modality, items.take(both), [texts[at] for at in both]
        )

    def outliers(self, novelty: np.ndarray) -> dict[str, Sample]:
        order = np.argsort(-novelty, kind="stable").tolist()
        order = order[: max(FEWEST_OUTLIERS, int(np.sum(novelty > 0)))]
        cells, notes = [(float(novelty[at]),) for at in order], [self.texts[at] for at in order]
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
        items, times = self.items.take(order), ("start", "end") if self.items[0].window else ()
        rows = [
            (
                item.name,
                "" if item.is_withheld else self.texts[at],
                *own,
                *_times(item),
                *(c[at] for c in further.values()),
            )
            for at, item, own in zip(order, items, cells, strict=True)
        ]
        table = Table(("name", "label", *header, *times, *further), rows)
        sheets = sheets_of(name, self.modality, items, notes) if notes else {}
        return {f"{name}.csv": table, **sheets}


def _times(item: Item) -> tuple[str, ...]:
    return (item.window.start, item.window.end) if item.window else ()
