"""Long recordings whose labels are stretches: in one table, or in a file beside each."""

import numpy as np
import pytest
import soundfile
from harness import CLASSIFIER, build, scored_on_itself, write_table

from common import UserError

EVENTS = [(0.1, 0.9, "low"), (1.1, 1.9, "high"), (2.1, 2.9, "low")]
RAVEN = ["Selection", "View", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "Species"]


@pytest.fixture
def sites(tmp_path):
    time = np.arange(16_000) / 16_000
    for site in range(3):
        tones = [np.sin(2 * np.pi * (hertz + site) * time) for hertz in (300, 3000, 300)]
        soundfile.write(tmp_path / f"site{site}.wav", 0.3 * np.concatenate(tones), 16_000)
    return tmp_path


def tabs(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


def one_table(folder, header=("file", "start", "end", "label"), time=str):
    rows = [(f"site{n}.wav", time(a), time(b), name) for n in range(3) for a, b, name in EVENTS]
    write_table(folder / "events.csv", header, *rows)


def raven(folder):
    views = "Waveform 1", "Spectrogram 1"
    rows = [(n, view, a, b, 99, name) for n, (a, b, name) in enumerate(EVENTS) for view in views]
    for site in range(3):
        tabs(folder / f"site{site}.Table.1.selections.txt", [RAVEN, *rows])


def audacity(folder):
    for site in range(3):
        tabs(folder / f"site{site}.txt", [EVENTS[0], ("\\", 100, 900), *EVENTS[1:]])


def examples(data, *flags):
    return build(CLASSIFIER, "--preset small", *scored_on_itself(data), *flags).test


@pytest.mark.parametrize(
    "write",
    [
        one_table,
        lambda folder: one_table(folder, time=lambda seconds: f"0:0{seconds}"),
        lambda folder: one_table(
            folder, ("f", "onset_ms", "offset_ms", "what"), lambda s: 1000 * s
        ),
        raven,
        audacity,
    ],
)
def test_each_stretch_of_a_sound_is_an_example(sites, write):
    write(sites)
    found = examples(sites)
    titles = [f"site{n}.wav ({a:.2f} to {b:.2f})" for n in range(3) for a, b, _ in EVENTS]
    assert [item.title for item in found] == titles
    assert [[*item.label] for item in found] == [[name] for _, _, name in EVENTS] * 3
    assert all((item.values.mean(0).argmax() > 30) == ("high" in item.label) for item in found)


def test_times_in_the_source_of_a_clip_cut_nothing(sites):
    rows = [(f"site{n}.wav", 58 * n, 58 * n + 3, "ab"[n % 2]) for n in range(3)]
    write_table(sites / "clips.csv", ("file", "start", "end", "label"), *rows)
    assert [(item.window, item.length) for item in examples(sites)] == [(None, 151)] * 3


def test_a_stretch_beyond_the_end_is_refused(sites):
    one_table(sites, time=lambda seconds: 1000 * seconds)
    with pytest.raises(UserError, match=r"site0\.wav lasts 3\.02 s"):
        examples(sites)


@pytest.mark.parametrize(("flags", "count"), [("", 9), ("--window 5", 18)])
@pytest.mark.parametrize("first", [0, 1_600_000_000])
def test_stretches_of_a_loggers_files(tmp_path, flags, count, first):
    for site in range(3):
        levels = np.repeat([0, 9, 0], 10) + np.random.default_rng(site).normal(0, 0.1, 30)
        rows = zip((first + np.arange(30) / 10).round(1), levels, strict=True)
        write_table(tmp_path / f"site{site}.csv", ("time", "x"), *rows)
    rows = [(f"site{n}.csv", *event) for n in range(3) for event in EVENTS]
    write_table(tmp_path / "events.csv", ("file", "start_time", "end_time", "label"), *rows)
    found = examples(tmp_path, flags)
    assert len(found) == count
    assert all((np.median(item.values) > 5) == ("high" in item.label) for item in found)
