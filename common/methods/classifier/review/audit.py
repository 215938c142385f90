"""The command `audit`: wrong labels, near-copies and outliers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from common.core.console import notice, quietly
from common.core.errors import UserError
from common.core.samples import Sample, Table
from common.core.storage import check_output_folder, expand_home, write_file
from common.data.reading import training_reading
from common.data.splits.copies import find_families, sketches_of
from common.methods.classifier.data.corrections import AUDIT_COLUMNS
from common.methods.classifier.data.items import Item, Labelled
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.data.targets import Targets
from common.methods.classifier.modalities.detection import open_modality
from common.methods.classifier.modalities.interface import Modality
from common.methods.classifier.novelty import Novelty, dealt, thinned
from common.methods.classifier.review.encoding import FrozenEncoder, with_frozen_encoder
from common.methods.classifier.review.sheets import sheets_of
from common.methods.classifier.review.suspicion import suspect
from common.methods.classifier.ridge.solving import most_solved, solve_head
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import leave_out_folds, read_labelled, with_window_groups
from common.models.ridge import prior_shifts

FEWEST_EXAMPLES, FEWEST_OUTLIERS = 10, 10
SMALL, VIEWS = 112, 2
"""The features of enlarged images are noisy, and cheap, so they are averaged over more views."""


def audit(config: InputSettings) -> None:
    """Rank the labels by how likely they are wrong, and list near-copies and outliers.

    It takes training's flags. --output names a folder.
    """
    output, reading = _checked_output(config), training_reading(config)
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
    splits = [name for name, own in parts.items() for _ in own] if len(parts) > 1 else []
    targets = Targets.of(items, scheme, ())
    held_out, novelty = _leave_out(config, modality, scheme, items, targets)
    review = Review(modality, items, _labels_as_text(scheme, items))
    files = review.copies() | review.outliers(novelty)
    suspicion = suspect(scheme, targets, held_out)
    labels = review.labels(suspicion.log_odds, suspicion.suggested, splits)
    for name, sample in (labels | files).items():
        write_file(output / name, sample.render())
    notice(
        f"{np.sum(suspicion.log_odds > 0):,} of {len(items):,} labels are likely wrong. "
        f"Wrote labels, copies and outliers to {output}, each as a table and a sheet.\n"
        "Correct the column label in a copy of labels.csv, and give that to training as --table."
    )


def _checked_output(config: InputSettings) -> Path:
    if not (config.data and config.output):
        raise UserError("audit needs --data, and --output for a folder of results.")
    output = check_output_folder(Path(config.output), config.data_sources)
    table, sheet = output / "labels.csv", output / "labels.png"
    is_given = expand_home(config.table or "").resolve() == table.resolve()
    if table.exists() and (
        is_given or not sheet.exists() or table.stat().st_mtime > sheet.stat().st_mtime
    ):
        raise UserError(f"{table} may hold your own labels. Choose another --output.")
    return output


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
    encoder, strata = FrozenEncoder(config, modality, items), np.array(scheme.strata(items))
    folds = leave_out_folds(with_window_groups(items), scheme, config.group_related)
    if any(len(set(folds[rows])) > 1 for rows in _groups_of(items)):
        notice("A class lies in one group alone, so examples are judged by their own group too.")
    parts = dealt(folds, strata.tolist(), math.ceil(len(items) / most_solved(modality, "standard")))
    held_out = torch.zeros(len(items), len(scheme.classes), dtype=torch.float64)
    novelty, example = np.zeros(len(items)), modality.batch(items.take([0]), None)
    are_small = modality.assets["modality"] == "images" and (config.image_size or 999) <= SMALL
    views = VIEWS if are_small or (config.effort == "best" and config.head == "ridge") else 0
    for part in np.unique(parts):
        rows = np.flatnonzero(parts == part).tolist()
        features, values = encoder(items.take(rows), views), targets.batch(rows)["targets"]
        teller = Novelty(features.shape[1], len(scheme.classes))
        novelty[rows] = teller.fit(thinned(features), strata[rows].tolist(), folds[rows])
        with quietly():
            ridge = solve_head(
                encoder.model, features, example, values, folds[rows], targets.known_at(rows)
            )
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
    """Write labels that read the same again. A distribution becomes its likeliest class."""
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
        self, log_odds: np.ndarray, suggested: Sequence[str], splits: Sequence[str]
    ) -> dict[str, Sample]:
        order = np.argsort(-log_odds, kind="stable").tolist()
        further: dict[str, Sequence[str]] = {"split": splits} if splits else {}
        if any(item.group not in ("", item.digest) for item in self.items):
            further["group"] = [item.group for item in self.items]
        cells = [(suggested[at], float(expit(log_odds[at])), int(log_odds[at] > 0)) for at in order]
        notes = [f"{self.texts[at]}, or {suggested[at]}?" for at in order]
        return self._files("labels", order, AUDIT_COLUMNS[2:], cells, notes, further)

    def copies(self) -> dict[str, Sample]:
        """List each copy beside the first of its family, those with different labels first."""
        items, texts = self.items, self.texts
        sketches = None if items[0].window else sketches_of(item.values for item in items)
        families = find_families([item.digest for item in items], sketches, texts).tolist()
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
            (item.name, self.texts[at], *own, *_times(item), *(c[at] for c in further.values()))
            for at, item, own in zip(order, items, cells, strict=True)
        ]
        table = Table(("name", "label", *header, *times, *further), rows)
        sheets = sheets_of(name, self.modality, items, notes) if notes else {}
        return {f"{name}.csv": table, **sheets}


def _times(item: Item) -> tuple[str, ...]:
    return (item.window.start, item.window.end) if item.window else ()
