"""What a run's ancestors have learned is never scored, and `model/` gives nothing private away."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from generated import write_blotches
from harness import ROOT, exported, read, tool, train, write_table

from common.cli.catalogue import recipe_of_run
from common.run.export.model_folder import public_config

SMALL = "--preset small --width 2 --image-size 16 --steps 2 --batch-size 4 --warmup-steps 0"


@pytest.fixture
def first(tmp_path, monkeypatch):
    """A network that has been trained on all 40 pictures of `old`."""
    monkeypatch.chdir(tmp_path)
    return train("classifier", Path("first"), "--data", write_blotches(Path("old"), 40), SMALL)


def scored(run):
    return len(np.load(run / "held_out.npy"))


@pytest.mark.parametrize("flag", ["--backbone ./first", "--init-from first --val-fraction 0.3"])
def test_what_an_ancestor_has_learned_gives_no_figure(first, flag):
    run = train("classifier", Path("second"), "--data old --test-data old --steps 2", flag)
    assert not [name for name in read(run, "results.json") if name.endswith("accuracy")]


def test_only_new_examples_validate_even_through_a_run_between(first):
    write_blotches(Path("other"), 8, seed=1)
    train("classifier", Path("second"), "--data other --init-from first --steps 2")
    shutil.rmtree(first)
    write_blotches(Path("new"), 20, seed=2)
    third = train(
        "classifier", Path("third"), "--data old --data new --backbone ./second --steps 2"
    )
    rows = (third / "samples/step-00000002/classes.csv").read_text().splitlines()[1:]
    assert sum(int(row.split(",")[1]) for row in rows) == 20


def test_a_resume_keeps_its_validation_data_once_the_ancestor_is_gone(first):
    write_blotches(Path("new"), 20, seed=2)
    flags = "--data old --data new --init-from first --val-fraction 0.3 --steps 4"
    second = train("classifier", Path("second"), flags, "--stop-at 2")
    assert 0 < scored(second) < 12
    shutil.rmtree(first)
    assert tool("classifier --config second/config.yaml") == 0


def test_a_lone_model_is_known_by_its_whole_data_set(first):
    shutil.copytree(first / "model", "lone")
    run = train("classifier", Path("second"), "--data old --backbone ./lone --steps 2")
    assert "val/accuracy" not in read(run, "results.json")


def test_a_frozen_encoder_has_learned_nothing(first, tiny_model):
    train("classifier", Path("probe"), "--data old --steps 2 --backbone", tiny_model("dinov2"))
    run = train("classifier", Path("second"), "--data old --backbone ./probe --steps 2")
    assert "val/accuracy" in read(run, "results.json")


def test_audit_refuses_an_encoder_that_has_learned_the_labels(first, capsys):
    assert tool("classifier audit --data old --backbone ./first --output audit") == 2
    assert "was trained on 40 of these labels" in capsys.readouterr().err


def test_a_model_names_no_path_or_account_from_any_folder(first, tmp_path, tiny_model, monkeypatch):
    shutil.copytree(tiny_model("dinov2"), "secret-models/dinov2")
    shutil.copytree("old", "secret-patients")
    flags = "--data secret-patients --steps 2 --views 0 --wandb-entity secret-team"
    train("classifier", Path("secret-run"), flags, "--backbone secret-models/dinov2")
    run = train("classifier", tmp_path / "second", flags, "--backbone secret-run")
    for folder in (tmp_path / "secret-run/model", run / "model"):
        for file in folder.iterdir():
            assert b"secret" not in file.read_bytes() and bytes(tmp_path) not in file.read_bytes()
        assert "base_model" not in (folder / "README.md").read_text()
        assert "local/backbone" in (folder / "README.md").read_text().split("## Pretrained")[1]
    monkeypatch.chdir("/")
    assert "secret" not in repr(public_config(recipe_of_run(run).open(run)))


def test_an_earlier_models_relative_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = ROOT / "tests/format_2/finished/ridge"
    assert public_config(recipe_of_run(run).open(run)).backbone == "local/backbone"


def test_a_card_names_the_hub_model_behind_a_run(first):
    about = read(first, "model/model.json") | {"pretrained": ["facebook/dinov2-small"]}
    (first / "model/model.json").write_text(json.dumps(about))
    run = train("classifier", Path("second"), "--data old --backbone ./first --steps 2")
    header = yaml.safe_load((run / "model/README.md").read_text().split("---")[1])
    assert header["base_model"] == ["facebook/dinov2-small"]


def test_no_shapelet_is_a_window_of_a_training_series(tmp_path):
    series = np.random.default_rng(0).normal(70, 10, (20, 11)).round(2)
    rows = (["ab"[number % 2], *values] for number, values in enumerate(series))
    table = write_table(tmp_path / "d.csv", ["label", *(f"t{n}" for n in range(11))], *rows)
    weights = exported(train("classifier", tmp_path / "run", "--data", table, "--steps 2"))
    banks = [w for name, w in weights.items() if ".banks.signal." in name and w.shape[0] == 14]
    shapelets = np.concatenate([(bank[:11] / -bank[11]).T for bank in banks])
    correlations = np.corrcoef(series, shapelets)[:20, 20:]
    assert len(shapelets) > 4000 and np.abs(correlations).max() < 0.995


def test_fixed_features_pass_on_no_label_so_their_examples_still_validate(tmp_path):
    noise = np.random.default_rng(0).normal(size=(60, 16))
    np.savez(tmp_path / "noise.npz", x=noise, y=np.arange(60) % 2)
    flags = "--data", tmp_path / "noise.npz", "--network fixed --steps 20"
    first = train("classifier", tmp_path / "first", *flags)
    second = train("classifier", tmp_path / "second", *flags, "--init-from", first)
    accuracy = read(second, "results.json")["val/accuracy"]
    assert accuracy == read(first, "results.json")["val/accuracy"]
    assert accuracy < 0.75
