"""The classifier's training, validation and test data."""

from collections import Counter
from dataclasses import replace
from functools import partial

from common.core.config import Config
from common.core.console import notice
from common.core.errors import UserError, some
from common.data.intake import Listing
from common.data.labels import Label
from common.data.overview import announce
from common.data.sources import read_splits
from common.data.splits import hold_out, hold_out_groups, usual_fraction
from common.methods.classifier.dataset import Labelled
from common.methods.classifier.demo import generated_traces
from common.methods.classifier.hints import Hints
from common.methods.classifier.modalities import Modality
from common.methods.classifier.targets import Scheme

FEWEST_TO_CHOOSE_BY = 50


def read_parts(config: Config, modality: Modality, hints: Hints) -> dict[str, Labelled]:
    """`train`, and any `val` and `test` that the user has."""

    def read(source: str) -> dict[str, Labelled]:
        grouped = hints if source == config.data else replace(hints, group_column=None)
        return modality.read(source, grouped)

    return read_splits(config, read, generated_traces)


def split(
    config: Config, modality: Modality, parts: dict[str, Labelled], scheme: Scheme, by_group: bool
) -> tuple[Labelled, Labelled | None, Labelled | None]:
    """The examples that have a label. Without validation data, some of each class are held out."""
    parts = {name: scheme.usable(part, f"the {name} examples") for name, part in parts.items()}
    if "val" not in parts:
        whole, fraction = parts["train"], config.val_fraction
        if fraction is None:
            fraction = usual_fraction(len(whole), "examples", "test" in parts)
        sides = _sides(whole, scheme, fraction, config.seed, by_group)
        parts["train"], parts["val"] = map(whole.take, sides)

    def listing(name: str, items: Labelled) -> Listing:
        source = "" if config.data or name != "train" else " of generated traces"
        classes = [_main_classes(item.label) for item in items]
        names, digests = [item.name for item in items], [item.digest for item in items]
        sizes = partial(modality.sizes, items)
        return Listing(f"{len(items):,} examples{source}", names, digests, classes, sizes)

    announce({name: listing(name, part) for name, part in parts.items() if part}, bool(config.data))
    if 0 < len(parts["val"]) < FEWEST_TO_CHOOSE_BY:
        notice("That is too few to choose a checkpoint by, so the last weights are exported.")
    return parts["train"], parts["val"] or None, parts.get("test")


def _main_classes(label: Label) -> list[str]:
    return [name for name, weight in label.items() if 0 < weight == max(label.values())]


def _sides(
    whole: Labelled, scheme: Scheme, fraction: float, seed: int, by_group: bool
) -> tuple[list[int], list[int]]:
    truth = scheme.truth(whole)
    # An example of several classes counts for its rarest one.
    strata = (truth / (truth > 0).sum(0).clip(min=1) if scheme.mode == "multi" else truth).argmax(1)
    labels = strata.tolist()
    if not by_group:
        kept, held = hold_out(labels, fraction, seed)
        taught = Counter(labels[at] for at in kept)
        back = {labels[at]: at for at in held if not taught[labels[at]]}.values()
        return sorted([*kept, *back]), sorted(set(held) - set(back))
    if bare := [item.name for item in whole if not item.group]:
        raise UserError(f"--group-column is empty for {some(bare)}. Give every example a group.")
    kept, held = hold_out_groups(labels, [item.group for item in whole], fraction, seed)
    if fraction and not held:
        raise UserError(
            "No group can be held out without taking a whole class from training. Add groups, or "
            "use --val-fraction 0."
        )
    return kept, held
