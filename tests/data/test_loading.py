"""Readers get their options and return what they left out, also outside a command."""

import shutil
from functools import partial

import pytest
from harness import image_reader

from common import Config, UserError
from common.data.reading import training_reading
from common.data.splits.holding_out import hold_out


def test_a_reader_obeys_its_own_options_and_returns_what_it_left_out(pictures, tmp_path):
    folder = shutil.copytree(pictures, tmp_path / "pictures")
    (folder / "3/broken.png").write_bytes(b"no picture")
    (folder / "notes.pdf").write_bytes(b"")

    def load(**settings):
        config = Config(data=str(folder), **settings)
        reader = image_reader(training_reading(config))
        return reader.load(config, list, partial(hold_out, fraction=0.25, seed=0))

    with pytest.raises(UserError, match="--skip-bad-files"):
        load()
    data = load(skip_bad_files=True)
    assert (len(data.train), len(data.val), data.test) == (90, 30, None)
    assert list(data.reading.report.skipped) == [str(folder / "3/broken.png")]
    assert list(data.reading.report.ignored) == [str(folder / "notes.pdf")]
