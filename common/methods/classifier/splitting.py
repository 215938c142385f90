"""The classifier's training, validation and test data."""

from collections import Counter
from dataclasses import replace
from functools import partial

from common.core.config import Config
from common.core.console import notice
from common.core.errors import UserError, first_few
from common.data.labels import Label
from common.data.loading import DataSplits, load_splits
from common.data.reading import Listing, Reading
from common.data.sources import read_splits
from common.data.splits import hold_out, hold_out_groups, usual_fraction
from common.methods.classifier.dataset import Labelled
from common.methods.classifier.demo import generated_traces
from common.methods.classifier.hints import Hints
from common.methods.classifier.modalities import Modality
from common.methods.classifier.targets import LabelScheme

FEWEST_TO_CHOOSE_BY = 50


def read_parts(config: Config, modality: Modality, hints: Hints) -> dict[str, Labelled]:
    """Read `train`, and any `val` and `test` that the user has."""

    def read(source: str) -> dict[str, Labelled]:
        grouped = hints if source == config.data else replace(hints, group_column=None)
        return modality.read(source, grouped)

    return read_splits(config, read, generated_traces)


def load_labelled(
    config: Config,
    modality: Modality,
    parts: dict[str, Labelled],
    scheme: LabelScheme,
    by_group: bool,
    reading: Reading | None = None,
) -> DataSplits[Labelled]:
    """Keep the examples that have a label, and hold out some of each class where need be."""

    def hold_out_examples(items: Labelled) -> tuple[list[int], list[int]]:
        fraction = config.val_fraction
        if fraction is None:
            fraction = usual_fraction(len(items), "examples", "test" in parts)
        if reading:
            reading.groups.clear()  # they are held out here, where the classes are known too
        return _split_indices(items, scheme, fraction, config.seed, by_group)

    def describe(items: Labelled, is_demo: bool) -> Listing:
        return Listing(
            summary=f"{len(items):,} examples" + (" of generated traces" if is_demo else ""),
            names=[item.name for item in items],
            digests=[item.digest for item in items],
            groups=[_main_classes(item.label) for item in items],
            sizes=partial(modality.sizes, items),
        )

    data = load_splits(
        config,
        parts,
        reading,
        decode=lambda items, name: scheme.usable(items, f"the {name} examples"),
        hold_out=hold_out_examples,
        take=Labelled.take,
        describe=describe,
    )
    if data.val and len(data.val) < FEWEST_TO_CHOOSE_BY:
        notice("That is too few to choose a checkpoint by, so the last weights are exported.")
    return data


def _main_classes(label: Label) -> list[str]:
    return [name for name, weight in label.items() if 0 < weight == max(label.values())]


def _split_indices(
    whole: Labelled, scheme: LabelScheme, fraction: float, seed: int, by_group: bool
) -> tuple[list[int], list[int]]:
    truth = scheme.truth(whole)
    # An example of several classes counts for its rarest one.
    strata = (truth / (truth > 0).sum(0).clip(min=1) if scheme.mode == "multi" else truth).argmax(1)
    labels = strata.tolist()
    if not by_group:
        kept, held = hold_out(labels, fraction, seed)
        train_counts = Counter(labels[at] for at in kept)
        back = {labels[at]: at for at in held if not train_counts[labels[at]]}.values()
        return sorted([*kept, *back]), sorted(set(held) - set(back))
    if bare := [item.name for item in whole if not item.group]:
        raise UserError(
            f"--group-column is empty for {first_few(bare)}. Give every example a group."
        )
    kept, held = hold_out_groups(labels, [item.group for item in whole], fraction, seed)
    if fraction and not held:
        raise UserError(
            "No group can be held out without taking a whole class from training. Add groups, or "
            "use --val-fraction 0."
        )
    return kept, held
