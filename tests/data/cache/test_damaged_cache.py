"""A cache that is damaged, unwritable or full."""

import os
import sys
from dataclasses import replace

import pyarrow as pa
import pytest
from harness import CLASSIFIER, MOCO, call, distance, finish, train, weights, words
from pyarrow import parquet

from common import fit
from common.cli.catalogue import load_recipe

FLAGS = "--width 4 --steps 6 --batch-size 8 --val-fraction 0"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(bytes(50_000))


def cut_short(path):
    os.truncate(path, 1000)


@pytest.mark.parametrize("damage", [zero_the_middle, cut_short])
def test_damage_between_runs_is_noticed(cache, pictures, tmp_path, capsys, damage):
    first = train(CLASSIFIER, tmp_path / "first", FLAGS, "--data", pictures)
    damage(*cache.glob("*.arrow"))
    second = train(CLASSIFIER, tmp_path / "second", FLAGS, "--data", pictures)
    assert "decoded again" in capsys.readouterr().err
    assert distance(weights(first), weights(second)) == 0


@pytest.mark.parametrize("damage", [zero_the_middle, cut_short])
def test_damage_during_a_run_is_mended(cache, pictures, tmp_path, damage):
    recipe, _ = load_recipe("classifier")

    def build_with_damage(config):
        task = recipe.build(config)

        def load(examples):
            if examples.step == 3:
                damage(*cache.glob("*.arrow"))
            return task.load(examples)

        return replace(task, load=load)

    flags = words(FLAGS, "--data", pictures, "--output", tmp_path / "damaged")
    damaged = fit(recipe.parse(flags), build_with_damage)
    whole = train(CLASSIFIER, tmp_path / "whole", FLAGS, "--data", pictures)
    assert distance(weights(damaged), weights(whole)) == 0


def test_an_unwritable_cache_names_its_variable(cache, pictures, run, capsys):
    cache.write_text("a file is in the way")
    assert call(CLASSIFIER, FLAGS, "--data", pictures, "--output", run) == 2
    assert "LOCKSTEP_CACHE" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "parquet"])
def test_a_full_cache_disk_is_not_blamed_on_the_data(cache, pictures, tmp_path, form):
    data = pictures
    if form == "parquet":
        cells = [{"bytes": path.read_bytes() + bytes(2000)} for path in pictures.glob("*/*")]
        parquet.write_table(pa.table({"image": cells}), data := tmp_path / "train.parquet")
    limited = ["bash", "-c", 'ulimit -f 100; exec "$@"', "_", sys.executable]
    command = limited + words(MOCO, "--steps 1 --data", data)
    status, output = finish(command, tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert status and "LOCKSTEP_CACHE" in output and "Write it again" not in output, output
