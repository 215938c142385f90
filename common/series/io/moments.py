"""Telling from a header which columns are the moments of a series, and in what order."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from common.data.cells import Header, column_key

MOMENT_STEMS, CHANNEL_STEMS = ("", "t", "time"), ("ch", "chan", "channel", "sensor", "eeg", "emg")
NUMBERED = re.compile(r"(.*?)([+-]?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?)[\s_]*[(\[]?([a-zµ]{0,2})[)\]]?")
"""A column's stem, moment and unit, as in `t12`, `t-2`, `5e-05` or `0.5 s`."""
MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    "|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
DATES = (
    r"\d{1,4}([-/:.]\d{1,4}){2}.*",  # 2024-01-31, 00:30:15
    r"\d{4}[-/ ]?[qwm]\d\d?",  # 2024Q1
    r"\d{4}[-/]\d\d|\d\d/\d{4}",  # 2024-01
    r"\d+:\d\d.*",  # 00:30
    rf"(\d+[ -])?{MONTH}([ -]\d+)*",  # Jan 2024
)
DATED = re.compile(rf"(|[a-z_ ]*?[_ ]|[a-z](?=\d))({'|'.join(DATES)})")
"""A column's stem, and its date or time of day."""


def find_runs(columns: Sequence[str]) -> dict[str, list[str]]:
    """Return each channel's columns in the order of time: `a0, a1, b0, b1` are two channels."""
    runs: dict[tuple[str, str], list[tuple[float | None, str]]] = defaultdict(list)
    for column in columns:
        name = Header.typed(column).lower().replace("\N{MINUS SIGN}", "-")
        if dated := DATED.fullmatch(name):
            runs[dated[1].strip("_ "), ""].append((None, column))
        elif numbered := NUMBERED.fullmatch(name):
            moment = float(numbered[2].replace(",", "."))
            runs[column_key(numbered[1]).strip("_"), numbered[3]].append((moment, column))
        else:
            runs[column, ""].append((0.0, column))  # `t` beside `t-1` is the present

    kept = {key: run for key, run in runs.items() if len(run) > 1}
    stems = Counter(stem for stem, _ in kept)
    return {
        stem if stems[stem] == 1 else f"{stem}_{unit}": _in_order(run)
        for (stem, unit), run in kept.items()
    }


def _in_order(run: Sequence[tuple[float | None, str]]) -> list[str]:
    """Keep the file's order, but sort plain numbers, which a tool may have sorted as text."""
    moments = [moment for moment, _ in run if moment is not None]
    steps = np.diff(moments)
    is_steady = (steps > 0).all() or (steps < 0).all()
    if len(moments) < len(run) or (is_steady and min(moments) < 0):
        return [column for _, column in run]
    has_hyphens = max(moments) <= 0 and Header.typed(run[0][1])[0].isalpha()
    order = np.argsort(np.abs(moments) if has_hyphens else moments, kind="stable")
    return [run[at][1] for at in order]
