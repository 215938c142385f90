"""Moving, copying and extending a run, through the real command."""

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
    train,
)

from common import load_model


def files_of(folder):
    """Without the log of W&B's service, which outlives a run in the tests' one process."""
    files = (path for path in folder.rglob("*") if path.name != "debug-core.log")
    return {path: path.read_bytes() for path in files if path.is_file()}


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


@pytest.mark.parametrize("name", ["a\u3000b", "it's $HOME", "zero\u200dwidth\x1b"])
def test_the_hint_to_resume_as_it_was_works_in_a_shell(tmp_path, capsys, name):
    run = train(TOY, tmp_path / name, "--stop-at 2")
    assert call(TOY, "--lr 1 --output", run) == 2
    hint = re.search(r"\(--config (.*)\), or start", capsys.readouterr().err)[1]
    pasted = subprocess.check_output(["bash", "-c", f"printf %s {hint}"], text=True)
    assert call(TOY, "--config", Path(pasted)) == 0
    assert read(run, "results.json")["step"] == 20


def test_an_edited_card_outlives_an_extension(run):
    card = train(TOY, run) / "model/README.md"
    train(TOY, run, "--steps 25")
    assert not card.with_name("README.new.md").exists()
    card.write_text("Ours.")
    train(TOY, run, "--steps 30")
    assert card.read_text() == "Ours."
    assert "toy recipe" in card.with_name("README.new.md").read_text()


@pytest.mark.slow
def test_fit_leaves_the_callers_wandb_run_alone(run, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    with wandb.init(dir=tmp_path, mode="offline", config={"ours": 1}) as own:
        train(TOY, run)
        assert wandb.run is own and dict(own.config) == {"ours": 1}
        own.log({"still": 1})
        assert "train/loss" not in dict(own.summary)
    wandb.teardown()
    assert list(run.glob(f"wandb/offline-run-*/run-{read(run, 'run.json')['id']}.wandb"))
