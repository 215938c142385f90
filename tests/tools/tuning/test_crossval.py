"""`lockstep crossval`, and the folds beneath it."""

from collections import Counter

import numpy as np
import pytest
from harness import CLASSIFIER, LIGHTER, ROOT, TINY_VAE, build, read, tool
from hypothesis import given
from hypothesis import strategies as st

from common.data.splits.holding_out import Fold

QUICK = "--network rocket --steps 2"


@pytest.fixture
def data(tmp_path):
    rng, kinds = np.random.default_rng(0), np.arange(36) % 2
    x = rng.normal(size=(36, 16)) + kinds[:, None] * np.sin(np.arange(16))
    np.savez(tmp_path / "a.npz", x=x, y=kinds, who=np.arange(36) // 6, part=np.arange(36) // 18)
    return tmp_path / "a.npz"


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from("abcdefg"))).map(
        lambda rows: [*rows, (0, "a"), (0, "b"), (0, "c")]
    ),
    st.integers(2, 3),
)
def test_every_example_is_held_out_once_with_its_group_or_in_proportion(rows, count):
    labels, groups = zip(*rows, strict=True)
    stratified = np.array([Fold(n, count, 0).of_examples(labels) for n in range(count)])
    grouped = np.array([Fold(n, count, 0).of_groups(labels, groups) for n in range(count)])
    assert (stratified.sum(0) == 1).all() and (grouped.sum(0) == 1).all() and grouped.any(1).all()
    assert len(set(zip(groups, grouped.argmax(0), strict=True))) == len(set(groups))
    for label, size in Counter(labels).items():
        held = stratified[:, np.equal(labels, label)].sum(1)
        assert np.abs(held - size / count).max() < 1


def test_it_sums_up_folds_and_seeds_names_the_groups_and_resumes(data, run, capsys):
    command = "crossval classifier --folds 3 --seeds 2 --group-column who --data", data, QUICK
    assert tool(*command, "--output", run, "--stop-at 1") == 1
    assert tool(*command, "--output", run) == 0
    runs = [run / f"fold-{fold}-seed-{seed}" for fold in range(3) for seed in range(2)]
    assert len(read(runs[0], "run.json")["launches"]) == 2
    values = [read(own, "results.json")["val/brier"] for own in runs]
    assert read(run, "results.json")["val/brier"] == {
        "mean": pytest.approx(np.mean(values)),
        "std": pytest.approx(np.std(values, ddof=1)),
        "values": values,
    }
    held = [read(own, "run.json")["fold"]["held_out_groups"] for own in runs]
    assert held[::2] == held[1::2]
    assert sorted(group for own in held[::2] for group in own) == list("012345")
    assert f"Fold 0 held out {', '.join(held[0])}" in capsys.readouterr().out
    assert tool(*command, "--output", run, "--lr 0.5") == 2


def test_a_column_may_give_the_folds(data, run):
    assert tool("crossval classifier --fold-column part --data", data, QUICK, "--output", run) == 0
    assert [fold["held_out_groups"] for fold in read(run, "folds.json")["folds"]] == [["0"], ["1"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "fixture", "flags"),
    [
        ("retrieval", "pictures", "--width 8 --batch-size 8"),
        ("moco", "pictures", LIGHTER["moco"] + " --batch-size 4"),
        ("captioning", "sounds", LIGHTER["captioning"]),
        ("vae", "recordings", TINY_VAE + " --pairs 0"),
        (ROOT / "templates/my_recipe.py", None, ""),
    ],
)
def test_it_runs_any_recipe(request, run, recipe, fixture, flags):
    data = ["--data", request.getfixturevalue(fixture)] if fixture else []
    assert tool("crossval", recipe, *data, flags, "--folds 2 --steps 2 --output", run) == 0
    assert any(name.startswith("val/") for name in read(run, "results.json"))
    first, second = (read(run / f"fold-{n}-seed-0", "run.json") for n in range(2))
    assert first["data_fingerprint"] != second["data_fingerprint"]


def test_the_split_follows_the_seed_unless_it_has_its_own(data):
    def held_out(flags):
        task = build(CLASSIFIER, "--data", data, "--width 8 --val-fraction 0.3", flags)
        return [item.name for item in task.val]

    assert held_out("--seed 1") == held_out("--seed 2 --split-seed 1") != held_out("--seed 2")
