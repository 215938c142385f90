"""`--labels normal`: learning from normal pictures, sounds and series alone."""

import json

import numpy as np
import pytest
import soundfile
import torch
from exports import predicted
from generated import RATE, beep, write_waves
from harness import CLASSIFIER, call, exported, read, read_csv, served, train, write_table
from PIL import Image

from common import UserError, load_predictor
from common.methods.classifier.prototypes import shared_centres

NORMAL = "--labels normal"


def rows_of(command, run, data, output):
    assert call(CLASSIFIER, command, run, "--data", data, "--output", output) == 0
    return read_csv(output if output.suffix else next(output.glob("*.csv")))


def write_surface(path, rng, has_spot=False):
    """Grey noise of 56 by 84 pixels. A spot lies in rows 14 to 28 and columns 56 to 70."""
    pixels = rng.integers(40, 50, size=(56, 84, 1)).repeat(3, axis=2)
    if has_spot:
        pixels[14:28, 56:70] = 255, 0, 0
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


@pytest.fixture(scope="module")
def surfaces(tmp_path_factory, tiny_model):
    """A run on MVTec's layout: train/good, and test/good beside test/spot."""
    folder, rng = tmp_path_factory.mktemp("surfaces"), np.random.default_rng(0)
    for part, count in (("train/good", 30), ("test/good", 10), ("test/spot", 4)):
        for number in range(count):
            write_surface(folder / f"data/{part}/{number}.png", rng, "spot" in part)
    frame = "--backbone", tiny_model("dinov2"), "--image-size 56 --image-width 84"
    return train(CLASSIFIER, folder / "run", "--data", folder / "data", NORMAL, *frame)


def test_a_small_defect_is_found_and_located(surfaces, tmp_path):
    test = surfaces.parent / "data/test"
    assert read(surfaces, "results.json")["test/auroc"] == 1
    rows = rows_of("predict", surfaces, test, tmp_path / "scores.csv")
    is_unknown = np.array([float(row["anomaly_score"]) > 0 for row in rows])
    has_spot = np.array(["spot" in row["name"] for row in rows])
    assert is_unknown[has_spot].all() and is_unknown[~has_spot].sum() <= 2
    best = rows_of("explain", surfaces, test / "spot/0.png", tmp_path / "where")[0]
    assert [int(best[side]) for side in ("top", "bottom", "left", "right")] == [14, 28, 56, 70]


def test_the_predictor_and_the_server_agree(surfaces):
    file = surfaces.parent / "data/test/spot/0.png"
    predictor = load_predictor(surfaces)
    assert predictor.predict([file]) == ["unknown"]
    (answer,) = served(surfaces).post("/predict", files={"file": file.read_bytes()}).json()
    assert answer["unknown"]
    assert answer["anomaly_score"] == pytest.approx(predictor.anomaly_score(file)[0], abs=1e-3)
    assert np.linalg.norm(predictor.embed([file])) == pytest.approx(1, abs=1e-4)


@pytest.mark.exhaustive
def test_the_export_gives_the_same_scores(surfaces):
    files = sorted((surfaces.parent / "data/test/spot").iterdir())
    scores = [row["anomaly_score"] for row in predicted(surfaces, files[0].parent)]
    assert scores == pytest.approx(load_predictor(surfaces).anomaly_score(files), abs=0.02)


def test_no_prototype_is_one_examples_own():
    points = torch.cat([torch.randn(40, 2, generator=torch.manual_seed(0)), torch.full((5, 2), 50)])
    owners = torch.cat([torch.arange(40), torch.full((5,), 40)])
    centres = shared_centres(points, owners, 20)
    assert len(centres) > 1 and torch.cdist(centres, points).min() > 0


def test_a_few_faults_among_the_normal_ones_do_not_blind_it(tmp_path, run, capsys):
    paces = [0.3] * 76 + [1.5] * 4
    data = write_waves(tmp_path / "train.csv", [[]] * 80, paces, header=())
    new = write_waves(tmp_path / "new.csv", [[]] * 60, [0.3, 1.5] * 30, header=(), seed=1)
    train(CLASSIFIER, run, "--data", data, NORMAL)
    assert "unlike the rest" in capsys.readouterr().err
    unknown = load_predictor(run).unknown(new)
    assert unknown[1::2].all() and unknown[::2].mean() <= 0.2
    assert "held_out" not in exported(run)


def write_log(path, rng, rows, fault=range(0)):
    """A pump's two sensors. During the fault, `flow` swings four times as fast."""
    is_fault = np.isin(np.arange(rows), fault)
    flow = np.sin(np.cumsum(np.where(is_fault, 1.6, 0.4))) + rng.normal(0, 0.1, rows)
    cells = zip(np.arange(rows), flow, rng.normal(5, 0.1, rows), is_fault * 1, strict=True)
    return write_table(path, ("time", "flow", "pressure", "anomaly"), *cells)


def test_one_long_log_gives_windows_and_detect_finds_the_fault(tmp_path, run, capsys):
    rng = np.random.default_rng(0)
    train(CLASSIFIER, run, "--data", write_log(tmp_path / "a.csv", rng, 900), NORMAL)
    later = write_log(tmp_path / "b.csv", rng, 900, range(400, 520))
    events = rows_of("detect", run, later, tmp_path / "events.csv")
    longest = max(events, key=lambda event: float(event["end"]) - float(event["start"]))
    assert [float(longest[edge]) for edge in ("start", "end")] == pytest.approx([400, 520], abs=30)
    capsys.readouterr()
    assert call(CLASSIFIER, "evaluate", run, "--data", later) == 0
    assert json.loads(capsys.readouterr().out)["auroc"] > 0.95


def test_labelled_faults_are_left_out_of_training(tmp_path, run, capsys):
    log = write_log(tmp_path / "a.csv", np.random.default_rng(0), 900, range(300, 600))
    train(CLASSIFIER, run, "--data", log, NORMAL)
    assert "since 0 is what is normal" in capsys.readouterr().err
    scores = load_predictor(run).anomaly_score(log)
    assert (scores[len(scores) // 2 - 5 :][:10] > 0).all()


@pytest.mark.parametrize("is_one_recording", [False, True])
def test_sounds_and_their_unusual_segments(tmp_path, run, toys, is_one_recording):
    rng = np.random.default_rng(0)
    (data := tmp_path / "hum").mkdir()
    waves = [beep("low", rng) for _ in range(40)]
    for number, wave in enumerate([np.concatenate(waves)] if is_one_recording else waves):
        soundfile.write(data / f"{number}.wav", wave, RATE)
    train(CLASSIFIER, run, "--data", data, NORMAL)
    assert load_predictor(run).unknown([(beep("high", rng), RATE)]).all()
    kinds = ["low"] * 6 + ["high"] * 3 + ["low"] * 6
    soundfile.write(tmp_path / "long.wav", np.concatenate([beep(k, rng) for k in kinds]), RATE)
    events = rows_of("detect", run, tmp_path / "long.wav", tmp_path / "events.csv")
    assert any(float(event["start"]) <= 6.5 and float(event["end"]) >= 8.5 for event in events)


def test_too_few_examples_and_flags_of_classes_are_refused(tmp_path, run):
    data = write_waves(tmp_path / "train.csv", [[]] * 4, header=())
    with pytest.raises(UserError, match="different examples to set a threshold"):
        train(CLASSIFIER, run, "--data", data, NORMAL)
    with pytest.raises(UserError, match="--views has no effect"):
        train(CLASSIFIER, run, "--data", data, NORMAL, "--views 2")
