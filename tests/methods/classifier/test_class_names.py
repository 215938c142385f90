"""The classes' names count as far as the labels bear them out, and can stand in for labels."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import CLASSIFIER, call, exported, read, read_csv, train, write_table

from common import UserError, load_predictor
from common.data.reading import Reading
from common.methods.classifier.class_names import (
    in_words,
    name_scores,
    read_classes,
    self_trained_on_names,
)
from common.methods.classifier.linear_probe import LinearProbe, ProbeFeatures

CLASSES, SIZE = 12, 64
SIZES = {"output": SIZE, "layer 1/mean": SIZE}
NAMES = "red,green,blue,gold"


class World:
    """Generated features around a centre for each class, and names that lie near those."""

    def __init__(self, name_noise=0.7):
        torch.manual_seed(0)
        self.centres = torch.randn(CLASSES, 2 * SIZE)
        near = self.centres[:, :SIZE] + name_noise * torch.randn(CLASSES, SIZE)
        self.names = 40 * F.normalize(near)

    def sample(self, each):
        labels = torch.arange(CLASSES).repeat(each)
        return self.centres[labels] + 3.5 * torch.randn(len(labels), 2 * SIZE), labels

    def accuracy(self, ridge):
        x, labels = self.sample(200)
        return (((x - ridge.mean) @ ridge.weight.T + ridge.bias).argmax(1) == labels).float().mean()


def probe_of(x, labels, names, is_one_shot=False):
    features = ProbeFeatures(x, F.one_hot(labels).float(), np.arange(len(x)), SIZES, x.device)
    features.is_one_shot = is_one_shot
    probe = LinearProbe(features, features.targets)
    if is_one_shot:
        probe.add_prototypes()
    if names is not None:
        features.names = name_scores(names, x, slice(0, SIZE))
        probe.add_names("hard")
    return probe.ridge


@pytest.mark.parametrize("each", [1, 3])
def test_true_names_gain_and_shuffled_or_meaningless_ones_change_nothing(each):
    world = World(name_noise=0.3)
    data = world.sample(each)
    plain = probe_of(*data, None, each == 1)
    assert world.accuracy(probe_of(*data, world.names, each == 1)) > world.accuracy(plain) + 0.03
    for names in (world.names.roll(1, 0), 40 * F.normalize(torch.randn(CLASSES, SIZE))):
        assert torch.equal(probe_of(*data, names, each == 1).weight, plain.weight)


def test_self_training_beats_the_names_alone_and_a_few_labels_beat_that():
    world = World(name_noise=1.2)
    x, labels = world.sample(60)
    names = name_scores(world.names, x, slice(0, SIZE))
    alone = (names.scores.argmax(1) == labels).float().mean()
    given = torch.zeros(len(x), CLASSES)
    without = world.accuracy(self_trained_on_names(x, SIZES, names, given))
    given[:48] = F.one_hot(labels[:48])
    assert alone + 0.03 < without < world.accuracy(self_trained_on_names(x, SIZES, names, given))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Oat-Milk", "Oat Milk"),
        ("AnnualCrop", "Annual Crop"),
        ("003.Sooty_Albatross", "Sooty Albatross"),
        ("c17", "c17"),
        ("7up", "7up"),
    ],
)
def test_a_folders_name_becomes_words(name, words):
    assert in_words(name) == words


def test_classes_are_a_list_or_a_file_with_descriptions(tmp_path):
    (tmp_path / "names.txt").write_text("c1: a cat, asleep\r\n\r\n dog \r\n", "utf-8-sig")
    assert read_classes(str(tmp_path / "names.txt"), Reading()) == {
        "c1": "a cat, asleep",
        "dog": "",
    }
    assert list(read_classes("cat, dog", Reading())) == ["cat", "dog"]
    for value, message in (
        ("cat,Cat", "twice"),
        ("name.txt", "does not exist"),
        ("cat,", "two or more"),
    ):
        with pytest.raises(UserError, match=message):
            read_classes(value, Reading())


@pytest.fixture
def pool(photos, tmp_path):
    (tmp_path / "pool").mkdir()
    for file in photos.glob("*/*"):
        shutil.copy(file, tmp_path / f"pool/{file.parent.name} {file.name}")
    return tmp_path / "pool"


def test_an_unlabelled_folder_is_told_the_ways_on(pool, run, toy_rival):
    with pytest.raises(UserError, match=r"(?s)--classes cat,dog.*suggest"):
        train(CLASSIFIER, run, "--data", pool)


def test_the_loop_from_names_by_guesses_and_corrections(
    pool, photos, tmp_path, run, toy_rival, capsys
):
    train(CLASSIFIER, run, "--data", pool, "--classes", NAMES)
    assert "no figure until" in " ".join(capsys.readouterr().err.split())
    assert not any(name.startswith(("val/", "test/")) for name in read(run, "results.json"))
    assert not any("text" in name for name in exported(run))
    predictor = load_predictor(run)
    assert predictor.classes == NAMES.split(",")

    table, tasks = tmp_path / "labels.csv", tmp_path / "tasks.json"
    flags = "--data", pool, "--count 16 --output", table, "--label-studio", tasks
    assert call(CLASSIFIER, "suggest", run, *flags) == 0
    rows = read_csv(table)
    assert (
        list(rows[0]) == ["name", "label", "guess", "confidence"]
        and (tmp_path / "labels.png").is_file()
    )
    files = [pool / row["name"] for row in rows]
    assert [row["guess"] for row in rows] == predictor.predict(files)
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        predictor.predict_proba(files).max(1), abs=1e-3
    )
    first = json.loads(tasks.read_text())[0]
    assert first["data"]["image"].endswith(rows[0]["name"].replace(" ", "%20"))
    assert first["predictions"][0]["result"][0]["value"] == {"choices": [rows[0]["guess"]]}

    for row in rows:
        row["label"] = row["name"].split()[0]
    write_table(table, rows[0].keys(), *(row.values() for row in rows))
    better = train(
        CLASSIFIER, tmp_path / "better", "--data", pool, "--table", table, "--classes", NAMES
    )
    everything = sorted(pool.iterdir())
    assert load_predictor(better).predict(everything) == [f.name.split()[0] for f in everything]


def test_suggest_guesses_by_names_without_a_run(pool, tmp_path, toy_rival):
    flags = "--data", pool, "--classes", NAMES, "--count 5 --output", tmp_path / "a.csv"
    assert call(CLASSIFIER, "suggest", *flags) == 0
    rows = read_csv(tmp_path / "a.csv")
    assert len(rows) == 5 and all(
        row["guess"] in NAMES.split(",") and not row["label"] for row in rows
    )


def test_names_that_fit_no_label_are_refused(photos, run, toy_rival):
    with pytest.raises(UserError, match="label: description"):
        train(CLASSIFIER, run, "--data", photos, "--classes a,b,c,d")


def test_audit_writes_its_flagged_labels_as_tasks(photos, tmp_path, toy_rival):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "red/0.png").rename(data / "blue/stray.png")
    flags = "--data", data, "--output", tmp_path / "audit", "--label-studio", tmp_path / "a.json"
    assert call(CLASSIFIER, "audit", *flags) == 0
    first = json.loads((tmp_path / "a.json").read_text())[0]
    assert first["data"]["image"].endswith("blue/stray.png")
    assert first["predictions"][0]["result"][0]["value"] == {"choices": ["red"]}
