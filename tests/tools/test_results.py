"""Seeing results without an account: `runs`, `report`, the pictures, TensorBoard and MLflow."""

import base64
import io
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from filelock import FileLock
from harness import (
    TOY,
    history,
    read,
    read_csv,
    tool,
    train,
    write_table,
)
from PIL import Image

from common.core.samples import Sound
from common.run import history as curves
from common.vision.sheets import Sheet, Tile

HOSTILE = "=<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(TOY, folder / "a-slow", "--lr 0.0001")
    train(TOY, folder / HOSTILE, "--lr 0.05")
    train(TOY, folder / "search" / "paused", "--lr 0.01 --stop-at 4")
    (folder / "damaged").mkdir()
    (folder / "damaged" / "run.json").write_text("{")
    return folder


def test_runs_are_ranked_with_their_state_and_progress(folder, tmp_path, capsys):
    assert tool("runs", folder, "--output", tmp_path / "runs.csv") == 0
    rows = read_csv(tmp_path / "runs.csv")
    assert [(row["run"], row["state"], row["step"], row["lr"]) for row in rows] == [
        (f"'{HOSTILE}", "finished", "20", "0.05"),
        ("a-slow", "finished", "20", "0.0001"),
        ("paused", "stopped", "4", "0.01"),
    ]
    assert float(rows[0]["best"]) == read(folder / HOSTILE, "results.json")["val/loss"]
    assert "damaged" in capsys.readouterr().err
    assert tool("runs", folder, "--sort lr") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines] == ["lr", "0.0001", "0.01", "0.05"]


def test_a_live_run_is_told_from_a_killed_one(folder, run, capsys):
    shutil.copytree(folder / "search" / "paused", run)
    (run / ".holder").write_text("pid 1")
    with FileLock(run / ".lock"):
        assert tool("runs", run.parent) == 0
    assert tool("runs", run.parent) == 0
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()[1::2]] == [
        "running",
        "killed",
    ]


def test_compare_takes_a_folder_of_runs(folder, tmp_path, capsys):
    assert tool("compare", folder, "--output", tmp_path / "curves.png") == 0
    assert capsys.readouterr().out.splitlines()[0].split()[-2:] == ["a-slow", "paused"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_report_holds_its_media_and_users_text_stays_text(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "runs")
    samples = tmp_path / "runs" / "a-slow" / "samples" / "step-00000020"
    write_table(samples / "captions.csv", ("sound", "caption"), ("1.wav", "</td><script>"))
    sound = Sound(np.sin(np.arange(800.0)), 8000).render()
    (samples / "1.wav").write_bytes(sound)
    assert tool("report", tmp_path / "runs", "--output", tmp_path / "r.html") == 0

    page = Page((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert {HOSTILE, "</td><script>", "lr", "0.0001"} <= set(page.texts)
    assert not any(tag in ("script", "link") or "onerror" in own for tag, own in page.tags)
    media = [(tag, own["src"].partition(";base64,")[2]) for tag, own in page.tags if "src" in own]
    assert [tag for tag, _ in media] == ["img", "audio"]
    assert base64.b64decode(media[1][1]) == sound


def size_of(png):
    return Image.open(io.BytesIO(png)).size


def test_metrics_that_were_measured_once_share_one_panel():
    loss = {"loss": {"train": [(1, 2.0), (2, 1.0)]}}
    once = {f"metric {number}": {"val": [(2, 0.5)]} for number in range(8)}
    assert size_of(curves.draw(loss | once)) == size_of(curves.draw(loss | {"lr": loss["loss"]}))


def test_images_with_notes_fill_a_grid():
    tiles = [[Tile(np.zeros((8, 8, 3), np.uint8))]] * 12
    width, height = size_of(Sheet(tiles, notes=["a.png\ncat"] * 12).render())
    assert 0.8 < width / height < 1.6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tensorboard_and_mlflow_get_each_row_once_across_a_lost_checkpoint(run, monkeypatch):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(run.parent)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{run.parent}/mlflow.db")
    flags = "--log-with tensorboard mlflow --test-size 3"
    train(TOY, run, flags, "--stop-at 12")
    shutil.rmtree(run / "checkpoints" / "step-00000012")
    train(TOY, run, flags)
    expected = [(row["step"], row["train/loss"]) for row in history(run) if "train/loss" in row]

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    drawn = [(event.step, pytest.approx(event.value)) for event in events.Scalars("train/loss")]
    assert drawn == expected
    client = MlflowClient()
    (copy,) = client.search_runs([client.get_experiment_by_name("lockstep").experiment_id])
    sent = client.get_metric_history(copy.info.run_id, "train/loss")
    assert sorted((metric.step, metric.value) for metric in sent) == expected
    assert copy.info.status == "FINISHED" and copy.data.params["lr"] == "0.05"
    assert copy.data.metrics["test/loss"] == read(run, "results.json")["test/loss"]


def test_compare_shows_the_step_at_which_a_run_stopped(run, tmp_path, capsys):
    train(TOY, run, "--stop-at 11 --log-every 5")
    assert tool("compare", run, "--output", tmp_path / "curves.png") == 0
    assert re.search(r"(?m)^step +11$", capsys.readouterr().out)
