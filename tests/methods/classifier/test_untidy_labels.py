"""Labels as people type them are the classes or numbers that they mean, or draw a question."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from harness import CLASSIFIER, build, call, read, train, write_table
from PIL import Image

from common import UserError, load_predictor
from common.data.tables.spellings import spellings
from common.models.ridge import solve_masked, solve_ridge

TIME_CELLS = [f"t{n}" for n in range(16)]
FAST = "--network rocket --steps 20"


def table(path, labels, column="label"):
    values = np.random.default_rng(0).normal(size=(len(labels), 16)).round(3).tolist()
    rows = ((label, *own) for label, own in zip(labels, values, strict=True))
    return write_table(path, (column, *TIME_CELLS), *rows)


def learned(path, labels, *flags, column="label"):
    return build(CLASSIFIER, "--preset small --data", table(path, labels, column), *flags)


@pytest.mark.parametrize(
    ("counts", "changes"),
    [
        ({"cat": 9, "Cat": 2, "cat ": 1, "dog": 9}, {"Cat": "cat", "cat ": "cat"}),
        ({"1": 9, "1.0": 9, "2": 5}, {"1.0": "1"}),
        ({"big cat": 3, "big  cat": 1, "dog": 3}, {"big  cat": "big cat"}),
        ({"OK": 9, "ok": 8, "NG": 5}, {"ok": "OK"}),
        ({"A": 30, "a": 1, "B": 30}, {"a": "A"}),
        ({"A": 9, "a": 8, "B": 9, "b": 7}, {}),
        ({"AA": 9, "Aa": 15, "aa": 8}, {}),
        ({"cat": 3, "NaN": 2, "#N/A": 1, "NA": 4, "none": 3}, {"NaN": "", "#N/A": ""}),
        ({"0": 5, "1": 5, "NA": 1, "?": 1}, {"NA": "", "?": ""}),
    ],
)
def test_spellings(counts, changes):
    assert spellings(Counter(counts).elements()) == changes


def test_training_and_later_data_get_one_spelling(tmp_path, run, capsys):
    data = table(tmp_path / "a.csv", ["cat", "dog", "cat", "dog", "Cat", "#N/A"] * 3)
    assert load_predictor(train(CLASSIFIER, run, "--data", data, FAST)).classes == ["cat", "dog"]
    assert read(run, "model/model.json")["examples"] == 15
    assert "'Cat' as 'cat'" in capsys.readouterr().err
    assert call(CLASSIFIER, "evaluate", run, "--data", table(data, ["CAT", "Dog", "NaN"])) == 0
    assert "unseen_labels" not in json.loads(capsys.readouterr().out)
    as_typed = learned(data, ["cat", "Cat", "dog"] * 3, "--no-tidy-labels")
    assert as_typed.assets["classes"] == ["Cat", "cat", "dog"]


AGES = np.random.default_rng(0).integers(20, 70, 120).tolist()


@pytest.mark.parametrize(
    ("labels", "column"),
    [(AGES, "label"), ([*AGES, "old"], "target"), ([n - 20 for n in AGES * 9], "age")],
)
def test_many_whole_numbers_draw_a_question(tmp_path, labels, column):
    with pytest.raises(UserError, match=r"(?s)--labels regression.*--labels hard"):
        learned(tmp_path / "a.csv", labels, "--label-column", column, column=column)


@pytest.mark.parametrize(
    ("labels", "column"),
    [
        (list(range(1, 41)) * 2 + [1], "label"),
        (AGES, "class"),
        ([n**3 for n in range(20)] * 4, "y"),
    ],
)
def test_numbered_classes_do_not(tmp_path, labels, column):
    assert learned(tmp_path / "a.csv", labels, column=column).assets["labels"] == "hard"


def test_numbers_with_thousands_and_one_unknown(tmp_path):
    numbers = np.linspace(500, 2000, 31)
    labels = [*(f"{number:,.0f}" for number in numbers), "unknown"]
    task = learned(tmp_path / "a.csv", labels)
    assert (task.train_size, task.assets["mean"]) == (31, [pytest.approx(1250)])
    task = learned(tmp_path / "a.csv", [*(numbers / 7).round(2), "unknown"])
    assert (task.train_size, task.assets["labels"]) == (31, "regression")


@pytest.mark.parametrize("network", [FAST, "--preset small --width 8 --steps 100 --distortion 0"])
def test_an_empty_cell_of_several_labels_is_unknown(tmp_path, run, network):
    rng, time = np.random.default_rng(0), np.arange(16)
    truth = np.array([(at % 2, at // 2 % 2) for at in range(120)])
    values = truth @ [np.sin(0.3 * time), np.cos(2 * time)] + rng.normal(0, 0.1, (120, 16))
    rows = [
        (a, "" if at // 4 % 10 < 7 else b, *values[at]) for at, (a, b) in enumerate(truth.tolist())
    ]
    data, test = (
        write_table(tmp_path / name, ("a", "b", *TIME_CELLS), *own)
        for name, own in (("a.csv", rows[:80]), ("b.csv", rows[80:]))
    )
    train(CLASSIFIER, run, "--data", data, "--test-data", test, "--label-key a,b", network)
    assert ((load_predictor(run).predict_proba(values[80:]) > 0.5) == truth[80:]).all()
    assert read(run, "results.json")["test/accuracy"] == 1


def test_a_masked_ridge_is_that_of_the_known_rows():
    generator = torch.Generator().manual_seed(0)
    features, targets = (torch.randn(30, n, generator=generator).double() for n in (8, 2))
    known, folds = torch.ones(30, 2, dtype=torch.bool), torch.arange(30)
    known[:10, 1] = False
    masked = solve_masked(features.clone(), [8], [1], targets, folds, known)
    alone = solve_ridge(features[10:].clone(), [8], [1], targets[10:, 1:], folds[:20])
    scores = [(features - own.mean) @ own.weight.T + own.bias for own in (masked, alone)]
    torch.testing.assert_close(scores[0][:, 1:], scores[1])
    torch.testing.assert_close(masked.loo_scores[10:, 1:], alone.loo_scores)


def pictures_in(folder, names):
    for at, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(at).integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / name)


def test_a_missing_row_is_unknown_and_an_empty_list_is_none(tmp_path):
    pictures_in(tmp_path, [f"{n}.png" for n in range(8)])
    rows = zip((f"{n}.png" for n in range(5)), ("a", "b", "a;b", "[]", ""), strict=True)
    write_table(tmp_path / "labels.csv", ("file_name", "labels"), *rows)
    task = build(CLASSIFIER, "--data", tmp_path)
    assert (task.train_size, task.assets["classes"]) == (4, ["a", "b"])


def test_one_folder_is_named_as_one_class(tmp_path):
    pictures_in(tmp_path, [f"cat/{n}.png" for n in range(4)])
    with pytest.raises(UserError, match="only the folder cat"):
        build(CLASSIFIER, "--data", tmp_path)


def test_an_error_names_the_flag_that_was_typed(tmp_path):
    with pytest.raises(UserError, match="--label-column cannot be kind"):
        learned(tmp_path / "a.csv", ["a", "b"], "--label-column kind")


@pytest.mark.parametrize("form", ["csv", "json"])
@pytest.mark.parametrize("has_prefix", [True, False])
def test_label_studio(tmp_path, form, has_prefix):
    uploaded = [f"{0xA1B2C300 + n:x}-my part{n}.png" for n in range(6)]
    pictures_in(tmp_path / "images", [name[0 if has_prefix else 9 :] for name in uploaded])
    urls = [f"/data/upload/1/{name.replace(' ', '%20')}" for name in uploaded]
    choices = [["cat"], ["dog"], ["cat", "dog"]] * 2
    if form == "csv":
        cells = [json.dumps({"choices": own}) if own[1:] else own[0] for own in choices]
        header = "annotation_id", "annotator", "choice", "id", "image", "lead_time"
        rows = [(n, n % 2, cells[n], n, urls[n], 2.5) for n in range(6)]
        write_table(tmp_path / "project.csv", header, *rows)
    else:
        results = [[{"from_name": "choice", "value": {"choices": own}}] for own in choices]
        tasks = [
            {"id": n, "data": {"image": urls[n]}, "annotations": [{"result": results[n]}]}
            for n in range(6)
        ]
        (tmp_path / "project.json").write_text(json.dumps(tasks))
    task = build(CLASSIFIER, "--data", tmp_path, "--test-data", tmp_path, "--no-group-related")
    assert [sorted(item.label) for item in task.test] == choices


def test_label_studios_annotators_vote(tmp_path):
    pictures_in(tmp_path, ["a.png", "b.png"])
    rows = [(1, 1, "cat", 1, "a.png"), (2, 2, "dog", 1, "a.png"), (3, 1, "dog", 2, "b.png")]
    write_table(tmp_path / "p.csv", ("annotation_id", "annotator", "choice", "id", "image"), *rows)
    task = build(CLASSIFIER, "--data", tmp_path, "--test-data", tmp_path, "--no-group-related")
    assert [i.label for i in task.test] == [{"cat": 0.5, "dog": 0.5}, {"cat": 0, "dog": 1}]
