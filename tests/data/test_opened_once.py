"""A run lists and reads its data once, though `auto` looks at it before `build` does."""

from collections import Counter

import numpy as np
import pytest
from harness import train

from common.data.files import listing
from common.data.sources import rows_by_split
from common.methods.vae.data.speech import SpeechReader
from common.series.io import examples

WORK = [
    (listing, "_list_files"),
    (rows_by_split, "lay_out"),
    (examples, "read_files"),
    (SpeechReader, "_decode"),
]


@pytest.mark.parametrize(
    ("recipe", "data", "flags"),
    [
        ("classifier", "photos", "--views 0"),
        ("classifier", "series", ""),
        ("classifier", "recordings", ""),
        ("retrieval", "photos", "--views 0 --embedding-size 8"),
        ("vae", "recordings", "--pairs 0 --val-fraction 0"),
        ("captioning", "sounds", "--sentence-model none"),
    ],
)
def test_each_kind_of_work_is_done_once(recipe, data, flags, run, request, monkeypatch, toys):
    calls = Counter()
    for owner, name in WORK:

        def counted(*arguments, name=name, work=getattr(owner, name)):  # noqa: B008
            calls[name] += 1
            return work(*arguments)

        monkeypatch.setattr(owner, name, counted)
    if data == "series":
        np.savez(path := run.with_name("a.npz"), x=np.eye(12), y=np.arange(12) % 2)
    else:
        path = request.getfixturevalue(data)
    train(recipe, run, "--data", path, "--steps 1 --batch-size 4", flags)
    assert "_list_files" in calls and set(calls.values()) == {1}
