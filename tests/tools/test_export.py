"""`lockstep export`: `predict.py` gives the commands' results with only its requirements.txt."""

import errno
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import soundfile
import soxr
from exports import by_script, predicted
from harness import CAPTIONING, CLASSIFIER, ROOT, call, read_csv, tool, train, write_table
from sklearn.preprocessing import normalize

from common import load_predictor
from common.methods.vae.data.demo import REFERENCE, SOURCE, VOICES, say
from common.tools import export

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/format_1"
SHORT = "--steps 8 --batch-size 4 --warmup-steps 0"


def assert_same_classes(rows, run, data):
    assert call(CLASSIFIER, "predict", run, "--data", data, "--output", run.parent / "p.csv") == 0
    expected = read_csv(run.parent / "p.csv")
    assert [row["label"] for row in rows] == [row["label"] for row in expected]
    for ours, theirs in zip(rows, expected, strict=True):
        wanted = {name: float(theirs[f"p_{name}"]) for name in ours["probabilities"]}
        assert ours["probabilities"] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", "--width 8 --standardise series"])
def test_series_of_any_length(tmp_path, run, flags):
    rng = np.random.default_rng(0)
    rows = [
        ("ab"[at % 2], *np.sin((1 + at % 2) * np.arange(50 + at) + rng.random())) for at in range(8)
    ]
    data = write_table(tmp_path / "a.csv", *rows)
    train(CLASSIFIER, run, "--data", data, SHORT, flags)
    assert_same_classes(predicted(run, data), run, data)


@pytest.mark.parametrize(
    "model",
    [
        "format_1_reading_2/finished/encoder_vae",
        pytest.param("format_1/vae", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive
def test_a_converter_makes_the_predictors_sound(tmp_path, model):
    run, script = ROOT / "tests" / model, tmp_path / "export"
    source, target, word = (tmp_path / f"{name}.wav" for name in ("source", "target", "word"))
    soundfile.write(source, soxr.resample(say(VOICES["bass"], SOURCE), 16_000, 22_050), 22_050)
    soundfile.write(target, say(VOICES["alto"], REFERENCE), 16_000)
    soundfile.write(word, say(VOICES["alto"], REFERENCE)[:12_000], 16_000)
    assert tool("export", run, "--output", script) == 0
    by_script(script, "--target", target, "--output", tmp_path / "alto.voice")
    for given, own in ((tmp_path / "alto.voice", target), (word, word)):
        flags = "--source", source, "--target", given, "--pitch-shift", "-2"
        by_script(script, *flags, "--output", tmp_path / "new.wav")
        theirs, rate = load_predictor(run).convert(source, own, pitch_shift=-2)
        ours = soundfile.read(tmp_path / "new.wav")[0]
        assert rate == 22_050 and (ours - theirs).std() < 0.05 * theirs.std()


def test_numbers_from_a_recordings_named_channels(tmp_path, run):
    values = np.random.default_rng(0).normal(size=(8, 20, 2)).round(3)
    rows = [(at, *row, at / 3) for at, own in enumerate(values) for row in own]
    train(
        CLASSIFIER,
        run,
        "--data",
        write_table(tmp_path / "a.csv", ("id", "u", "v", "target"), *rows),
        SHORT,
        "--width 8",
    )
    (row,) = predicted(run, write_table(tmp_path / "b.csv", ("v", "u"), *values[0, :, ::-1]))
    assert row["value"] == pytest.approx(load_predictor(run).predict(values[0])[0], abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fixture", "flags", "kind"),
    [
        ("photos", "--views 0 --lora-rank 2 --image-width 42 --backbone", "dinov2"),
        ("recordings", "--encoder", "whisper"),
        ("recordings", "--width 8", None),
    ],
)
def test_images_and_sounds(request, tiny_model, run, fixture, flags, kind):
    data = request.getfixturevalue(fixture)
    train(CLASSIFIER, run, "--data", data, SHORT, flags, *([tiny_model(kind)] if kind else []))
    assert_same_classes(predicted(run, data), run, data)
    for file in filter(Path.is_file, (run.parent / "export").rglob("*")):
        if file.suffix == ".pyc":  # which Python has written there since
            continue
        content = file.read_bytes()
        assert str(ROOT).encode() not in content
        assert str(run.parent.parent).encode() not in content


@pytest.mark.parametrize("name", ["moco", "retrieval"])
def test_embeddings_of_every_kind_of_image_file(name, tmp_path, real_data):
    with zipfile.ZipFile(real_data / "decoding/images.zip") as archive:
        archive.extractall(tmp_path / "images")
    assert tool("export", STORED / name, "--output", tmp_path / "export") == 0
    rows = by_script(tmp_path / "export", tmp_path / "images")
    ours = np.array([row["embedding"] for row in rows])
    theirs = load_predictor(STORED / name).embed(
        [tmp_path / "images" / row["name"] for row in rows]
    )
    assert len(rows) == 39 and (normalize(ours) * normalize(theirs)).sum(1).min() > 0.9999


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_pretrained", [False, True])
def test_captions_are_those_of_one_beam(sounds, tiny_model, run, is_pretrained):
    parts = ["--width 8 --decoder-width 32 --decoder-layers 1"]
    if is_pretrained:
        parts = [
            "--encoder",
            tiny_model("whisper"),
            "--decoder",
            tiny_model("gpt2"),
            "--lora-rank 2",
        ]
    train(CAPTIONING, run, "--data", sounds, SHORT, *parts)
    output = run.parent / "a.csv"
    assert call(CAPTIONING, "caption", run, "--data", sounds, "--beams 1 --output", output) == 0
    expected = {row["file_name"]: row["caption_predicted"] for row in read_csv(output)}
    assert {row["name"]: row["caption"] for row in predicted(run, sounds)} == expected


def test_int8_is_smaller_and_its_cost_is_reported(photos, run, tiny_model, capsys):
    backbone = "--backbone", tiny_model("wide_dinov2")
    train(CLASSIFIER, run, "--data", photos, *backbone, "--views 0 --steps 40 --batch-size 8")
    rows = predicted(run, photos, flags=f"--int8 --data {photos}")
    output = capsys.readouterr().out
    right = np.mean([row["label"] == row["name"].split("/")[0] for row in rows])
    assert float(re.search(r"accuracy: \S+, in int8 (\S+)", output)[1]) == pytest.approx(
        right, 1e-3
    )
    assert (run.parent / "export/model.onnx").stat().st_size < (
        run / "model/model.safetensors"
    ).stat().st_size / 2
    operations = {node.op_type for node in onnx.load(run.parent / "export/model.onnx").graph.node}
    assert {"MatMulInteger", "Conv"} <= operations and "ConvInteger" not in operations


def test_a_graph_that_differs_from_torch_is_not_exported(tmp_path, monkeypatch, capsys):
    write = export.write_graph

    def write_wrongly(graph, file):
        write(graph, file)
        next(graph.module.parameters()).data.neg_()

    monkeypatch.setattr(export, "write_graph", write_wrongly)
    assert tool("export", STORED / "moco", "--output", tmp_path / "export") == 1
    assert "nothing is exported" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused_by_name(recordings, tiny_model, run, capsys):
    train(CLASSIFIER, run, "--data", recordings, "--steps 1 --encoder", tiny_model("ast"))
    assert tool("export", run, "--output", run.parent / "export") == 2
    assert "AST encoder cannot be exported" in capsys.readouterr().err
    assert tool("export", run, "--output", recordings) == 2


def test_a_failed_export_leaves_nothing_and_a_mount_point_is_written_in_place(
    photos, run, tmp_path, monkeypatch, capsys
):
    train(CLASSIFIER, run, "--width 16 --steps 2 --batch-size 8 --data", photos)
    assert tool("export", run, "--int8 --int8-bound 0 --output", tmp_path / "new") == 1
    assert "nothing is exported" in capsys.readouterr().err and not (tmp_path / "new").exists()

    def full_disk(graph, file):
        assert file.is_relative_to(tmp_path / "mounted")  # so that no move crosses disks
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "mounted/lost+found").mkdir(parents=True)
    monkeypatch.setattr("common.tools.export.write_graph", full_disk)
    assert tool("export", run, "--output", tmp_path / "mounted") == 1
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "mounted").iterdir()] == ["lost+found"]


