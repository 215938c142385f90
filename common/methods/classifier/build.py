"""The parts that the classifier's settings describe."""

from collections.abc import Sequence

from common.data.reading import Reading
from common.methods.classifier.hints import Hints
from common.methods.classifier.settings import InputSettings


def make_hints(
    config: InputSettings, classes: Sequence[str] = (), reading: Reading | None = None
) -> Hints:
    return Hints(
        input_key=config.input_key,
        label_key=config.label_key or config.label_column,
        group_column=config.group_column,
        separators=config.label_separators,
        channel_axis=config.channel_axis,
        classes=classes,
        reading=reading,
    )
