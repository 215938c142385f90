"""A list of examples as something to look at or, for sounds, to hear."""

from collections.abc import Sequence

from common.core.samples import Message, Sample
from common.data.examples import Item
from common.encoding.modality import Modality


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
