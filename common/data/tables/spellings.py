"""Which labels are one class in several spellings, and which are no label at all."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from common.core.errors import first_few
from common.data.cells import MISSING, is_number, label_key
from common.data.reading import Reading
from common.data.tables.labels import MAX_CLASSES

NO_LABEL = re.compile(r"#N/A|[Nn]/[Aa]|NaN|nan|NAN|<NA>|#(VALUE!|REF!|DIV/0!|NAME\?|NUM!)")
UNLABELLED = re.compile(
    r"(?i)_*(no[ _-]?labels?|(un|not[ _-]?)(labell?ed|annotated)|unsorted|to[ _-]?label)_*"
)
"""Where labelling tools put what has no label yet."""
NO_NUMBER = (*MISSING, "-", "unknown", "missing")
"""Among numbers, these are no label either, unless they are as common as one of a few classes."""
SHORT_WORDS = ("ok", "no", "ng", "on", "up", "go", "in")
RAREST_CASE = 0.2
"""A letter in its other case is a slip, if it is rarer than this beside the usual one."""


def spellings(
    names: Iterable[str], known: Collection[str] = (), finds_unlabelled: bool = True
) -> dict[str, str]:
    """Return the names that stand for another: for one of `known`, else the commonest spelling.

    One that is no label stands for the empty name.
    """
    counts = Counter(filter(None, names))
    others = [name for name in known or counts if name.lower() not in NO_NUMBER]
    are_numbers = len(others) > 1 and all(map(is_number, others))
    are_many = len(others) > MAX_CLASSES

    # Beside `torn_label`, `no_label` is one of a bottle's faults.
    is_about_labels = any("label" in n.lower() and not UNLABELLED.fullmatch(n) for n in others)

    def is_no_label(name: str) -> bool:
        if UNLABELLED.fullmatch(name):
            return finds_unlabelled and not is_about_labels
        if not (are_numbers and name.lower() in NO_NUMBER):
            return bool(NO_LABEL.fullmatch(name))
        is_rare = 2 * counts[name] < counts.total() / len(counts)
        return bool(known or are_many or is_rare or NO_LABEL.fullmatch(name))

    changes = dict.fromkeys(filter(is_no_label, counts.keys() - set(known)), "")
    alike: dict[str, list[str]] = defaultdict(list)
    for name in known or sorted(counts.keys() - changes.keys(), key=lambda n: (-counts[n], n)):
        alike[label_key(name)].append(name)
    if known:
        new = counts.keys() - set(known)
        return changes | {n: variants[0] for n in new if len(variants := alike[label_key(n)]) == 1}
    clashes = [variants for variants in alike.values() if len(variants) > 1]
    if len(alike) == 1 and clashes and len({name.strip() for name in clashes[0]}) == 2:
        return changes  # as one class they would leave nothing to learn
    letters = [clashe for clashe in clashes if _differ_as_letters(clashe)]
    common = sum(counts[letter[1]] >= RAREST_CASE * counts[letter[0]] for letter in letters)
    if 2 * common >= len(letters):
        clashes = [clashe for clashe in clashes if clashe not in letters]
    return changes | {name: clashe[0] for clashe in clashes for name in clashe[1:]}


def _differ_as_letters(names: Sequence[str]) -> bool:
    """Whether names differ only in the case of words such as `a` or `Aa`, which are symbols."""
    words = zip(*(re.findall(r"[^\W\d_]+", name) for name in names), strict=False)
    differing = [word[0].lower() for word in words if len(set(word)) > 1]
    return bool(differing) and all(len(word) < 3 and word not in SHORT_WORDS for word in differing)


def note_spellings(changes: dict[str, str], reading: Reading) -> None:
    """Tell the user which labels were read as one class, and which as no label."""
    if merged := [
        f"{name!r} as {spelling!r}" for name, spelling in sorted(changes.items()) if spelling
    ]:
        reading.note(f"Labels: read {first_few(merged)}. --no-tidy-labels keeps them apart.")
    if missing := [repr(name) for name, spelling in sorted(changes.items()) if not spelling]:
        reading.note(f"Labels: {first_few(missing)} is no label. --no-tidy-labels keeps it.")


def tidy_names(names: Sequence[str], reading: Reading, known: Collection[str] = ()) -> list[str]:
    """Return each example's class or speaker in one spelling, which is empty where it has none."""
    changes = spellings(names, known, reading.checks_labels) if reading.tidies_labels else {}
    note_spellings(changes, reading)
    return [changes.get(name, name) for name in names]
