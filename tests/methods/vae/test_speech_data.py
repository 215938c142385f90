"""Every form of `--data` against the plain folder, and the cache."""

import csv
import io
import os
import shutil
import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from harness import call, decode_files
from hypothesis import given
from hypothesis import strategies as st

from common import Config, UserError
from common.audio.files import decode_audio
from common.audio.spectrogram import LogMel
from common.data.files.listing import File, list_files
from common.data.reading import Reading, ReadingFlags
from common.data.tables.formats import read_any_table
from common.methods.vae.data.speech import SpeechReader, load_speech


def new_reader():
    return SpeechReader(LogMel(), Reading())


def splits_of(config):
    data = load_speech(config, new_reader())
    return data.train, data.val, data.test


def content(source):
    return [(r.speaker, r.values.tobytes()) for r in new_reader().read(str(source))]


@pytest.fixture
def folder(recordings, tmp_path):
    return shutil.copytree(recordings, tmp_path / "speech")


def waves(folder):
    return sorted(folder.rglob("*.wav"))


def as_table(folder):
    audio = [{"bytes": path.read_bytes(), "path": path.name} for path in waves(folder)]
    return pa.table({"audio": audio, "speaker_id": [path.parent.name for path in waves(folder)]})


def test_speakers_come_from_sub_folders_and_nothing_is_written_beside_them(folder):
    before = sorted(folder.parent.rglob("*"))
    speech = new_reader().read(str(folder))
    assert [r.speaker for r in speech] == ["alto"] * 4 + ["bass"] * 4 + ["child"] * 4
    expected = np.maximum(LogMel()(soundfile.read(folder / speech[5].name)[0]), -5)
    assert np.allclose(speech[5].values, expected, atol=4e-3)
    assert not speech[5].values.flags.writeable
    assert sorted(folder.parent.rglob("*")) == before


