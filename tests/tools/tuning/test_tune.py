import errno
import math
import os
import sys

import numpy as np
import pytest
import yaml
from harness import ROOT, TOY, Job, checkpoints, read, tool, train, words

from common import Config, UserError
from common.cli.catalogue import load_recipe
from common.core.errors import LockstepError
from common.tools.tuning.space import choose_space, read_space
from common.tools.tuning.study import Study, run_trial


def write_space(path, parameters, **rest):
    path.write_text(yaml.safe_dump({"parameters": parameters, **rest}, sort_keys=False))
    return path


@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("sweeps/*.yaml")))
def test_what_a_shipped_sweep_draws_are_valid_settings(name, tmp_path):
    recipe, _ = load_recipe(name.partition("-")[0])
    space = read_space(ROOT / f"sweeps/{name}.yaml", recipe.settings, {"data"})
    study = Study(tmp_path, space, 0, {}, {})
    defaults = study.next_trial(2)
    defaults.state, defaults.value = "finished", 1.0
    values = space.flag_values(study.next_trial(2).settings)
    config = recipe.parse([f"--{key}={value}" for key, value in values.items()])
    assert not defaults.settings and space.searched.keys() <= config.given_values.keys()


def test_the_distributions_are_those_of_a_sweep_file(tmp_path):
    parameters = {
        "lr": {"distribution": "log_uniform", "min": math.log(1e-4), "max": math.log(1e-2)},
        "weight_decay": {"distribution": "log_uniform_values", "min": "1e-3", "max": "1e-1"},
        "warmup-steps": {"min": 2, "max": 5},
        "batch_size": {"distribution": "q_log_uniform_values", "min": 8, "max": 64, "q": 8},
        "betas": {"values": [[0.5, 0.9], [0.9, 0.99]]},
    }
    file = write_space(tmp_path / "s.yaml", parameters, metric={"name": "val/loss"})
    space = read_space(file, Config, ())
    study, drawn = Study(tmp_path, space, 0, {}, {}), []
    while trial := study.next_trial(13):
        trial.state, trial.value = "finished", 1.0
        drawn.append(space.flag_values(trial.settings))
    assert drawn.pop(0) == {}
    assert len({values["lr"] for values in drawn}) == 12
    for values in drawn:
        assert 1e-4 <= float(values["lr"]) <= 1e-2 and 1e-3 <= float(values["weight_decay"]) <= 0.1
        assert 2 <= int(values["warmup_steps"]) <= 5 and int(values["batch_size"]) % 8 == 0
        assert values["betas"] in ("[0.5,0.9]", "[0.9,0.99]")


@pytest.mark.parametrize(
    ("parameters", "rest", "message"),
    [
        ({"lr": {"values": [1]}}, {"metric": {"name": "test/loss"}}, "validation data only"),
        ({"lrr": {"values": [1]}}, {}, "Did you mean lr"),
        ({"lr": {"min": 1}}, {}, "it needs 'max'"),
        ({"lr": 0.1}, {}, "cannot be searched"),
        ({"lr": {"value": 0.1}}, {}, "nothing to search"),
        ({"val_fraction": {"values": [0.1, 0.2]}}, {}, "the same validation data"),
    ],
)
def test_a_wrong_space_is_refused(tmp_path, parameters, rest, message):
    with pytest.raises(UserError, match=message):
        read_space(write_space(tmp_path / "s.yaml", parameters, **rest), Config, ())


def test_a_search_without_validation_data_is_refused_before_any_trial(tmp_path, capsys):
    space = write_space(tmp_path / "s.yaml", {"lr": {"values": [0.1]}})
    assert tool("tune", TOY, "--val-size 0 --space", space, "--output", tmp_path / "search") == 2
    assert "by validation data, and there is none" in capsys.readouterr().err
    assert not (tmp_path / "search").exists()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_killed_search_resumes_prunes_survives_a_failure_and_its_best_reproduces(tmp_path):
    rates = {"lr": {"values": [0.05, -1, 0.02, 1e-7]}}
    space, search = write_space(tmp_path / "s.yaml", rates, method="grid"), tmp_path / "search"
    flags = words("--steps 600 --eval-every 50 --log-every 50 --save-every 50")
    arguments = words("tune", TOY, "--space", space, "--output", search, "--trials 5", *flags)
    with Job([sys.executable, "-m", "common.tools.main", *arguments], tmp_path / "log") as job:
        job.until_step(search / "trial-001", 50)
    assert read(search, "trials.json")["trials"][1]["state"] == "running"

    assert tool(*arguments) == 0
    trials = read(search, "trials.json")["trials"]
    states = [trial["state"] for trial in trials]
    assert states == ["finished", "finished", "failed", "finished", "pruned"]
    assert len(read(search / "trial-001", "run.json")["launches"]) == 2
    assert checkpoints(search / "trial-004")[-1] < 600
    assert yaml.safe_load((search / "trial-000/config.yaml").read_text())["wandb_group"] == "search"
    again = train(TOY, tmp_path / "again", "--config", search / "best.yaml")
    best = min(trial["value"] for trial in trials if trial["state"] == "finished")
    assert read(again, "results.json")["val/loss"] == best
    assert tool(*arguments, "--batch-size 5") == 2


def templates(path, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(20) % 4
    np.savez(path, x=rng.normal(size=(4, 16))[labels] + rng.normal(size=(20, 16)), y=labels)
    return path


def test_the_space_is_that_of_the_model_that_auto_chooses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe, flags = load_recipe("classifier")[0], ["--data", str(templates(tmp_path / "a.npz"))]
    assert tool("configs") == 0
    space, name = choose_space(None, recipe, flags, None)
    assert name == "classifier-fixed" and "width" not in space.searched and not space.fixed
    assert "width" in choose_space(None, recipe, [*flags, "--preset=small"], None)[0].searched

    write_space(tmp_path / "sweeps/classifier.yaml", {"lr": {"values": [0.1]}})
    assert list(choose_space(None, recipe, flags, None)[0].searched) == ["lr"]


@pytest.mark.exhaustive
def test_the_first_trial_is_the_default_run_and_changed_data_is_refused(tmp_path, run, capsys):
    flags = "--data", templates(tmp_path / "a.npz"), "--network rocket --steps 2"
    search = tmp_path / "search"
    assert tool("tune classifier --trials 1 --output", search, *flags) == 0
    usual = read(train("classifier", run, *flags), "results.json")
    assert read(search / "trial-000", "results.json") == pytest.approx(usual)

    templates(tmp_path / "a.npz", seed=1)
    assert tool("tune classifier --trials 2 --output", search, *flags) == 2
    assert "training data has changed" in capsys.readouterr().err


def test_a_full_disk_does_not_use_up_a_trial(tmp_path):
    file = write_space(tmp_path / "s.yaml", {"lr": {"values": [1]}}, metric={"name": "val/loss"})
    study = Study(tmp_path, read_space(file, Config, ()), 0, {}, {})
    trial = study.next_trial(1)
    failing = [sys.executable, "-c", f"exit('Error: {os.strerror(errno.ENOSPC)}.')"]
    with pytest.raises(LockstepError, match="does not count"):
        run_trial(study, trial, failing, tmp_path / trial.name)
    assert study.next_trial(1) is trial and trial.state == "running"
