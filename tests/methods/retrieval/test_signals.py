"""Retrieval of sounds and series, and of moments in long recordings."""

import numpy as np
import pytest
import soundfile
from exports import predicted
from generated import PITCHES, RATE, beep, write_waves
from harness import RETRIEVAL, call, read, read_csv, served, train

from common import load_predictor

PACES = {"a": 0.3, "b": 0.7, "c": 1.1, "d": 1.6}


def write_series(path, count, seed):
    labels = list(PACES) * count
    return write_waves(path, labels, [PACES[label] for label in labels], seed=seed)


@pytest.fixture(scope="module")
def of_series(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    data = "--data", write_series(folder / "train.csv", 10, 0)
    test = "--test-data", write_series(folder / "test.csv", 4, 1)
    return train(RETRIEVAL, folder / "run", *data, *test, "--steps 5")


@pytest.fixture(scope="module")
def of_sounds(tmp_path_factory, tiny_model):
    folder, rng = tmp_path_factory.mktemp("sounds"), np.random.default_rng(0)
    for name in PITCHES:
        (folder / "data" / name).mkdir(parents=True)
        for number in range(8):
            soundfile.write(folder / f"data/{name}/{number}.wav", beep(name, rng), RATE)
    flags = "--data", folder / "data", "--encoder", tiny_model("whisper"), "--steps 5"
    return train(RETRIEVAL, folder / "run", *flags)


def test_series_are_indexed_searched_and_served(of_series, tmp_path):
    assert read(of_series, "results.json")["test/recall_at_1"] == 1
    gallery, queries = (of_series.parent / name for name in ("train.csv", "test.csv"))
    assert call(RETRIEVAL, "index", of_series, "--data", gallery, "--output", tmp_path / "i") == 0
    flags = "--gallery", tmp_path / "i", "--query", queries, "--top 1 --sheet", tmp_path / "s.png"
    assert call(RETRIEVAL, "search", of_series, *flags, "--output", tmp_path / "hits.csv") == 0
    names = [row["file_name"] for row in read_csv(tmp_path / "hits.csv")]
    upload = {"file": ("test.csv", queries.read_bytes())}
    answers = served(of_series, tmp_path / "i").post("/predict", files=upload).json()
    assert [answer["hits"][0]["name"] for answer in answers] == names
    assert [answer["hits"][0]["label"] for answer in answers] == list(PACES) * 4


def test_a_hit_in_a_long_recording_has_a_time(of_sounds, tmp_path):
    rng = np.random.default_rng(1)
    kinds = ["low"] * 7 + ["high"] + ["low"] * 7
    (month := tmp_path / "month").mkdir()
    soundfile.write(month / "day.wav", np.concatenate([beep(kind, rng) for kind in kinds]), RATE)
    soundfile.write(query := tmp_path / "call.wav", beep("high", rng), RATE)
    assert call(RETRIEVAL, "index", of_sounds, "--data", month, "--output", tmp_path / "i") == 0
    flags = "--gallery", tmp_path / "i", "--query", query, "--output", tmp_path / "hits.csv"
    assert call(RETRIEVAL, "search", of_sounds, *flags) == 0
    best = read_csv(tmp_path / "hits.csv")[0]
    assert [float(best[edge]) for edge in ("start", "end")] == pytest.approx([7, 8], abs=0.6)
    client = served(of_sounds, tmp_path / "i")
    (answer,) = client.post("/predict", files={"file": ("a.wav", query.read_bytes())}).json()
    assert answer["hits"][0]["start"] == pytest.approx(float(best["start"]))
    assert "audio/" in client.post("/cards", files={"file": ("a.wav", query.read_bytes())}).text


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fixture", "data"), [("of_series", "test.csv"), ("of_sounds", "data/low")]
)
def test_the_export_gives_the_same_embeddings(request, fixture, data):
    run = request.getfixturevalue(fixture)
    data = run.parent / data
    ours = np.array([row["embedding"] for row in predicted(run, data)])
    theirs = load_predictor(run).embed(sorted(data.iterdir()) if data.is_dir() else data)
    assert (ours * theirs).sum(1).min() > 0.999
