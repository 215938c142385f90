"""The cache decodes only what is new, keeps to its limit, and can be pruned."""

import os
import shutil
import sys
import time
import zipfile

import numpy as np
import pytest
from harness import CLASSIFIER, ROOT, Job, assert_identical, tool, train

from common.core.errors import LocalError
from common.data.cache import files as cache_catalogue
from common.data.cache import files as cached_files
from common.data.examples import decode_usable
from common.data.files.listing import File, list_files
from common.data.reading import Reading, ReadingFlags

READ = ROOT / "tests/programs/read.py"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(100):
        (tmp_path / "data" / f"{number:03d}").write_text(str(number))
    return tmp_path / "data"


def load(files, **options):
    """Return the files' numbers, and those that were decoded at the start."""
    decoded = []

    def decode(raw):
        decoded.append(int(raw))
        return np.full(1000, int(raw))

    files = files if isinstance(files, list) else list_files(files, Reading())
    arrays = decode_usable(files, lambda f: f, decode, "test", Reading(ReadingFlags(**options)))[1]
    at_start = sorted(decoded)
    return [arrays[at][-1] for at in range(len(arrays))], at_start


def test_only_new_content_is_decoded(data, tmp_path):
    numbers = list(range(100))
    assert load(data) == (numbers, numbers)
    (data / "100").write_text("100")
    (data / "005").write_text("555")
    (data / "000").unlink()
    numbers = [1, 2, 3, 4, 555, *range(6, 101)]
    assert load(data) == (numbers, [100, 555])
    (data / "007").chmod(0o600)
    moved = data.rename(tmp_path / "moved")
    assert load(moved) == (numbers, [])
    zipped = shutil.make_archive(tmp_path / "zipped", "zip", moved)
    assert load(tmp_path / zipped) == (numbers, [])


def test_a_file_that_is_known_is_not_read_again(data):
    load(data)
    unread = [
        File(f.name, f.where, f.stamp, pytest.fail, True) for f in list_files(data, Reading())
    ]
    assert load(unread) == (list(range(100)), [])


def test_files_with_one_stamp_are_told_apart():
    files = [File("a", "a", "v1", lambda n=n: str(n).encode()) for n in range(3)]
    assert [load(files)[0], load(files)[0]] == [[0, 1, 2]] * 2


def test_many_additions_end_in_few_tables(data, monkeypatch):
    monkeypatch.setattr(cached_files, "MAX_SMALL_TABLES", 3)
    load(data)
    for number in range(100, 110):
        (data / str(number)).write_text(str(number))
        assert load(data) == (list(range(number + 1)), [number])
    arrays = decode_usable(
        list_files(data, Reading()), lambda f: f, pytest.fail, "test", Reading()
    )[1]
    assert len(arrays._tables) <= 3


def test_a_cut_off_preparation_keeps_its_full_tables(data, monkeypatch):
    monkeypatch.setattr(cache_catalogue, "TABLE_BYTES", 30 * 8000)
    files = list_files(data, Reading())
    with pytest.raises(ZeroDivisionError):
        load([*files[:70], File("x", "x", "", lambda: 1 / 0)])
    assert load(files) == (list(range(100)), list(range(60, 100)))


def test_files_beyond_the_limit_are_not_stored(data, cache, tmp_path):
    numbers, limit = list(range(100)), 30 * 8000 / 1e9
    assert load(data, cache_gb=limit) == (numbers, numbers)
    assert sum(path.stat().st_size for path in cache.glob("*.arrow")) < 31 * 8000
    moved = data.rename(tmp_path / "moved")
    assert load(moved, cache_gb=limit) == (numbers, [])
    reading = Reading(ReadingFlags(cache_gb=limit))
    arrays = decode_usable(list_files(moved, Reading()), lambda f: f, pytest.fail, "test", reading)[
        1
    ]
    (moved / "099").write_text("7")
    with pytest.raises(LocalError, match="099 has changed"):
        arrays[99]
    (moved / "099").write_text("99")
    assert load(moved) == (numbers, list(range(30, 100)))


def test_an_archive_s_members_are_stored_whatever_the_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("a", "1")
    load(tmp_path / "data.zip", cache_gb=1e-9)
    files = list_files(tmp_path / "data.zip", Reading())
    assert decode_usable(files, lambda f: f, pytest.fail, "test", Reading())[1][0][0] == 1


def test_the_limit_changes_no_weight(pictures, tmp_path):
    flags = "--width 4 --steps 4 --batch-size 8 --data", pictures
    lean = train(CLASSIFIER, tmp_path / "lean", *flags, "--cache-gb 0.0001 --workers 1")
    assert_identical(train(CLASSIFIER, tmp_path / "stored", *flags), lean)


@pytest.mark.slow
def test_pruning_spares_what_a_live_command_uses_and_what_is_not_ours(
    data, cache, tmp_path, capsys
):
    (other := tmp_path / "other").mkdir()
    (other / "a").write_text("5000")
    with Job([sys.executable, READ, "cache", other], tmp_path / "done") as job:
        assert job.wait() == 0
    (unused,) = cache.glob("*.arrow")
    (cache / "notes.arrow").write_text("mine")
    with Job([sys.executable, READ, "cache", data], tmp_path / "live", STAY="1") as job:
        job.until(lambda: "decoded 100" in job.output)
        (used,) = set(cache.glob("*-*.arrow")) - {unused}
        assert tool("cache --prune --older-than 1") == 0 and unused.exists()
        os.utime(unused, (time.time() - 2 * 86_400,) * 2)
        assert tool("cache --prune --older-than 1") == 0 and not unused.exists()
        assert tool("cache --prune") == 0 and used.exists()
        assert "decoded files" in capsys.readouterr().out
    assert tool("cache --prune") == 0
    assert sorted(path.name for path in cache.iterdir()) == ["in-use", "notes.arrow"]
