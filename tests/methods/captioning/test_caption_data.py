"""The layouts that captioned recordings come in."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from harness import CAPTIONING, build, train, write_table
from pyarrow import parquet

from common import UserError
from common.api import load_predictor
from common.data.reading import Reading
from common.methods.captioning.data import read_captioned


def found(source, column=None):
    splits = read_captioned(str(source), column, Reading()).items()
    return {split: {clip.name: clip.captions for clip in clips} for split, clips in splits}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.fixture
def clotho(tmp_path):
    """One name occurs in two splits, as some do in Clotho."""
    header = ("file_name", "caption_1", "caption_2")
    touch(tmp_path, "development/a b.wav", "development/same.wav", "evaluation/same.wav")
    rows = ("same.wav", "d1", "d2"), ("a b.wav", "x, y", "")
    write_table(tmp_path / "clotho_captions_development.csv", header, *rows)
    write_table(tmp_path / "clotho_captions_evaluation.csv", header, ("same.wav", "e1", "e2"))
    write_table(tmp_path / "clotho_metadata_development.csv", ("file_name", "license"), ("a", "b"))
    return tmp_path


def test_clotho_whole_zipped_by_folder_and_by_table(clotho, tmp_path_factory, capsys):
    train, test = {"same.wav": ["d1", "d2"], "a b.wav": ["x, y"]}, {"same.wav": ["e1", "e2"]}
    zipped = shutil.make_archive(tmp_path_factory.mktemp("zip") / "clotho", "zip", clotho)
    assert found(clotho) == found(zipped) == {"train": train, "test": test}
    assert found(clotho / "development") == {"train": train}
    assert found(clotho / "evaluation") == {"test": test}
    assert found(clotho / "clotho_captions_evaluation.csv") == {"test": test}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "file", ["-vid.wav", "Y-vid.wav", "-vid_30.flac", "-vid_30000_40000.wav", "7.ogg"]
)
def test_audiocaps_under_each_tools_file_names(tmp_path, capsys, file):
    touch(tmp_path, f"val/{file}")
    rows = (7, "-vid", 30, "one"), (7, "-vid", 30, "two"), (9, "gone", 0, "three")
    write_table(tmp_path / "val.csv", ("audiocap_id", "youtube_id", "start_time", "caption"), *rows)
    assert found(tmp_path) == found(tmp_path / "val") == {"val": {"-vid": ["one", "two"]}}
    assert "have no file: gone" in capsys.readouterr().err


def test_json_lines_with_lists_and_a_column_by_name(tmp_path):
    touch(tmp_path, "x/a.wav", "y/a.wav")
    row = {"file_name": "y/a.wav", "captions": ["one", "two"], "french": "un"}
    (tmp_path / "metadata.jsonl").write_text(json.dumps(row))
    assert found(tmp_path) == {"train": {"y/a.wav": ["one", "two"], "x/a.wav": []}}
    assert found(tmp_path, "French")["train"]["y/a.wav"] == ["un"]


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    touch(tmp_path, "x/a.wav", "y/a.wav")
    write_table(tmp_path / "captions.csv", ("file_name", "caption"), ("a.wav", "one"))
    with pytest.raises(UserError, match=r"could be any of x/a.wav, y/a.wav"):
        found(tmp_path)


def test_a_row_for_each_caption_in_parquet_stays_on_one_side(sounds, tmp_path):
    files = sorted(sounds.glob("*.wav")) * 2
    audio = [{"bytes": file.read_bytes(), "path": None} for file in files]
    captions = [f"{file.stem} take {at // 12}" for at, file in enumerate(files)]
    parquet.write_table(pa.table({"audio": audio, "caption": captions}), tmp_path / "a.parquet")
    task = build(CAPTIONING, "--data", tmp_path / "a.parquet", "--val-fraction 0.25")
    assert task.train_size == 18
    assert [[c.split(" ", 1)[1] for c in clip.captions] for clip in task.val] == [
        ["take 0", "take 1"]
    ] * 3


def test_recordings_without_captions_are_refused_with_the_remedy(recordings):
    with pytest.raises(UserError, match=r"No clip of the train data has a caption.*file_name"):
        build(CAPTIONING, "--data", recordings)


def test_a_cut_is_announced(sounds, capsys):
    task = build(CAPTIONING, "--data", sounds, "--max-seconds 1 --val-fraction 0.5")
    assert max(len(clip.values) for clip in task.val) > 51  # which are captioned whole
    assert "only the first 1 s of" in capsys.readouterr().err


def test_the_real_clotho_clips(real_data):
    splits = found(real_data / "clotho_clips")
    assert {name: len(clips) for name, clips in splits.items()} == {"val": 10, "test": 9}
    assert {len(captions) for clips in splits.values() for captions in clips.values()} == {5}


def test_a_long_recording_is_heard_to_its_end(tmp_path, run):
    def tone(hertz, seconds):
        return 0.3 * np.sin(2 * np.pi * hertz * np.arange(seconds * 8000) / 8000)

    captions = {300: "a low hum", 2000: "a high whistle"}
    for hertz in captions:
        soundfile.write(tmp_path / f"{hertz}.wav", tone(hertz, 1), 8000)
    rows = [(f"{hertz}.wav", text) for hertz, text in captions.items()]
    data = write_table(tmp_path / "a.csv", ("file_name", "caption"), *rows)
    small = "--width 8 --decoder-width 32 --decoder-layers 1 --distortion 0 --spec-augment 0"
    train(CAPTIONING, run, "--data", data, small, "--steps 60 --batch-size 4 --warmup-steps 5")
    wave = np.r_[tone(300, 50), tone(2000, 50)]
    assert load_predictor(run).caption((wave, 8000)) == ["a low hum; a high whistle"]

    soundfile.write(tmp_path / "300.wav", wave, 8000)
    assert build(CAPTIONING, "--data", data, small).export.assets["search"]["frames"] == 5001