def test_a_wrapped_zip_with_litter_equals_the_folder(folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "speech.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in reversed(waves(folder)):
            name = f"my speech/{path.parent.name}/take 1/test_{path.stem}.WAV"
            archive.write(path, name)
            archive.writestr(f"__MACOSX/{name}", "litter")
        archive.writestr("my speech/bass/._a.wav", "litter")
        archive.writestr("README.txt", "hello")
    assert content(tmp_path / "speech.zip") == content(folder)
    assert (
        new_reader().read(str(tmp_path / "speech.zip")).fingerprint()
        == new_reader().read(str(folder)).fingerprint()
    )


def test_a_link_loop_is_not_followed(folder, recordings):
    (folder / "bass/loop").symlink_to(folder)
    assert content(folder) == content(recordings)


@pytest.mark.parametrize(
    ("delimiter", "encoding", "title"),
    [(",", "utf-8", ""), (";", "utf-16", "Our takes\r\n\r\n"), ("\t", "cp1252", "")],
)
def test_metadata_names_the_speakers_as_typed(folder, delimiter, encoding, title):
    names = {"alto": "007", "bass": "NA", "child": "Zoé, jr"}
    text = io.StringIO()
    rows = [(f"{p.parent.name}\\{p.name}", names[p.parent.name]) for p in waves(folder)]
    csv.writer(text, delimiter=delimiter).writerows([("File Name", " Speaker"), (), *rows[::-1]])
    (folder / "metadata.csv").write_bytes((title + text.getvalue()).encode(encoding))
    assert [r.speaker for r in new_reader().read(str(folder))] == [speaker for _, speaker in rows]


def test_rows_without_a_file_and_files_without_a_row_are_named(folder, capsys):
    (folder / "metadata.csv").write_text("file_name,who\nalto/aus_0.wav,ann\ngone.wav,bob\n")
    speech = SpeechReader(LogMel(), Reading(), speaker_column="Who").read(str(folder))
    assert [r.speaker for r in speech[:2]] == ["ann", "alto"]
    said = capsys.readouterr().err
    assert "have no file: gone.wav" in said
    assert "11 files have no row" in said
    with pytest.raises(UserError, match="no such column. It has file_name, who"):  # noqa: RUF043
        SpeechReader(LogMel(), Reading(), speaker_column="talker").read(str(folder))
    for trained_with, speaker in (("who", "ann"), ("talker", "alto")):
        reader = SpeechReader(LogMel(), Reading(), trained_with).for_other_data(None, None)
        assert reader.read(str(folder))[0].speaker == speaker


def test_parquet_and_a_saved_dataset_equal_the_folder(folder, tmp_path):
    pq.write_table(as_table(folder), tmp_path / "speech.parquet")
    assert content(tmp_path / "speech.parquet") == content(folder)

    dataset = datasets.Dataset(as_table(folder)).class_encode_column("speaker_id")
    dataset.cast_column("audio", datasets.Audio(decode=False)).save_to_disk(tmp_path / "saved")
    assert content(tmp_path / "saved") == content(folder)

    pq.write_table(as_table(folder).slice(0, 5), tmp_path / "speech.parquet")
    assert content(tmp_path / "speech.parquet") == content(folder)[:5]


def test_a_table_of_paths_equals_the_folder(folder, tmp_path):
    paths = [str(path.relative_to(tmp_path)) for path in waves(folder)]
    speakers = [path.parent.name for path in waves(folder)]
    pq.write_table(pa.table({"path": paths, "speaker": speakers}), tmp_path / "list.parquet")
    assert content(tmp_path / "list.parquet") == content(folder)


@pytest.mark.parametrize("form", ["folders", "parquet"])
def test_splits_in_the_data_are_splits(folder, tmp_path, form):
    data = tmp_path / "split"
    data.mkdir()
    for name, rows in (
        ("train", slice(0, 7)),
        ("validation", slice(7, 10)),
        ("test", slice(10, 12)),
    ):
        if form == "parquet":
            pq.write_table(as_table(folder)[rows], data / f"{name}-00000-of-00001.parquet")
        for path in waves(folder)[rows] if form == "folders" else ():
            (data / name / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, data / name / path.parent.name)
    train, val, test = splits_of(Config(data=str(data)))
    assert [len(part) for part in (train, val, test)] == [7, 3, 2]
    assert [r.speaker for r in val] == ["bass", "child", "child"]
    assert splits_of(Config(data=str(data), val_fraction=0))[1] is None


def test_validation_is_held_out_of_training(folder):
    train, val, test = splits_of(Config(data=str(folder), val_fraction=0.25))
    assert sorted(r.speaker for r in val) == ["alto", "bass", "child"]
    assert len({r.name for r in train + val}) == len(train) + len(val) == 12
    assert test is None


def test_the_cache_decodes_once_and_notices_changed_files_and_settings(folder):
    decoded = []

    def load(settings="one"):
        decoded.clear()
        decode = lambda raw: decoded.append(1) or np.frombuffer(raw[-6:], np.uint8).reshape(2, 3)  # noqa: E731
        return decode_files(list_files(folder, Reading()), decode, settings)[0].tobytes(), len(
            decoded
        )

    path = waves(folder)[0]
    raw, stat = path.read_bytes(), path.stat()
    assert [load(), load(), load("two")] == [(raw[-6:], 12), (raw[-6:], 0), (raw[-6:], 12)]
    path.write_bytes(raw[:-6] + b"abcdef")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load() == (b"abcdef", 1)


def test_a_cut_cache_is_made_again(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    expected = content(folder)
    (path,) = (tmp_path / "cache").glob("*.arrow")
    path.write_bytes(path.read_bytes()[:5000])
    assert content(folder) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("speach", "speach does not exist. Did you mean speech?"),
        ("empty", "empty holds no audio files: it is empty"),
        ("notes.txt", "notes.txt is not audio"),
        ("speech", "bass/[b]page.wav is not audio (it holds HTML)"),
        ("cut.zip", "cut.zip is not a whole zip file"),
        ("cut.parquet", "cut.parquet cannot be read as Parquet"),
        ("numbers.parquet", "numbers.parquet has no column of audio"),
        ("nobody/nothing", "nobody/nothing does not exist"),
    ],
)
def test_bad_data_gets_one_message_and_status_2(
    folder, tmp_path, monkeypatch, capsys, name, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for file in ("notes.txt", "cut.zip", "cut.parquet"):
        (tmp_path / file).write_text("PK not what it seems")
    (folder / "bass/[b]page.wav").write_text("<!DOCTYPE html>")
    pq.write_table(pa.table({"x": [1]}), tmp_path / "numbers.parquet")
    assert call("vae", "--data", name) == 2
    _, line = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_all_bad_files_are_listed_together(folder):
    (folder / "alto/empty.wav").touch()
    (folder / "bass/lost.wav").symlink_to(folder / "nowhere")
    soundfile.write(folder / "child/nan.wav", [0.0, np.nan], 8000, "FLOAT")
    with pytest.raises(UserError, match=r"(?s)3 files .*is empty.*cannot be read.*not numbers"):
        new_reader().read(str(folder))


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (16000, 2), (44100, 3)])
def test_any_rate_and_channel_count_gives_the_same_tone(rate, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(5 * rate) / rate)

    file = io.BytesIO()
    soundfile.write(file, np.outer(tone(rate), np.ones(channels)), rate, format="FLAC")
    wave = decode_audio(file.getvalue(), 16000)
    assert len(wave) == 80000
    assert np.abs(wave - tone(16000))[500:-500].max() < 1e-3


def test_real_files_decode_to_their_duration(real_data):
    with zipfile.ZipFile(real_data / "decoding/audio.zip") as archive:
        rows = list(csv.DictReader((real_data / "decoding/audio.csv").read_text().splitlines()))
        assert len(rows) == 26
        for row in rows:
            raw = archive.read(row["file_name"])
            wave, slack = decode_audio(raw, 16000), 400 if row["file_name"].endswith(".m4a") else 1
            assert abs(len(wave) - int(row["frames"]) * 16000 / int(row["rate"])) <= slack
            assert np.isfinite(LogMel()(wave)).all()


def test_real_corpora_have_their_documented_speakers(real_data):
    digits = SpeechReader(LogMel(), Reading(), words_column="digit").read(
        str(real_data / "fsdd/test.zip")
    )
    assert [len(voice) for voice in digits.voices] == [50] * 6
    assert all(r.name.startswith(f"{r.speaker}/{r.words}_") for r in digits)
    assert [len(v) for v in new_reader().read(str(real_data / "librispeech/test.zip")).voices] == [
        10
    ] * 6


@given(
    st.one_of(
        st.binary(), st.text('file,;"\n\r\0a', max_size=30).map(lambda t: f"file{t}".encode())
    )
)
def test_any_bytes_are_a_table_or_our_own_error(raw):
    try:
        file = File("table.csv", "table.csv", "", lambda: raw)
        rows = read_any_table(file, ReadingFlags(), lambda _: False).rows
        assert all(isinstance(cell, str) for row in rows for cell in row.values())
    except UserError as error:
        assert "table.csv" in str(error)
