"""`audit`, `suggest`, `unknown`, `detect` and `explain`, on small models of each kind of data."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import soundfile
from generated import PITCHES, RATE, beep, logger_file, spotted
from harness import CLASSIFIER, build, call, read_csv, tool, train, words, write_table
from PIL import Image

from common import UserError, load_predictor
from common.methods.classifier import load
from recipes import classifier


@pytest.fixture(scope="module")
def beeps(tmp_path_factory, tiny_model):
    """(the data, its run)."""
    folder, rng = tmp_path_factory.mktemp("beeps"), np.random.default_rng(0)
    for name in PITCHES:
        (folder / "data" / name).mkdir(parents=True)
        for take in range(20):
            wave = beep(name, rng, rng.uniform(0.7, 1.3))
            soundfile.write(folder / "data" / name / f"{take}.wav", wave, RATE)
    flags = "--steps 5 --no-group-related --encoder", tiny_model("whisper")
    return folder / "data", train(CLASSIFIER, folder / "run", "--data", folder / "data", *flags)


@pytest.fixture(scope="module")
def spots(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("spots"), np.random.default_rng(0)
    for colour in ("red", "green", "blue"):
        (folder / "data" / colour).mkdir(parents=True)
        for take in range(40):
            spotted(colour, rng).save(folder / "data" / colour / f"{take}.png")
    flags = "--preset small --width 4 --steps 60 --jitter 0 --min-crop 1 --val-fraction 0.3"
    return folder / "data", train(CLASSIFIER, folder / "run", "--data", folder / "data", flags)


@pytest.fixture(scope="module")
def activities(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("activities"), np.random.default_rng(0)
    for subject in "abcd":
        plan = [("slow", 160), ("", 160), ("fast", 160)]
        logger_file(folder / "data" / f"{subject}.csv", plan, rng, subject)
    flags = "--network rocket --steps 20 --window 32 --stride 16 --background"
    return folder / "data", train(CLASSIFIER, folder / "run", "--data", folder / "data", flags)


def rows_of(command, output, *flags):
    assert call(CLASSIFIER, command, *flags, "--output", output) == 0
    name = {"audit": "labels.csv", "explain": "importance.csv"}.get(command)
    return read_csv(output / name if name else output)


def save_corrected(path, rows):
    fixed = [row | {"label": row["suggested"]} if row["is_flagged"] == "1" else row for row in rows]
    return write_table(path, rows[0], *(row.values() for row in fixed))


def test_audit_finds_what_was_planted_and_its_table_mends_the_labels(photos, tiny_model, tmp_path):
    data, output = shutil.copytree(photos, tmp_path / "data"), tmp_path / "audit"
    (data / "red/0.png").rename(data / "blue/=wrong.png")
    shutil.copy(data / "green/1.png", data / "green/same.png")
    Image.open(data / "gold/2.png").save(data / "red/again.jpg", quality=100, subsampling=0)
    Image.new("RGB", (40, 40)).save(data / "gold/black.png")
    before = sorted(data.rglob("*"))
    flags = "--data", data, "--backbone", tiny_model("dinov2")
    rows = rows_of("audit", output, *flags)
    assert list(rows[0])[:5] == ["name", "label", "suggested", "score", "is_flagged"]
    assert len(rows) == 27
    suggested = {row["name"]: row["suggested"] for row in rows[:3]}
    assert (suggested["blue/=wrong.png"], suggested["red/again.jpg"]) == ("red", "gold")
    copies = [
        (r["name"], r["copy_of"], r["labels_differ"]) for r in read_csv(output / "copies.csv")
    ]
    assert copies == [("red/again.jpg", "gold/2.png", "1"), ("green/same.png", "green/1.png", "0")]
    assert "gold/black.png" in [row["name"] for row in read_csv(output / "outliers.csv")[:2]]
    assert len(list(output.glob("*.png"))) == 3 and sorted(data.rglob("*")) == before

    table = save_corrected(tmp_path / "corrected.csv", rows)
    again = rows_of("audit", output, *flags, "--table", table)
    assert {row["name"]: row["label"] for row in again}["blue/=wrong.png"] == "red"
    save_corrected(output / "labels.csv", rows)
    assert call(CLASSIFIER, "audit", *flags, "--output", output) == 2  # which would undo the edits
    assert call(CLASSIFIER, "audit", *flags, "--output", data / "audit") == 2


@pytest.mark.parametrize("kind", ["classes", "several", "numbers"])
def test_series_are_audited_and_corrected_by_name(tmp_path, kind):
    rng, kinds = np.random.default_rng(0), np.arange(90) % 3
    x = np.sin(np.outer(0.3 + 0.6 * kinds, np.arange(32))) + rng.normal(0, 0.3, (90, 32))
    names = {"classes": ["a", "b", "c"], "several": ["a", "a;b", "c"], "numbers": [1.5, 2.5, 3.5]}
    y = np.array(names[kind])[np.where(np.isin(np.arange(90), (3, 30)), 2, kinds)]
    np.savez(tmp_path / "a.npz", x=x, y=y + rng.normal(0, 0.05, 90) if kind == "numbers" else y)
    flags = "--data", tmp_path / "a.npz", "--network rocket"
    rows = rows_of("audit", tmp_path / "audit", *flags)
    assert {row["name"] for row in rows[:2]} == {"3", "30"}
    assert [row["is_flagged"] for row in rows[:2]] == ["1", "1"] and rows[9]["is_flagged"] == "0"
    table = save_corrected(tmp_path / "corrected.csv", rows)
    (label,) = {i.name: i for i in build(CLASSIFIER, *flags, "--table", table).val}["30"].label
    assert abs(float(label) - 1.5) < 0.4 if kind == "numbers" else label == "a"


@pytest.mark.parametrize(
    "starts", [("0.00", "0.50"), ("0", "0.5"), ("0", "0,5"), ("0E+00", "5E-01")]
)
def test_corrections_find_their_windows_however_a_spreadsheet_saved_the_times(tmp_path, starts):
    readings = [(f"{at / 50:.2f}", np.sin(at), "old") for at in range(50)]
    data = write_table(tmp_path / "a.csv", ("time", "force", "activity"), *readings)
    flags = "--data", data, "--window 25 --preset small --val-fraction 0 --table"
    rows = [("a.csv", start, label, "") for start, label in zip(starts, "xy", strict=True)]
    table = write_table(tmp_path / "labels.csv", ("name", "start", "label", "suggested"), *rows)
    items = load(classifier.recipe.parse(words(*flags, table))).splits.train
    assert {item.window.start: list(item.label) for item in items} == {"0.00": ["x"], "0.50": ["y"]}
    write_table(table, ("name", "start", "is_flagged", "suggested"), *rows)
    with pytest.raises(UserError, match="lost its column label"):
        build(CLASSIFIER, *flags, table)


def test_an_audit_judges_by_other_groups_and_plays_sounds(activities, beeps, tiny_model, tmp_path):
    data = shutil.copytree(activities[0], tmp_path / "data")
    swapped = (data / "a.csv").read_text().replace("slow", "fast")  # which its own windows agree on
    (data / "a.csv").write_text(swapped)
    rows = rows_of(
        "audit", tmp_path / "a", "--data", data, "--window 32 --stride 16 --network rocket"
    )
    assert {(row["group"], row["suggested"]) for row in rows[:8]} == {("a", "slow")}
    rows_of("audit", tmp_path / "b", "--data", beeps[0], "--encoder", tiny_model("whisper"))
    assert soundfile.info(tmp_path / "b/labels.wav").duration > 20


def test_suggest_covers_a_pool_and_skips_what_is_labelled(spots, photos, tiny_model, tmp_path):
    output, pool = tmp_path / "next.csv", tmp_path / "pool"
    pool.mkdir()
    for file in photos.glob("*/*.png"):
        shutil.copy(file, pool / f"{file.parent.name}-{file.name}")
    flags = "--data", pool, "--backbone", tiny_model("dinov2"), "--count"
    rows = rows_of("suggest", output, *flags, 4)
    assert list(rows[0]) == ["name", "label", "guess", "confidence"]
    assert len({row["name"].split("-")[0] for row in rows}) == 4
    labelled = [(file.name, "red" if "red" in file.name else "") for file in pool.iterdir()]
    write_table(pool / "metadata.csv", ("file_name", "label"), *labelled)
    names = {row["name"] for row in rows_of("suggest", output, *flags, 99)}
    assert names == {name for name, label in labelled if not label}

    rng, mixed = np.random.default_rng(1), tmp_path / "mixed"
    mixed.mkdir()
    for take, file in enumerate(sorted((spots[0] / "red").iterdir())):
        shutil.copy(file, mixed / f"known-{take}.png")
        spotted("red", rng).save(mixed / f"sure-{take}.png")
    for take in range(3):
        Image.blend(spotted("green", rng, 9, 9), spotted("blue", rng, 9, 9), 0.5).save(
            mixed / f"doubt-{take}.png"
        )
    flags = spots[1], "--data", mixed, "--count"
    assert any("doubt" in row["name"] for row in rows_of("suggest", output, *flags, 3))
    assert Counter(row["name"][:4] for row in rows_of("suggest", output, *flags, 99)) == {
        "sure": 40,
        "doub": 3,
    }


def test_suggest_takes_series_without_labels(tmp_path):
    kinds, rng = np.r_[np.zeros(50), np.ones(5), 2 * np.ones(5)], np.random.default_rng(0)
    x = np.sin(np.outer(0.3 + 0.6 * kinds, np.arange(32))) + rng.normal(0, 0.05, (60, 32))
    np.savez(tmp_path / "a.npz", x=x)
    rows = rows_of("suggest", tmp_path / "next.csv", "--data", tmp_path / "a.npz", "--count 6")
    assert {kinds[int(row["name"])] for row in rows} == {0, 1, 2}


def test_few_ordinary_inputs_are_unknown_and_all_strange_ones(spots, beeps, activities):
    rng = np.random.default_rng(5)
    windows = np.sin(0.4 * np.arange(32) + rng.uniform(0, 6, (100, 1)))[..., None] * [0, 1]
    cases = [
        (spots, [spotted("red", rng) for _ in range(100)], [Image.new("RGB", (64, 48))]),
        (
            beeps,
            [(beep("low", rng, rng.uniform(0.7, 1.3)), RATE) for _ in range(100)],
            [(rng.normal(0, 0.1, RATE), RATE), (np.zeros(RATE), RATE)],
        ),
        (activities, windows + rng.normal(0, 0.2, windows.shape), windows[:3, :, ::-1]),
    ]
    for (_, run), ordinary, strange in cases:
        predictor = load_predictor(run)
        assert predictor.unknown(ordinary).mean() < 0.15
        assert predictor.unknown(strange, force=True).all()


@pytest.mark.slow
def test_predict_and_the_export_agree_on_confidence_and_unknown(spots, tmp_path):
    data = shutil.copytree(spots[0] / "red", tmp_path / "new")
    Image.new("RGB", (64, 48)).save(data / "black.png")
    rows = rows_of("predict", data / "predictions.csv", spots[1], "--data", data)
    assert list(rows[0])[-3:] == ["confidence", "unknown", "anomaly_score"]
    assert all(row["confidence"] == row[f"p_{row['label']}"] for row in rows)
    assert rows_of("predict", data / "predictions.csv", spots[1], "--data", data) == rows
    assert tool("export", spots[1], "--output", tmp_path / "onnx") == 0
    lines = subprocess.check_output(
        [sys.executable, tmp_path / "onnx/predict.py", data]
    ).splitlines()
    theirs = {own["name"]: own for own in map(json.loads, lines)}
    assert theirs["black.png"]["unknown"] == 1 and theirs["1.png"]["unknown"] == 0
    for row in rows:
        assert theirs[row["name"]]["unknown"] == int(row["unknown"])
        assert theirs[row["name"]]["confidence"] == pytest.approx(
            float(row["confidence"]), abs=1e-4
        )


def test_a_checkpoint_of_a_network_does_not_pretend_to_know(spots, tmp_path, capsys):
    checkpoint = spots[1] / "checkpoints/step-00000060"
    rows = rows_of("predict", tmp_path / "p.csv", checkpoint, "--data", spots[0] / "red")
    assert {row["unknown"] for row in rows} == {""} and "are empty" in capsys.readouterr().err


def field_recording(path, seconds, events):
    rng = np.random.default_rng(1)
    wave = rng.normal(0, 0.002, seconds * RATE)
    for start, end, name in events:
        wave[start * RATE : end * RATE] = beep(name, rng, end - start)
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, wave, RATE)
    return path


def test_detect_finds_sounds_and_lists_hiss_as_unknown(beeps, tmp_path, capsys):
    events = [(3, 4, "low"), (9, 12, "high"), (12, 15, "low"), (29, 30, "high")]
    file = field_recording(tmp_path / "field/a.wav", 30, events)
    wave = soundfile.read(file)[0]
    wave[20 * RATE : 22 * RATE] = np.random.default_rng(0).normal(0, 0.2, 2 * RATE)
    soundfile.write(file, wave, RATE)
    field_recording(tmp_path / "field/quiet.wav", 5, [])
    soundfile.write(tmp_path / "field/click.wav", np.zeros(10), RATE)
    flags = beeps[1], "--data", file.parent, "--raven", tmp_path / "r", "--audacity", tmp_path / "a"
    rows = rows_of("detect", tmp_path / "events.csv", *flags)
    assert list(rows[0]) == ["name", "start", "end", "label", "confidence"]
    events.insert(3, (20, 22, "unknown"))
    assert [(row["name"], row["label"]) for row in rows] == [("a.wav", e[2]) for e in events]
    times = [(float(row["start"]), float(row["end"])) for row in rows]
    np.testing.assert_allclose(times, [e[:2] for e in events], atol=0.6)
    assert Image.open(tmp_path / "events.png").width > 1000

    for track in (tmp_path / "a/a.txt", tmp_path / "r/a.Table.1.selections.txt"):
        folder = tmp_path / f"by-{track.parent.name}"  # which Lockstep's own readers take as labels
        folder.mkdir()
        for own in (track, file):
            shutil.copy(own, folder)
        capsys.readouterr()
        assert call(CLASSIFIER, "evaluate", beeps[1], "--data", folder) == 0
        assert json.loads(capsys.readouterr().out)["event_precision"] == 1


def test_detects_memory_does_not_grow_with_a_sound(beeps, tmp_path):
    peaks = []
    for seconds in (30, 30, 600):  # the first also imports
        file = field_recording(tmp_path / "a.wav", seconds, [(seconds - 5, seconds - 3, "low")])
        tracemalloc.start()
        assert len(rows_of("detect", tmp_path / "e.csv", beeps[1], "--data", file)) == 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 3e6  # the file has 19 MB


def test_a_loggers_events_and_groups_are_scored(activities, tmp_path, capsys):
    rng, plan = np.random.default_rng(1), [("fast", 200), ("", 100), ("slow", 150), ("fast", 100)]
    logger_file(tmp_path / "new/e.csv", plan, rng, "e")
    rows = rows_of("detect", tmp_path / "events.csv", activities[1], "--data", tmp_path / "new")
    assert [row["label"] for row in rows] == ["fast", "slow", "fast"]
    times = [(float(row["start"]), float(row["end"])) for row in rows]
    np.testing.assert_allclose(times, [(0, 20), (30, 45), (45, 55)], atol=2)
    wrong = logger_file(tmp_path / "new/f.csv", [("slow", 200)], rng, "f")
    wrong.write_text(wrong.read_text().replace("slow", "fast"))
    capsys.readouterr()
    assert call(CLASSIFIER, "evaluate", activities[1], "--data", tmp_path / "new") == 0
    found = json.loads(capsys.readouterr().out)
    assert [found[f"event_{name}"] for name in ("precision", "recall", "f1")] == [0.75] * 3
    assert found["accuracy/e"] > 0.85 and found["accuracy/f"] == 0


def test_the_stretches_between_a_sounds_labels_teach_a_background(tmp_path):
    events = [(2, 3, "low"), (6, 7, "high"), (7, 8, "low")]
    field_recording(tmp_path / "data/a.wav", 10, events)
    (tmp_path / "data/a.txt").write_text("".join(f"{a}\t{b}\t{name}\n" for a, b, name in events))
    task = build(CLASSIFIER, "--data", tmp_path / "data", "--preset small --background")
    titles = {task.data.name_of(at) for at in range(task.train_size)}
    assert "background" in task.assets["classes"] and "a.wav (0.00 to 1.00)" in titles
    assert len(titles) <= 2 * len(events) + 1


def test_explain_points_at_the_place_that_decides(spots, beeps, activities, tmp_path):
    rng = np.random.default_rng(2)
    spotted("green", rng, top=30, left=6).resize((640, 480)).save(tmp_path / "a.png")
    best = rows_of("explain", tmp_path / "image", spots[1], "--data", tmp_path / "a.png")[0]
    assert best["label"] == "green" and (tmp_path / "image" / best["picture"]).is_file()
    assert int(best["top"]) < 420 and int(best["bottom"]) > 300
    assert int(best["left"]) < 180 and int(best["right"]) > 60

    wave = rng.normal(0, 0.002, RATE)
    wave[RATE // 2 :] = beep("high", rng, 0.5)
    soundfile.write(tmp_path / "a.wav", wave, RATE)
    best = rows_of("explain", tmp_path / "sound", beeps[1], "--data", tmp_path / "a.wav")[0]
    assert float(best["end"]) > 0.5 and int(best["low_hz"]) < 3300 and int(best["high_hz"]) > 2700

    file = logger_file(tmp_path / "a.csv", [("", 8), ("fast", 24)], rng)
    rows = rows_of("explain", tmp_path / "series", activities[1], "--data", file)
    assert (rows[0]["label"], rows[0]["channel"]) == ("fast", "y") and float(rows[0]["end"]) >= 0.8
    assert sum(float(row["importance"]) for row in rows if row["channel"] == "y") > 0.8


@pytest.mark.parametrize("command", ["audit", "suggest", "detect", "explain"])
@pytest.mark.parametrize("fault", ["empty", "damaged", "wrong kind"])
def test_bad_input_gets_a_clear_error(beeps, spots, tiny_model, tmp_path, capsys, command, fault):
    data = tmp_path / "data"
    data.mkdir()
    if fault == "damaged":
        (data / "a.wav").write_bytes(b"RIFF and then nothing")
    elif fault == "wrong kind":
        shutil.copy(spots[0] / "red/0.png", data)
    flags = {"audit": ["--encoder", tiny_model("whisper")], "suggest": [beeps[1], "--count 1"]}
    output = tmp_path / ("out" if command in ("audit", "explain") else "out.csv")
    flags = *flags.get(command, [beeps[1]]), "--data", data, "--output", output
    assert call(CLASSIFIER, command, *flags) == 2
    assert "Error:" in capsys.readouterr().err and not output.exists()
