"""The captioner on pictures, from training to its commands, its export and its page."""

import json
import shutil

import pytest
from exports import predicted
from harness import (
    CAPTIONING,
    assert_identical,
    call,
    read,
    read_csv,
    served,
    train,
    write_table,
)
from PIL import Image

from common import UserError, load_predictor

WORDS = {"red": "a red wall", "green": "green grass grows", "blue": "the sky", "gold": "gold sand"}
TINY = "--decoder-width 32 --decoder-layers 1 --sentence-model none --warmup-steps 2"


@pytest.fixture(scope="module")
def data(photos, tmp_path_factory):
    """Five pictures of each colour to train on, and one to test."""
    folder = tmp_path_factory.mktemp("captioned")
    for split, pattern in (("train", "*/[0-4].png"), ("test", "*/5.png")):
        files = {f"{file.parent.name}{file.name}": file for file in sorted(photos.glob(pattern))}
        rows = [(name, WORDS[file.parent.name]) for name, file in files.items()]
        write_table(folder / split / "captions.csv", ("file", "caption"), *rows)
        for name, file in files.items():
            shutil.copy(file, folder / split / name)
    return folder


@pytest.fixture(scope="module")
def trained(data, tiny_model, tmp_path_factory):
    backbones = "--backbone", tiny_model("siglip"), "--second-backbone", tiny_model("dinov2")
    run = tmp_path_factory.mktemp("picture-captions") / "run"
    return train(CAPTIONING, run, "--data", data, *backbones, TINY, "--steps 120 --lr 0.01")


def test_new_pictures_get_their_captions_through_every_interface(trained, data, tmp_path, capsys):
    files = sorted((data / "test").glob("*.png"))
    expected = {file.name: WORDS[file.stem[:-1]] for file in files}
    output = tmp_path / "captions.csv"
    assert call(CAPTIONING, "caption", trained, "--data", data / "test", "--output", output) == 0
    assert {row["file_name"]: row["caption_predicted"] for row in read_csv(output)} == expected
    assert load_predictor(trained).caption(list(map(Image.open, files))) == [*expected.values()]
    uploads = [("file", (file.name, file.read_bytes())) for file in files]
    answers = served(trained).post("/predict", files=uploads).json()
    assert {answer["name"]: answer["caption"] for answer in answers} == expected

    capsys.readouterr()
    flags = "--data", data / "test", "--sentence-model none --samples", tmp_path / "samples"
    assert call(CAPTIONING, "evaluate", trained, *flags) == 0
    evaluated, results = json.loads(capsys.readouterr().out), read(trained, "results.json")
    assert evaluated == pytest.approx({n: results[f"test/{n}"] for n in evaluated}, rel=1e-4)
    assert {file.name for file in (tmp_path / "samples").glob("*.*")} >= {"pictures.png"}


@pytest.mark.exhaustive
def test_the_export_writes_the_same_captions(trained, data):
    rows = predicted(trained, data / "test")
    assert len(rows) == 4 and all(row["caption"] == WORDS[row["name"][:-5]] for row in rows)


@pytest.mark.parametrize("flags", ["", "--min-crop 0.5", "--preset small --width 4"])
def test_a_paused_run_resumes_to_the_same_weights(data, toys, tmp_path, flags):
    flags = "--data", data, TINY, "--steps 4 --batch-size 4", flags
    whole = train(CAPTIONING, tmp_path / "whole", *flags)
    train(CAPTIONING, tmp_path / "paused", *flags, "--stop-at 2")
    assert_identical(train(CAPTIONING, tmp_path / "paused", *flags), whole)


def test_flags_of_the_other_kind_are_refused(trained, data, sounds, run, tmp_path, capsys):
    with pytest.raises(UserError, match="--encoder is not for pictures"):
        train(CAPTIONING, run, "--data", data, "--preset small --encoder openai/whisper-tiny")
    with pytest.raises(UserError, match="--backbone is not for sounds"):
        train(CAPTIONING, run, "--data", sounds, "--preset small --backbone mobilenet")
    flags = "--data", data / "test", "--window 2 --output", tmp_path / "a.csv"
    assert call(CAPTIONING, "caption", trained, *flags) != 0
    assert "--window is for sounds" in capsys.readouterr().err
