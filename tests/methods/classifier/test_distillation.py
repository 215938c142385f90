"""`--teacher`: a student learns a classifier's soft labels."""

import shutil

import numpy as np
import pytest
from generated import write_blotches
from harness import CLASSIFIER, assert_identical, exported, history, read, tool, train, weights

from common import UserError, load_predictor
from common.cli.catalogue import load_recipe
from common.training.complete_settings import completed


@pytest.fixture
def teacher(photos, tmp_path, toys):
    return train(CLASSIFIER, tmp_path / "teacher", "--data", photos, "--views 0")


@pytest.fixture
def pool(photos, tmp_path):
    """Generated colours like the teacher's, without labels."""
    from PIL import Image

    rng = np.random.default_rng(1)
    (tmp_path / "pool").mkdir()
    colours = [(160, 0, 0), (0, 160, 0), (0, 0, 160), (160, 130, 0)]
    for number in range(60):
        pixels = rng.integers(90, size=(36, 40, 3)) + colours[number % 4]
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"pool/{number}.png")
    return tmp_path / "pool"


def test_the_targets_are_the_teachers_probabilities_drawn_towards_any_label(teacher, photos, pool):
    recipe, _ = load_recipe("classifier")
    flags = ["--data", photos, "--unlabelled-data", pool, "--teacher", teacher]
    config = completed(recipe.parse(list(map(str, flags))))
    from common.methods import classifier

    predictor = load_predictor(teacher)
    data = classifier.load(config, predictor)
    files = [(photos if example.label else pool) / example.name for example in data.train]
    expected = predictor.predict_proba(files)
    labels = data.scheme.truth(data.train)
    expected = np.where(labels.any(1, keepdims=True), (expected + labels) / 2, expected)
    assert len(files) == 84
    assert data.targets.values.toarray() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("flags", ["", "--no-freeze-backbone --steps 4", "--wise-ft 0.5 --steps 4"])
def test_a_student_needs_no_label_and_says_what_it_loses(
    teacher, pool, tmp_path, run, flags, capsys
):
    for file in sorted(pool.iterdir())[:12]:
        name = ("red", "green", "blue", "gold")[int(file.stem) % 4]
        (tmp_path / "test" / name).mkdir(parents=True, exist_ok=True)
        shutil.move(file, tmp_path / "test" / name)
    train(
        CLASSIFIER,
        run,
        "--data",
        pool,
        "--test-data",
        tmp_path / "test",
        "--teacher",
        teacher,
        flags,
    )
    results = read(run, "results.json")
    assert results["test/accuracy"] == results["test/teacher_accuracy"] == 1
    assert "val/accuracy" not in results and ("val/agreement" in results) == bool(flags)
    printed = capsys.readouterr()
    assert "it loses 0.0 points" in " ".join((printed.out + printed.err).split())
    assert load_predictor(run).classes == load_predictor(teacher).classes


WISE = "--wise-ft 0.25 --steps 6 --eval-every 3 --lr 0.01 --keep 9"


def test_a_tuned_student_is_a_probe_between_the_pretrained_and_the_tuned_weights(
    teacher, pool, run
):
    train(CLASSIFIER, run, "--data", pool, "--teacher", teacher, WISE)
    first, last = weights(run, 0), weights(run, 6)
    names = [n for n, t in first.items() if n.startswith("encoder.") and t.is_floating_point()]
    assert any(not first[name].equal(last[f"tuned.{name}"]) for name in names)
    for name in names:
        expected = 0.75 * first[name] + 0.25 * last[f"tuned.{name}"]
        assert last[name].numpy() == pytest.approx(expected.numpy(), abs=1e-5)
    assert not first["head.weight"].equal(last["head.weight"])
    assert not any(name.startswith("tuned.") for name in exported(run))


@pytest.mark.parametrize("stop", [3, 4])
def test_a_paused_student_exports_what_was_validated_and_resumes_to_the_bit(
    teacher, pool, run, tmp_path, stop
):
    flags = "--data", pool, "--teacher", teacher, WISE
    train(CLASSIFIER, run, *flags, "--stop-at", stop)
    scores = {row["step"]: row["val/teacher_brier"] for row in history(run)}
    best = weights(run, min(scores, key=scores.get))
    for name in ("head.weight", next(name for name in best if name.startswith("encoder."))):
        assert exported(run)[name].equal(best[name])
    train(CLASSIFIER, run, *flags)
    assert_identical(run, train(CLASSIFIER, tmp_path / "whole", *flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--ema 0.9", "does not go with --ema"), ("--val-fraction 0", "needs pictures to validate")],
)
def test_what_wise_ft_cannot_do_is_refused(teacher, pool, run, flags, message):
    with pytest.raises(UserError, match=message):
        train(CLASSIFIER, run, "--data", pool, "--teacher", teacher, WISE, flags)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_verify_does_not_blame_a_tuned_student_for_the_rounding_of_its_probe(
    teacher, photos, tiny_model, capsys
):
    flags = "--data", photos, "--teacher", teacher, "--backbone", tiny_model("dinov2")
    assert tool("verify classifier", *flags, "--wise-ft 0.5") == 0
    assert "The promise holds." in capsys.readouterr().out


def test_what_the_teacher_learned_does_not_test_the_student(teacher, photos, pool, run):
    train(CLASSIFIER, run, "--data", pool, "--test-data", photos, "--teacher", teacher)
    results = read(run, "results.json")
    assert results["test/left_out"] == 24 and "test/accuracy" not in results


def test_labels_that_the_teacher_lacks_are_refused(teacher, tmp_path, run):
    write_blotches(tmp_path / "other", 16, classes="abcd")
    with pytest.raises(UserError, match="no classes of --teacher"):
        train(CLASSIFIER, run, "--data", tmp_path / "other", "--teacher", teacher)
