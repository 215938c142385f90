"""Writing checkpoints, and what damage to one costs."""

import pytest
from harness import (
    TOY,
    call,
    distance,
    exported,
    read,
    train,
)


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


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(
    tmp_path, monkeypatch
):
    import threading

    from common.run import checkpoint
    from common.training.step import Turns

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
