"""Limits, damaged files, and a cache that is interrupted or shared."""

import io
import os
import pickle
import struct
import sys
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from harness import ROOT, Job, decode_files, finish
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

from common import Config, UserError
from common.audio.files import decode_audio
from common.data.examples import decode_usable
from common.data.files.listing import Unreadable, list_files
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading, ReadingFlags
from common.methods.captioning.data import read_captioned
from common.methods.vae.data.adain_features import load_arrays
from common.series.inputs import read_series
from common.settings.files import make_config, read_config_file
from common.vision.files import open_image

READ = ROOT / "tests/programs/read.py"


def written(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


@pytest.mark.slow
def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16_000, 16_000, 1, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(2001 * 16_000)))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    soundfile.write(tmp_path / "b.flac", np.zeros(100 * 3600 * 7, np.int16), 100)
    with zipfile.ZipFile(tmp_path / "c.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(1000))
        archive.filelist[0].file_size = 3 * 10**9
    (tmp_path / "d.npz").write_bytes((tmp_path / "c.zip").read_bytes())
    (tmp_path / "e.yaml").write_text("lr: " + "[" * 1000)
    (tmp_path / "f.pkl").write_bytes(b"\x80\x04}r\xff\xff\xff\x7f.")
    os.mkfifo(tmp_path / "g.wav")
    files = sorted(tmp_path.iterdir())
    status, output = finish([sys.executable, READ, "limits", *files], tmp_path)
    assert status == 0, output
    expected = "250 million pixels", "6 hours", "3.0 GB", "3.0 GB", "too deep", "damaged", "a pipe"
    for words, line in zip(expected, output.splitlines(), strict=True):
        assert words in line


def test_a_tilde_that_names_no_home_is_part_of_the_name():
    assert make_config(Config, {"data": "~old data"}).data == "~old data"


def test_a_zip_writes_nothing_whatever_its_names(tmp_path):
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in/a.zip", "w") as archive:
        archive.writestr("../out.png", "x")
    files = list_files(tmp_path / "in/a.zip", Reading())
    assert decode_files(files, lambda raw: np.frombuffer(raw, "B"), "names")[0].tobytes() == b"x"
    assert [path.name for path in tmp_path.rglob("*.*")] == ["a.zip"]


def series(path):
    for items in read_series(str(path), ReaderOptions(Reading())).values():
        assert all(item.values.dtype == np.float32 and item.values.size for item in items)


def captions(path):
    (path.parent / "a.wav").touch()
    assert read_captioned(str(path), None, Reading())


WHOLE = {
    "a.csv": (b'name,label,t0,t1,t2\na,"x;y",1.5,2,3\nb,z,4,,6\n', series),
    "b.csv": (b'p_a;p_b;signal\n0,5;0,5;"[1, 2, 3]"\n', series),
    "a.tsv": (b"1\t0.5\t0.7\n2\t0.1\tNaN\n", series),
    "a.ts": (b"@classLabel true a b\n@data\n1,2:3,?:a\n", series),
    "a.npz": (written(lambda file: np.savez(file, x=np.ones((2, 3)), y=[0, 1])), series),
    "a.parquet": (
        written(lambda file: parquet.write_table(pa.table({"x": [[1.0, 2]]}), file)),
        series,
    ),
    "a.zip": (
        written(lambda file: np.savez_compressed(file, x=np.ones(9))),
        lambda path: [file.read() for file in list_files(path, Reading())],
    ),
    "c.csv": (b'file_name,caption_1\na.wav,"A dog, far."\n', captions),
    "c.jsonl": (b'{"youtube_id": "a", "start_time": 3, "captions": ["x"]}', captions),
    "a.yaml": (
        b"lr: 1e-3\nbetas: [0.9, 0.99]\ndata: ~/a\n",
        lambda path: make_config(Config, read_config_file(Config, path)),
    ),
    "a.pkl": (
        pickle.dumps({"a": np.ones((2, 2))}),
        lambda path: load_arrays(path.read_bytes(), "a"),
    ),
    "a.png": (
        written(lambda file: Image.new("P", (3, 3)).save(file, "PNG")),
        lambda path: open_image(path.read_bytes()),
    ),
    "a.wav": (
        written(lambda file: soundfile.write(file, np.zeros(9), 8000, format="WAV")),
        lambda path: decode_audio(path, 16_000),
    ),
}
PIECES = st.binary(max_size=4) | st.sampled_from(
    [b"[", b"]", b",", b":", b"\n", b'"', b"~", b"\0", b"-", b"e99"]
)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE)
@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), PIECES), max_size=4),
    st.none() | st.binary(),
)
def test_any_bytes_give_data_or_our_own_error(tmp_path_factory, name, edits, noise):
    """Whole files with a few changes reach much further into a parser than noise does."""
    content, read = WHOLE[name]
    for share, removed, piece in edits:
        at = int(share * len(content))
        content = content[:at] + piece + content[at + removed :]
    # A table's files are sought in the two folders above it, which must not hold other tests'.
    path = tmp_path_factory.getbasetemp() / f"any-{name}" / "a" / "b" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    for data in (content, noise or b""):
        path.write_bytes(data)
        try:
            read(path)
        except (UserError, Unreadable) as error:
            assert data != WHOLE[name][0], error


def test_a_failure_is_not_cached_and_the_rest_is(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    decoded, failing = [], {b"b"}

    def decode(raw):
        decoded.append(raw)
        if raw in failing:
            raise Unreadable("is out of reach")
        return np.frombuffer(raw, "B")

    def load(**options):
        decoded.clear()
        reading = Reading(ReadingFlags(**options))
        files = list_files(tmp_path, reading)
        files, arrays = decode_usable(files, lambda file: file, decode, "failing", reading)
        return [(file.name, arrays[at].tobytes().decode()) for at, file in enumerate(files)]

    with pytest.raises(UserError, match="b is out of reach"):
        load()
    assert (load(skip_bad_files=True), decoded) == ([("a", "a"), ("c", "c")], [b"b"])
    failing.clear()
    assert load() == [(name, name) for name in "abc"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_killed_preparation_and_two_at_once_leave_the_right_cache(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(200):
        (data / f"{number:03d}").write_text(str(number))
    command, cache = [sys.executable, READ, "cache", data], tmp_path / "cache"
    with Job(command, tmp_path / "killed", LOCKSTEP_CACHE=cache, HANG_AT="150") as job:
        job.until(lambda: "hanging" in job.output)
        with (
            Job(command, tmp_path / "one", LOCKSTEP_CACHE=cache) as one,
            Job(command, tmp_path / "two", LOCKSTEP_CACHE=cache) as two,
        ):
            job.until(lambda: "started" in one.output and "started" in two.output)
            assert not list(cache.glob("*.arrow"))
            job.process.kill()
            assert (one.wait(), two.wait()) == (0, 0)
    ends = sorted(other.output.splitlines()[-1] for other in (one, two))
    assert ends == [f"decoded {count}, sum {sum(range(200))}" for count in (0, 200)]
    assert sorted(path.suffix for path in cache.iterdir() if path.is_file()) == [
        ".arrow",
        ".list",
        ".lock",
    ]
