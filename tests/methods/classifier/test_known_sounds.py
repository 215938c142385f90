"""What training heard is found at any length and at its own level. The rest is `unknown`."""

import re

import numpy as np
import pytest
import soundfile
from harness import read_csv, tool, train

from common import load_predictor

RATE = 16_000
RNG = np.random.default_rng(0)


def hum(hertz, seconds=1.0, level=0.015):
    time = np.arange(int(seconds * RATE)) / RATE
    tone = np.sin(2 * np.pi * hertz * RNG.uniform(0.9, 1.1) * time)
    return level * (tone + RNG.normal(0, 0.1, len(time)))


@pytest.fixture(scope="module")
def machines(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("machines")
    for number in range(40):
        name, hertz = (("pump", 300), ("fan", 1500))[number % 2]
        (folder / "data" / name).mkdir(parents=True, exist_ok=True)
        sound = hum(hertz, level=RNG.uniform(0.01, 0.02))
        soundfile.write(folder / "data" / name / f"{number}.wav", sound, RATE)
    flags = "--data", folder / "data", "--encoder", tiny_model("whisper")
    return train("classifier", folder / "run", *flags)


@pytest.mark.parametrize("seconds", [0.4, 1.3, 3, 7.7])
def test_a_known_sound_is_known_at_any_length(machines, seconds):
    predictor, fans = load_predictor(machines), [(hum(1500, seconds), RATE) for _ in range(10)]
    assert set(predictor.predict(fans)) == {"fan"}
    assert predictor.unknown(fans).mean() <= 0.3


def events_of(run, sound, folder):
    soundfile.write(folder / "field.wav", sound, RATE)
    assert (
        tool("classifier detect", run, "--data", folder / "field.wav", "--output", folder / "e.csv")
        == 0
    )
    return [
        (r["label"], round(float(r["start"])), round(float(r["end"])))
        for r in read_csv(folder / "e.csv")
    ]


def test_a_steady_sound_at_trainings_level_is_an_event(machines, tmp_path):
    assert events_of(machines, hum(1500, 4), tmp_path) == [("fan", 0, 4)]


def test_a_strange_sound_is_listed_and_silence_is_counted(machines, tmp_path, capsys):
    faint = RNG.normal(0, 1e-4, 4 * RATE)
    sound = np.concatenate([hum(300, 3), faint, RNG.normal(0, 0.2, 3 * RATE)])
    assert events_of(machines, sound, tmp_path) == [("pump", 0, 3), ("unknown", 7, 10)]
    said = re.search(r"(\d+)% was left out .* (\d+)% is listed", capsys.readouterr().err)
    assert list(map(int, said.groups())) == pytest.approx([40, 30], abs=2)
