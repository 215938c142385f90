"""What a recipe is about to train on: the warnings that training prints, and `inspect`'s report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from common.core.console import notice
from common.core.errors import first_few
from common.data.reading import Listing, Reading

ORDER = ("train", "val", "test")
MAX_GROUPS = 40
MAX_NAMED = 20


def describe_range(what: str, values: Sequence[float], unit: str = "") -> str:
    """Describe some values by their least, median and greatest."""
    least, middle, limit = (f"{value:.4g}" for value in np.percentile(values, (0, 50, 100)))
    return f"{what}: " + (
        least + unit if least == limit else f"{least} to {limit}{unit}, median {middle}"
    )


def announce(listings: Mapping[str, Listing], is_users: bool, reading: Reading) -> None:
    """Print the short form, or keep the listings for `inspect`."""
    listings = {name: listings[name] for name in ORDER if name in listings}
    if is_users:
        for note in reading.report.notes:
            notice(note)
    if reading.is_inspected:
        reading.report.listings.update(listings)
        return
    for split, listing in listings.items():
        left_out = reading.report.left_out.get(split)
        notice(
            f"{split}: {listing.summary}" + (f", less {left_out:,} left out" if left_out else "")
        )
    for reason, places in _by_reason(reading.report.ignored).items():
        notice(f"Ignored {reason} ({len(places):,}): {first_few(places, 3)}.")
    if not is_users:
        return
    for title, pairs in _repeats(listings):
        if any(title.startswith(f"examples of {split}") for split in reading.report.left_out):
            continue  # which has been said
        notice(f"Found {title} ({len(pairs):,}): {first_few(pairs, 2)}. `inspect` lists more.")


def report(reading: Reading) -> Iterator[str]:
    """Yield the lines of `inspect`'s report."""
    for split, listing in reading.report.listings.items():
        yield f"{split}: {listing.summary}"
        yield from (f"  {line}" for line in listing.sizes())
    yield from _counts(reading.report.listings)
    sections = [
        (f"ignored {why}", places) for why, places in _by_reason(reading.report.ignored).items()
    ]
    if reading.report.skipped:
        sections.append(("files that cannot be used", list(reading.report.skipped.values())))
    repeats = list(_repeats(reading.report.listings))
    for title, lines in (*sections, *repeats):
        yield f"\n{title.capitalize()} ({len(lines):,}):"
        yield from (f"  {line}" for line in lines[:MAX_NAMED])
        if len(lines) > MAX_NAMED:
            yield f"  and {len(lines) - MAX_NAMED:,} more"
    if reading.report.listings and not repeats:
        yield "\nNo example occurs twice, within a split or across them."


def _by_reason(ignored: Mapping[str, str]) -> dict[str, list[str]]:
    places: dict[str, list[str]] = {}
    for place, reason in sorted(ignored.items()):
        places.setdefault(reason, []).append(place)
    return places


def _repeats(listings: Mapping[str, Listing]) -> Iterator[tuple[str, list[str]]]:
    """Find examples with the same bytes, within a split and between training and another."""
    train_names: dict[str, str] = {}
    for split, listing in listings.items():
        seen: dict[str, str] = {}
        twins = []
        leaks = []
        for name, digest in zip(listing.names, listing.digests, strict=True):
            if digest in seen:
                twins.append(f"{name} = {seen[digest]}")
            if digest in train_names:
                leaks.append(f"{name} = {train_names[digest]}")
            seen.setdefault(digest, name)
        if twins:
            yield f"duplicates in {split}", twins
        if leaks:
            yield f"examples of {split} that are trained on too", leaks
        if split == "train":
            train_names = seen


def _counts(listings: Mapping[str, Listing]) -> Iterator[str]:
    """Yield a line for each class or speaker. Of many, only the largest and the smallest."""
    counts = {
        split: Counter(group or "(none)" for labels in listing.classes for group in labels)
        for split, listing in listings.items()
    }
    groups = [group for group, _ in sum(counts.values(), Counter[str]()).most_common()]
    if not set(groups) - {"(none)"}:
        return
    yield "\n" + "".join(f"{split:>9}" for split in counts)
    for place, group in enumerate(groups):
        if min(place, len(groups) - 1 - place) < MAX_GROUPS // 2:
            yield "".join(f"{count[group]:>9,}" for count in counts.values()) + f"  {group}"
        elif place == MAX_GROUPS // 2:
            yield f"{'':>{9 * len(counts)}}  and {len(groups) - MAX_GROUPS:,} more"
