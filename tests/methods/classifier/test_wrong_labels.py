"""Training on labels of which many are wrong, and on several people's votes."""

import shutil

import numpy as np
import pytest
import torch
from harness import CLASSIFIER, assert_identical, build, read, train, weights, write_table
from torch.nn import functional as F

from common.data.tables.votes import reliabilities
from common.methods.classifier.label_noise import LabelNoise

NAMES = np.array(["ant", "bee", "cat", "dog"])


def waves(count, seed):
    rng, kinds = np.random.default_rng(seed), np.arange(count) % 4
    phases = rng.uniform(0, 7, (count, 1))
    x = np.sin(np.outer(0.3 + 0.5 * kinds, np.arange(24)) + phases) + rng.normal(
        0, 0.6, (count, 24)
    )
    return x.round(3), kinds


def careless(kinds, rate, seed):
    rng = np.random.default_rng(100 + seed)  # not the waves', or a phase would tell a wrong label
    return np.where(rng.random(len(kinds)) < rate, rng.integers(4, size=len(kinds)), kinds)


def table(path, x, **labels):
    header = [*labels, *(f"t{at}" for at in range(x.shape[1]))]
    return write_table(path, header, *np.column_stack([*labels.values(), x]))


@pytest.fixture
def clean(tmp_path):
    x, kinds = waves(400, 9)
    flags = "--network rocket --steps 20 --true-class-probabilities --test-data"
    return flags, table(tmp_path / "test.csv", x, label=NAMES[kinds])


def test_wrong_labels_are_doubted_and_right_ones_are_not(tmp_path, clean, capsys):
    x, kinds = waves(400, 0)
    data = "--data", table(tmp_path / "a.csv", x, label=NAMES[careless(kinds, 0.3, 0)]), *clean
    doubting = train(CLASSIFIER, tmp_path / "doubting", *data)
    assert "look like noise" in capsys.readouterr().err
    trusting = train(CLASSIFIER, tmp_path / "trusting", *data, "--no-doubt-labels")
    ours, theirs = (read(run, "results.json") for run in (doubting, trusting))
    assert ours["test/accuracy"] >= theirs["test/accuracy"]
    assert ours["test/log_loss"] < 0.7 * theirs["test/log_loss"]
    train(CLASSIFIER, tmp_path / "parts", *data, "--stop-at 5")
    assert_identical(train(CLASSIFIER, tmp_path / "parts", *data), doubting)
    table(tmp_path / "a.csv", x, label=NAMES[kinds])
    assert not weights(train(CLASSIFIER, tmp_path / "right", *data))["trust"].any()


def test_votes_do_better_than_their_majority(tmp_path, clean):
    x, kinds = waves(300, 0)
    votes = np.stack([careless(kinds, rate, seed) for seed, rate in enumerate((0.3, 0.4, 0.9))])
    majority = np.where(votes[1] == votes[2], votes[1], votes[0])
    files = (
        table(tmp_path / "a.csv", x, **{f"rater_{n}": NAMES[own] for n, own in enumerate(votes)}),
        table(tmp_path / "b.csv", x, label=NAMES[majority]),
    )
    runs = (train(CLASSIFIER, file.with_suffix(""), "--data", file, *clean) for file in files)
    ours, theirs = (read(run, "results.json")["test/log_loss"] for run in runs)
    assert ours < theirs


@pytest.mark.parametrize(
    ("header", "flags"), [("labeller_1 labeller_2", ""), ("Ann Bo", "--label-column Ann,Bo")]
)
def test_a_column_for_each_person_is_read_as_votes(photos, tmp_path, header, flags):
    rows = [(f"{f.parent.name}/{f.name}", "cat", "dog") for f in sorted(photos.glob("*/*"))]
    rows[:3] = [(rows[0][0], "cat", "Cat "), (rows[1][0], "", "dog"), (rows[2][0], "NaN", "")]
    file = write_table(tmp_path / "votes.csv", ["file_name", *header.split()], *rows)
    flags = "--preset small --val-data", photos, "--no-group-related --table", file, flags
    task = build(CLASSIFIER, "--data", photos, *flags)
    assert (task.assets["classes"], task.assets["labels"], task.train_size) == (
        ["cat", "dog"],
        "soft",
        23,
    )
    first, second, third = (item.label for item in task.val[:3])
    assert list(first) == ["cat"] and list(second) == ["dog"] and len(third) == 2


@pytest.mark.parametrize("spellings", [("1", "1.0"), ("caf\xe9", "Cafe\u0301"), ("a b", "a  b")])
def test_a_person_is_trusted_no_less_for_another_spelling(spellings):
    def weights_with(spelling):
        rows = [{"a": spellings[0], "b": spellings[0], "c": spelling}, dict.fromkeys("abc", "2")]
        return reliabilities("abc", 50 * rows)

    assert weights_with(spellings[1]) == dict.fromkeys("abc", 1)
    assert weights_with("3")["c"] < 0.5


def test_the_training_table_does_not_label_test_files_of_the_same_names(photos, tmp_path):
    names = [f"{file.parent.name}/{file.name}" for file in sorted(photos.glob("*/*"))]
    wrong = zip(names, ["red", "green", "blue", "test"] * 6, strict=True)
    file = write_table(tmp_path / "labels.csv", ("file_name", "label"), *wrong)
    flags = "--preset small --no-group-related --table", file, "--data", photos, "--test-data"
    tested = build(CLASSIFIER, *flags, other := shutil.copytree(photos, tmp_path / "other")).test
    assert {item.name: [*item.label] for item in tested} == {n: n.split("/")[:1] for n in names}
    (other / "red/0.png").rename(other / "red/new.png")
    file.write_text(file.read_text() + "red/new.png,blue\n")
    labels = {item.name: [*item.label] for item in build(CLASSIFIER, *flags, other).test}
    assert (labels["red/new.png"], labels["red/1.png"]) == (["blue"], ["red"])


def test_a_person_who_guesses_counts_for_little():
    kinds = np.arange(600) % 4
    votes = {
        name: careless(kinds, rate, ord(name))
        for name, rate in zip("abcd", (0.1, 0.3, 1, 0.3), strict=True)
    }
    counts = reliabilities(
        "abcd", [{name: str(own[at]) for name, own in votes.items()} for at in range(600)]
    )
    assert counts["a"] > counts["b"] > 0.8 and counts["c"] < 0.2


def test_a_rare_class_that_is_hard_to_see_is_not_taken_for_noise():
    kinds = np.where(np.arange(3000) % 50 == 0, 2, np.arange(3000) % 2)
    scores = F.one_hot(torch.tensor(kinds % 2), 3) + 0.25 * torch.randn(
        3000, 3, generator=torch.Generator().manual_seed(0)
    )
    noisy = np.where(np.random.default_rng(0).random(3000) < 0.2, np.roll(kinds, 7), kinds)
    votes = F.one_hot(torch.tensor(noisy)).float()
    noise = LabelNoise.of(scores, votes)
    assert noise.is_evident and noise.trust[2] > noise.trust[0] + 2.5
