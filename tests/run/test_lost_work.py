"""Moving, copying and extending a run, and damage to it, through the real command."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import (
    CLASSIFIER,
    TOY,
    assert_identical,
    call,
    checkpoints,
    distance,
    exported,
    read,
    tool,
    train,
)

from common import load_model
from common.core.storage import replacing


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("file", ["config.yaml", "model/config.yaml"])
def test_a_moved_run_resumes_where_it_now_is(run, tmp_path, file):
    assert call(TOY, "--stop-at 9 --output", run) == 0
    identity = read(run, "run.json")["id"]
    moved = run.rename(tmp_path / "moved")
    assert call(TOY, "--config", moved / file) == 0
    assert not run.exists()
    assert read(moved, "run.json")["id"] == identity
    assert_identical(moved, train(TOY, tmp_path / "unbroken"))


def test_a_lone_models_config_does_not_write_into_its_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = files_of(train(TOY, run))
    shutil.copytree(run / "model", "shared_model")
    assert call(TOY, "--config shared_model/config.yaml --steps 24") == 0
    assert files_of(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--config {}/config.yaml", "--output {}"])
def test_a_copy_leaves_the_original_and_its_wandb_run_alone(run, tmp_path, monkeypatch, flag):
    monkeypatch.setenv("WANDB_MODE", "offline")
    before = files_of(train(TOY, run))
    copy = shutil.copytree(run, tmp_path / "try", symlinks=True)
    assert call(TOY, flag.format(copy), "--steps 30") == 0
    assert files_of(run) == before
    assert read(copy, "results.json")["step"] == 30
    ours, theirs = (read(folder, "run.json")["wandb"]["id"] for folder in (copy, run))
    assert ours != theirs
    assert [log.name for log in copy.glob("wandb/offline-run-*/*.wandb")] == [f"run-{ours}.wandb"]


def test_a_finished_state_stays_usable_while_the_run_is_extended(run):
    flags = "--val-size 0 --test-size 2 --keep 1"
    train(TOY, run, flags)
    model, results = exported(run), read(run, "results.json")
    assert call(TOY, flags, "--steps 60 --stop-at 33 --output", run) == 0
    kept = run / "finished/step-00000020"
    assert distance(exported(run), model) == distance(exported(kept), model) == 0
    assert read(kept, "results.json") == results
    assert checkpoints(run) == [20, 33]
    assert call(TOY, flags, "--steps 60 --output", run) == 0
    assert (read(run, "model/model.json")["step"], checkpoints(run)) == (60, [60])
    assert distance(load_model(kept, TOY).state_dict(), model) == 0


@pytest.mark.parametrize("file", ["optimizer.pt", "model.safetensors", "manifest.json"])
def test_damage_to_the_best_checkpoint_does_not_cost_the_best_weights(run, file):
    train(TOY, run, "--overfits --stop-at 14")
    best = exported(run)
    (run / "checkpoints/step-00000010" / file).write_bytes(b"damaged")
    assert call(TOY, "--overfits --output", run) == 0
    assert read(run, "results.json")["model_step"] == 10
    assert distance(exported(run), best) == 0


def test_a_pause_behind_a_damaged_best_checkpoint_keeps_its_export(run):
    best = exported(train(TOY, run, "--stop-at 10"))
    (run / "checkpoints/step-00000010/optimizer.pt").write_bytes(b"damaged")
    assert call(TOY, "--stop-at 9 --output", run) == 0
    assert distance(exported(run), best) == 0


def test_a_finished_run_exports_a_deleted_model_again(run, capsys):
    train(TOY, run, "--test-size 2")
    model, results = exported(run), read(run, "results.json")
    shutil.rmtree(run / "model")
    assert call(TOY, "--test-size 2 --output", run) == 0
    assert (distance(exported(run), model), read(run, "results.json")) == (0, results)
    assert call(TOY, "--test-size 2 --output", run) == 0
    assert capsys.readouterr().err.count("already finished") == 1


def test_a_finished_run_evaluates_new_test_data(run, tmp_path, capsys):
    rng = np.random.default_rng(0)

    def series(name):
        np.savez(tmp_path / name, x=rng.normal(size=(8, 30)), y=np.arange(8) % 2)
        return tmp_path / name

    flags = ("--width 4 --steps 2 --output", run, "--data", series("train.npz"))
    assert call(CLASSIFIER, *flags) == 0
    losses = []
    for _ in range(2):  # the second time, the same path holds other series
        assert call(CLASSIFIER, *flags, "--test-data", series("test.npz")) == 0
        losses.append(read(run, "results.json")["test/log_loss"])
    assert losses[0] != losses[1]
    assert "already finished" not in capsys.readouterr().err
    assert call(CLASSIFIER, *flags) == call(CLASSIFIER, "--config", run / "config.yaml") == 0
    assert capsys.readouterr().err.count("already finished") == 2
    assert read(run, "results.json")["test/log_loss"] == losses[1]


def test_two_writers_of_one_file_each_write_their_own(tmp_path):
    path = tmp_path / "out.csv"
    with replacing(path) as first:
        first.write_text("first")
        with replacing(path) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert files_of(tmp_path) == {path: b"first"}


def test_run_folders_and_our_pictures_are_never_data(pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pictures, tmp_path / "here"))
    flags = "--data . --output runs/a --width 4 --steps 4 --eval-every 2 --val-fraction 0.2"
    assert call(CLASSIFIER, flags, "--stop-at 2") == 0
    assert call(CLASSIFIER, "inspect", flags) == tool("compare runs/a") == 0
    assert len(list(Path("runs").rglob("*.png"))) > 3
    assert call(CLASSIFIER, flags) == 0
    assert len(read(Path("runs/a"), "model/model.json")["assets"]["classes"]) == 10


def test_compare_shows_the_step_at_which_a_run_stopped(run, tmp_path, capsys):
    train(TOY, run, "--stop-at 11 --log-every 5")
    assert tool("compare", run, "--output", tmp_path / "curves.png") == 0
    assert re.search(r"(?m)^step +11$", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["a\u3000b", "it's $HOME", "zero\u200dwidth\x1b"])
def test_the_hint_to_resume_as_it_was_works_in_a_shell(tmp_path, capsys, name):
    run = train(TOY, tmp_path / name, "--stop-at 2")
    assert call(TOY, "--lr 1 --output", run) == 2
    hint = re.search(r"\(--config (.*)\), or start", capsys.readouterr().err)[1]
    pasted = subprocess.check_output(["bash", "-c", f"printf %s {hint}"], text=True)
    assert call(TOY, "--config", Path(pasted)) == 0
    assert read(run, "results.json")["step"] == 20


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(
    tmp_path, monkeypatch
):
    import threading

    from common.run import checkpoint
    from common.training.turns import Turns

    expected = train(TOY, tmp_path / "plain", "--keep 9")
    went_on, write, take = threading.Event(), checkpoint._write, Turns.take

    def slow_write(*arguments):
        assert went_on.wait(60), "training waited for the disk"
        write(*arguments)

    def noting_take(turns, share):
        if share.step == 7:
            went_on.set()
        return take(turns, share)

    monkeypatch.setattr(checkpoint, "_write", slow_write)
    monkeypatch.setattr(Turns, "take", noting_take)
    run = train(TOY, tmp_path / "run", "--keep 9")
    name = "checkpoints/step-00000004/manifest.json"
    assert read(run, name) == read(expected, name)
