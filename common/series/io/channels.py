"""Giving all of a source's recordings the same channels, matched by name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.core.errors import UserError, first_few
from common.data.cells import column_key
from common.data.reader_options import Hints
from common.series.io.recordings import LoggedSeries


def with_same_channels(recordings: Sequence[LoggedSeries], hints: Hints) -> list[LoggedSeries]:
    """Order every recording's channels by name, and drop columns that only describe it."""
    named = [own for own in recordings if own.channels]
    found: dict[str, str] = {}
    varying = set()
    for own in named:
        changes = np.fmin.reduce(own.values) < np.fmax.reduce(own.values)
        for name, is_varying in zip(own.channels, changes, strict=True):
            found.setdefault(key := column_key(name), name)
            varying.update([key] * int(is_varying))
    if wanted := hints.wanted_channels:
        found = {column_key(name): found.get(column_key(name), name) for name in wanted}
    elif varying and len(found) != hints.channels and (steady := found.keys() - varying):
        names = first_few([name for key, name in found.items() if key in steady])
        hints.reading.note(
            f"Not channels: the columns {names}, which never change within a recording."
        )
        found = {key: name for key, name in found.items() if key in varying}

    def aligned(own: LoggedSeries) -> LoggedSeries:
        places = {column_key(name): at for at, name in enumerate(own.channels)}
        if missing := [name for key, name in found.items() if key not in places]:
            raise missing_channels(own.where, missing, hints)
        if list(places) != list(found):
            own = replace(own, values=own.values[:, [places[key] for key in found]])
        return replace(own, channels=list(found.values()))

    return [aligned(own) if own.channels else own for own in recordings]


def missing_channels(where: str, missing: Sequence[str], hints: Hints) -> UserError:
    if hints.wanted_channels:
        rule = (
            f"The channels are matched by name, and must be {first_few(hints.wanted_channels, 12)}"
        )
        return UserError(f"{where} has no column {first_few(missing)}. {rule}.")
    return UserError(
        f"{where} has no column {first_few(missing)}, as others do. Give all the same channels, or "
        "name those to use with --input-key A,B,C."
    )
