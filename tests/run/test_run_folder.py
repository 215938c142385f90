"""What a run leaves, and what the same folder does with the next command."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from harness import (
    TOY,
    assert_identical,
    call,
    checkpoints,
    distance,
    exported,
    finish,
    history,
    read,
    train,
    weights,
    words,
)

from common import Config, Report, Task, UserError, fit
from common.core.errors import LockstepError
from common.run.history import History


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(TOY, tmp_path_factory.mktemp("unbroken") / "run")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_layout(run, draw_curves, monkeypatch):
    monkeypatch.setattr(History, "draw", draw_curves)
    unbroken = train(TOY, run)
    expected = ["config.yaml", "run.json", "metrics.jsonl", "results.json", "samples/curves.png"]
    assert all((unbroken / name).is_file() for name in [*expected, "model/model.safetensors"])
    record = read(unbroken, "run.json")
    assert (record["format"], record["recipe"]) == (3, "toy")
    assert record["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert record["data_fingerprint"] == {"training": "version 0"}
    assert yaml.safe_load((unbroken / "config.yaml").read_text())["micro_batch_size"] == 11
    assert [row["step"] for row in history(unbroken)] == [3, 6, 9, 10, 12, 15, 18, 20]
    last = history(unbroken, timings=True)[-1]
    assert all(
        last[f"train/{n}"] > 0 for n in ("loss", "root", "lr", "grad_norm", "examples_per_second")
    )
    assert 0 < last["train/data_wait"] < 1


def test_logged_losses_are_means_over_the_window(unbroken, run):
    each = history(train(TOY, run, "--log-every 1"))
    for name in ("train/loss", "train/grad_norm"):
        assert history(unbroken)[1][name] == pytest.approx(sum(row[name] for row in each[3:6]) / 3)


def test_validation_does_not_disturb_training(unbroken, run):
    assert distance(weights(train(TOY, run, "--eval-every 1")), weights(unbroken)) == 0


def test_the_best_weights_are_exported_tested_and_kept_across_restarts(run):
    flags = "--overfits --eval-every 5 --test-size 7 --keep 2 --save-every 2"
    train(TOY, run, flags, "--stop-at 11")
    assert checkpoints(run) == [5, 10, 11]
    assert not (run / "results.json").exists()
    assert distance(exported(run), weights(run, 5)) == 0
    results = read(train(TOY, run, flags), "results.json")
    losses = [row["val/loss"] for row in history(run) if "val/loss" in row]
    assert checkpoints(run) == [5, 18, 20]
    assert (results["step"], results["model_step"]) == (20, 5)
    assert results["test/loss"] == results["val/loss"] == losses[0] < min(losses[1:])


def test_patience_ends_the_run(run):
    results = read(train(TOY, run, "--overfits --eval-every 5 --patience 2"), "results.json")
    assert (results["step"], results["model_step"], checkpoints(run)[-1]) == (15, 5, 15)


@pytest.mark.parametrize(
    ("losses", "ending"), [((2, 9, 7, 5, 3, 1), (5, 5)), ((2, 9, 9.5, 9, 3, 1), (3, 0))]
)
def test_patience_lasts_while_training_catches_up_with_its_start(run, losses, ending):
    scripted = iter(losses)

    def build(config):
        return Task(
            model=torch.nn.Linear(1, 1),
            train_size=4,
            load=lambda examples: {"x": torch.ones(len(examples.indices), 1)},
            forward=lambda model, batch, step: {"loss": model(batch["x"]).square().mean()},
            evaluate=lambda *_: Report({"loss": next(scripted)}),
            reduction="mean",
            val=[0],
            start_competes=True,
        )

    fit(Config(output=str(run), steps=5, batch_size=2, eval_every=1, patience=2), build)
    results = read(run, "results.json")
    assert (results["step"], results["model_step"]) == ending


def test_without_validation_the_last_average_is_exported(run):
    train(TOY, run, "--val-size 0 --ema 0.99 --steps 3 --save-every 1 --keep 3")
    mean = sum(weights(run, step)["last.weight"] for step in (1, 2, 3)) / 3
    assert torch.allclose(exported(run)["last.weight"], mean)


def test_epochs_and_accumulation_are_resolved_in_a_config_that_repeats_the_run(run, tmp_path):
    train(TOY, run, "--epochs 2.5 --gradient-accumulation-steps 3 --stop-at 2")
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["steps"], stored["micro_batch_size"]) == (6, 4)
    assert call(TOY, "--config", run / "config.yaml") == 0
    assert_identical(train(TOY, tmp_path / "again", "--config", run / "config.yaml"), run)


def test_max_minutes_pauses(unbroken, run, capsys):
    assert call(TOY, "--output", run, "--max-minutes 0.00001") == 0
    assert "Paused at step 1 of 20" in capsys.readouterr().err
    assert_identical(train(TOY, run), unbroken)


def test_the_default_folder_is_new_each_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert call(TOY, "--steps 1") == call(TOY, "--steps 1") == 0
    assert len(list(Path("runs").glob("toy-*/results.json"))) == 2


def test_a_finished_run_says_so_and_changes_nothing(unbroken, capsys):
    before = snapshot(unbroken)
    assert call(TOY, "--output", unbroken) == 0
    assert "already finished" in capsys.readouterr().err
    assert snapshot(unbroken) == before


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "bends"), [("constant", False), ("cosine", True)])
def test_more_steps_extend_a_run(run, tmp_path, capsys, schedule, bends):
    train(TOY, run, "--steps 10 --schedule", schedule)
    train(TOY, run, "--steps 20 --schedule", schedule)
    assert ("stretches the cosine schedule" in capsys.readouterr().err) == bends
    straight = train(TOY, tmp_path / "straight", "--schedule", schedule)
    assert (distance(weights(run, 20), weights(straight, 20)) > 0) == bends
    assert read(run, "results.json")["step"] == 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr 0.1 --seed 2", "--seed was 0, now 2; --lr was 0.05, now 0.1"),
        ("--steps 19", "--steps was 20, now 19"),
        ("--epochs 1", "--steps was 20, now 3"),
        ("--data-version 1", "the training data differs"),
    ],
)
def test_a_changed_experiment_is_refused(unbroken, capsys, flags, message):
    before = snapshot(unbroken)
    assert call(TOY, "--output", unbroken, flags) == 2
    said = capsys.readouterr().err
    assert message in said
    assert "--init-from" in said
    assert snapshot(unbroken) == before


def test_a_run_resumes_after_it_is_moved(unbroken, run, tmp_path):
    train(TOY, tmp_path / "first", "--stop-at 7").rename(run)
    assert_identical(train(TOY, run, "--keep 1 --save-every 9"), unbroken)


@pytest.mark.parametrize("name", ["thesis.txt", "run.json"])
def test_a_folder_with_other_things_is_never_written_into(run, name):
    run.mkdir()
    (run / name).write_text("{}")
    with pytest.raises(UserError, match="something other than"):
        train(TOY, run)
    assert snapshot(run) == {run / name: b"{}"}


def test_another_recipes_run_and_a_newer_format_are_refused(unbroken, run, capsys):
    assert call("vae", "--output", unbroken) == 2
    assert (
        "made by the script toy.py, and this is the shipped vae recipe" in capsys.readouterr().err
    )
    shutil.copytree(unbroken, run)
    (run / "run.json").write_text(json.dumps(read(run, "run.json") | {"format": 4}))
    with pytest.raises(UserError, match="format 4"):
        train(TOY, run)


def test_init_from_starts_a_new_run_at_another_ones_weights(unbroken, run, tmp_path):
    train(TOY, run, "--init-from", unbroken, "--lr 1e-30 --steps 1")
    assert torch.equal(weights(run)["last.weight"], exported(unbroken)["last.weight"])
    safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="No weight"):
        train(TOY, tmp_path / "second", "--init-from", tmp_path / "other.safetensors")
    assert not (tmp_path / "second").exists()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("optimizer.pt", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("optimizer.pt", Path.unlink),
        ("manifest.json", lambda path: path.write_text("")),
        (
            "manifest.json",
            lambda p: p.write_text(p.read_text().replace('"step": 14', '"step": 15')),
        ),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken, run, capsys, name, damage):
    train(TOY, run, "--stop-at 14")
    damage(run / "checkpoints/step-00000014" / name)
    assert_identical(train(TOY, run), unbroken)
    said = capsys.readouterr().err
    assert "step-00000014 is damaged" in said
    assert "from step 12" in said


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: shutil.rmtree(path.parent)])
def test_with_no_usable_checkpoint_the_run_refuses_to_start_over(run, damage):
    train(TOY, run, "--stop-at 14")
    for path in list(run.glob("checkpoints/*/model.safetensors")):
        damage(path)
    before = snapshot(run)
    with pytest.raises(UserError, match="no usable checkpoint"):
        train(TOY, run)
    assert snapshot(run) == before


def test_rows_after_the_checkpoint_and_a_torn_line_are_dropped(unbroken, run):
    train(TOY, run, "--stop-at 7")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "train/loss": 1}\n{"step": 12, "tra')
    assert_identical(train(TOY, run), unbroken)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_kill_before_any_write_reaches_the_disk_is_survived(unbroken, tmp_path):
    """A copy of the folder before each sync, rename or removal is what a kill there leaves."""
    live, states = tmp_path / "live", []

    def copying(function):
        def wrapped(*arguments, **options):
            if not copying.busy:
                copying.busy = True
                states.append(shutil.copytree(live, tmp_path / str(len(states))))
                copying.busy = False
            return function(*arguments, **options)

        return wrapped

    copying.busy = False
    flags = "--steps 3 --save-every 1 --keep 1 --log-every 1 --eval-every 2"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("common.run.history.History.draw", lambda _: None)  # most of so short a run
        live.mkdir()
        with pytest.MonkeyPatch.context() as spy:
            for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
                spy.setattr(os, name, copying(getattr(os, name)))
            train(TOY, live, flags)
        assert len(states) > 40
        for state in states:
            assert_identical(train(TOY, state, flags), live)
            assert checkpoints(state) == checkpoints(live)


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_that_harms_no_checkpoint(unbroken, run):
    train(TOY, run, "--stop-at 7")
    before = snapshot(run / "checkpoints")
    size = (run / "checkpoints/step-00000007/optimizer.pt").stat().st_size
    limited = (
        f"import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, ({size - 1},) * 2); "
        f"runpy.run_path({str(TOY)!r}, run_name='__main__')"
    )
    status, output = finish(
        [sys.executable, "-B", "-c", limited, *words("--output", run)], run.parent
    )
    assert status == 1
    assert f"Error: Cannot write {run}/checkpoints/step-00000008: File too large" in output
    assert "Traceback" not in output
    assert snapshot(run / "checkpoints") == before
    assert_identical(train(TOY, run), unbroken)


def test_a_place_that_cannot_be_written_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert call(TOY, "--output", tmp_path / "file/run") == 2
    assert (
        capsys.readouterr()
        .err.splitlines()[1]
        .startswith(f"Error: Cannot write {tmp_path}/file/run")
    )


def test_skipped_updates_are_counted_and_several_in_a_row_stop_the_run(run):
    flags = "--fault forward:nan --fault-steps 2,3,5,6,7 --max-skipped-steps 3 --log-every 1"
    with pytest.raises(LockstepError, match=r"3 updates in a row .* step 7 .* toy-\d+, toy-"):
        train(TOY, run, flags)
    assert [row["train/skipped_steps"] for row in history(run)] == [0, 1, 2, 2, 3, 4]
    assert all(tensor.isfinite().all() for tensor in weights(run, 4).values())


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_halved_micro_batch_is_stored_and_outlives_the_same_command(run, tmp_path):
    train(TOY, run, "--micro-batch-size 11 --fault forward:memory --fault-steps 1 --stop-at 7")
    assert yaml.safe_load((run / "config.yaml").read_text())["micro_batch_size"] == 3
    train(TOY, run, "--micro-batch-size 11")
    assert_identical(run, train(TOY, tmp_path / "small", "--micro-batch-size 3"))


def test_out_of_memory_at_one_example_is_a_clear_error(run, capsys):
    assert call(TOY, "--output", run, "--fault forward:memory --fits 0") == 1
    assert "Step 5 does not fit even one example at a time" in capsys.readouterr().err