def test_the_script_reads_tables_as_predict_does(tmp_path, run):
    rng = np.random.default_rng(0)
    columns = [f"{axis}{at}" for at in range(12) for axis in ("ax", "ay")]
    rows = [
        ("xy"[at % 2], *rng.normal(0, (1 + at % 2, 1), (12, 2)).round(3).flat) for at in range(8)
    ]
    data = write_table(tmp_path / "a.csv", ("label", *columns), *rows)
    train(CLASSIFIER, run, "--data", data, SHORT, "--width 8")
    assert_same_classes(predicted(run, data), run, data)

    frame = pd.read_csv(data)[sorted(columns, reverse=True)]
    frame.to_csv(tmp_path / "b.csv", sep=";", decimal=",", encoding="utf-16")
    frame.to_parquet(tmp_path / "b.parquet")
    frame.to_excel(tmp_path / "b.xlsx")
    (1000 * frame).to_csv(tmp_path / "units.csv")
    files = [tmp_path / f"b.{suffix}" for suffix in ("csv", "parquet", "xlsx")]
    found = by_script(run.parent / "export", *files)
    for first in (0, 8, 16):
        assert_same_classes(found[first : first + 8], run, data)
    with pytest.raises(AssertionError, match="check the units"):
        by_script(run.parent / "export", tmp_path / "units.csv")


@pytest.mark.exhaustive
def test_windows_of_recordings_at_another_rate(tmp_path, run):
    def logged(name, rate):
        times = np.arange(8 * rate) / rate
        rows = [(n, t, np.sin(t * (3 + n)), "ab"[n]) for n in (1, 0) for t in times]
        return write_table(tmp_path / name, ("id", "time", "v", "label"), *rows)

    train(CLASSIFIER, run, "--data", logged("a.csv", 10), SHORT, "--width 8 --window 20")
    rows = predicted(run, new := logged("b.csv", 20))
    assert_same_classes(rows, run, new)
    assert [(row["name"], row["start"]) for row in rows[:2]] == [(f"{new}:1", 0), (f"{new}:1", 2)]
