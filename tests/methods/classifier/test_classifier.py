"""The classifier recipe: its losses, networks, splits and commands."""

import json
import shutil

import numpy as np
import pytest
import torch
from harness import (
    CLASSIFIER,
    build,
    call,
    exported,
    history,
    read,
    read_csv,
    scored_on_itself,
    train,
    write_table,
)
from sklearn import metrics
from torch.nn import functional as F

from common.audio.encoders import SoundEncoder
from common.core.batches import Examples
from common.methods.classifier.metrics import calibration_error
from common.models.masked import pad_batch
from common.series.encoders import SeriesEncoder
from recipes.classifier import example_losses

TINY = "--width 8 --batch-size 12 --warmup-steps 0 --lr 0.02"
NAMES = np.array(["-1", "007", "NA"])


def traces(count=60, seed=0):
    """Three frequencies, in units far from 1."""
    rng, kinds = np.random.default_rng(seed), np.arange(count) % 3
    waves = np.sin(np.outer(0.3 + 0.6 * kinds, np.arange(40)) + rng.uniform(0, 7, (count, 1)))
    return 500 + 20 * (waves + rng.normal(0, 0.7, waves.shape)), kinds


def save(path, **arrays):
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, (x, kinds) = tmp_path_factory.mktemp("classifier"), traces()
    data = save(folder / "a.npz", x=x, y=NAMES[kinds])
    return train(CLASSIFIER, folder / "run", "--data", data, TINY, "--steps 60")


def test_predict_and_evaluate_agree_with_scikit_learn(trained, tmp_path, capsys):
    x, kinds = traces(90, seed=1)
    labelled, bare = save(tmp_path / "a.npz", x=x, y=NAMES[kinds]), save(tmp_path / "b.npz", x=x)
    for data in (labelled, bare):
        output = data.with_suffix(".csv")
        assert call(CLASSIFIER, "predict", trained, "--data", data, "--output", output) == 0
    rows = read_csv(tmp_path / "b.csv")
    assert rows == read_csv(tmp_path / "a.csv")
    assert list(rows[0]) == [
        "name",
        "label",
        "p_-1",
        "p_007",
        "p_NA",
        "confidence",
        "unknown",
        "anomaly_score",
    ]
    assert [row["name"] for row in rows] == [str(number) for number in range(90)]
    p = np.array([[float(row[f"p_{name}"]) for name in NAMES] for row in rows])
    p, said = p / p.sum(1, keepdims=True), [row["label"] for row in rows]
    assert call(CLASSIFIER, "evaluate", trained, "--data", labelled, "--samples", tmp_path) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["accuracy"] == metrics.accuracy_score(NAMES[kinds], said) > 0.8
    assert found["macro_f1"] == metrics.f1_score(NAMES[kinds], said, average="macro")
    assert found["log_loss"] == pytest.approx(metrics.log_loss(kinds, p), abs=1e-5)
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(kinds, p, multi_class="ovr"))
    assert [row["class"] for row in read_csv(tmp_path / "classes.csv")] == NAMES.tolist()
    assert (tmp_path / "confusion.png").is_file()


def test_a_small_set_is_all_trained_on_and_exports_its_last_weights(trained):
    assert read(trained, "results.json") == {"step": 60, "model_step": 60}
    assert history(trained)[-1]["train/epoch"] == 12


def test_an_unseen_label_is_reported_and_counts_as_wrong(trained, tmp_path, capsys):
    data = save(tmp_path / "a.npz", x=traces(4)[0], y=["0", "0", "0", "0"])
    assert call(CLASSIFIER, "evaluate", trained, "--data", data) == 0
    output, notices = capsys.readouterr()
    assert (json.loads(output)["accuracy"], json.loads(output)["unseen_labels"]) == (0, 4)
    assert "never saw" in notices


@pytest.mark.parametrize("network", ["residual", "inception", "sound"])
@pytest.mark.parametrize("training", [False, True])
def test_padding_changes_nothing(network, training):
    torch.manual_seed(0)
    encoder = SoundEncoder(20, 8) if network == "sound" else SeriesEncoder(network, 20, 8, 3)
    series = [np.random.default_rng(n).normal(size=(n, 20)).astype("f") for n in (1, 17, 50)]
    batch = pad_batch(series)
    encoder(**batch)  # running statistics that are not those of padding
    together = encoder.train(training)(**batch)
    longer = F.pad(batch["values"], (0, 0, 0, 13), value=9), F.pad(batch["mask"], (0, 13))
    torch.testing.assert_close(encoder(*longer), together, atol=1e-4, rtol=0)
    if not training:
        alone = torch.cat([encoder(**pad_batch([one])) for one in series])
        torch.testing.assert_close(alone, together, atol=1e-4, rtol=0)


def test_kl_is_zero_at_a_perfect_fit():
    targets = torch.tensor([[0.2, 0.8, 0.0], [0.0, 0.0, 1.0]])
    assert (
        example_losses(targets.clamp(min=1e-30).log(), {"targets": targets}, "soft").abs().max()
        < 1e-6
    )
    assert example_losses(torch.zeros(2, 3), {"targets": targets}, "soft")[
        1
    ].item() == pytest.approx(np.log(3))


def test_class_weights_are_normalised_over_the_whole_batch(tmp_path):
    x, kinds = traces(9)
    data = save(tmp_path / "a.npz", x=x, y=NAMES[kinds])
    task = build(CLASSIFIER, "--data", data, "--class-weights NA=5,007=2 --label-smoothing 0")
    parts = [task.load(Examples(run, run, 1, 0)) for run in (range(2), range(2, 9))]
    model = task.model.eval()
    ours = sum(task.forward(model, part, 1)["loss"] for part in parts) / sum(
        map(task.weight, parts)
    )
    logits = torch.cat([model(**part["inputs"]) for part in parts])
    theirs = F.cross_entropy(logits, torch.from_numpy(kinds), torch.tensor([1.0, 2, 5]))
    torch.testing.assert_close(ours, theirs)


def test_calibration_error_by_hand():
    confidence, right = np.array([0.9, 0.9, 0.5, 0.5]), np.array([1, 0, 1, 1])
    assert calibration_error(confidence, right) == pytest.approx(0.5 * 0.4 + 0.5 * 0.5)


@pytest.mark.parametrize(("labels", "words"), [("auto", "sigmoid"), ("soft", "KL divergence")])
def test_several_labels_train_both_ways_with_rows_that_have_none(run, capsys, labels, words):
    x, kinds = traces()
    hot = np.stack([kinds > 0, kinds > 1, kinds == 1], axis=1)
    data = save(run.parent / "a.npz", x=x, y=hot)
    train(CLASSIFIER, run, *scored_on_itself(data), TINY, "--steps 60 --labels", labels)
    notices = capsys.readouterr().err
    assert "found several classes" in notices
    assert words in notices
    assert history(run)[-1]["train/skipped_steps"] == 0
    assert read(run, "results.json")["test/mean_average_precision"] > 0.9


def test_groups_stay_together_and_statistics_come_from_training_alone(tmp_path):
    (x, kinds), patients = traces(), np.arange(60) // 6
    x += 100 * patients[:, None]
    data = save(tmp_path / "a.npz", x=x, y=kinds, who=patients)
    task = build(CLASSIFIER, "--data", data, "--group-column who --val-fraction 0.3")
    taught = [int(task.name_of(index)) for index in range(task.train_size)]
    assert len(task.val) == 18
    assert not set(patients[taught]) & {int(item.group) for item in task.val}
    assert task.model.standardise.mean[0].item() == pytest.approx(x[taught].mean())


@pytest.mark.parametrize("file", ["", "model/model.safetensors"])
def test_init_from_loads_the_body_and_replaces_a_head_for_other_classes(trained, run, capsys, file):
    x, kinds = traces()
    data = save(run.parent / "a.npz", x=x, y=kinds)
    flags = "--init-from", trained / file, "--freeze-backbone --steps 2"
    ours, theirs = exported(train(CLASSIFIER, run, "--data", data, *flags)), exported(trained)
    assert all(ours[name].equal(theirs[name]) for name in ours if name.startswith("encoder."))
    notices = capsys.readouterr().err
    assert ": encoder.*\n" in notices
    assert "Starting afresh: standardise.*, head.*" in notices


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "flags"), [("pictures", "--image-size 16"), ("recordings", "")])
def test_images_and_audio_in_class_folders(request, run, kind, flags):
    data, output = request.getfixturevalue(kind), run.parent / "p.csv"
    train(CLASSIFIER, run, "--data", data, TINY, flags, "--steps 100")
    assert call(CLASSIFIER, "predict", run, "--data", data, "--output", output) == 0
    assert np.mean([row["name"].split("/")[0] == row["label"] for row in read_csv(output)]) > 0.7


def test_predict_never_replaces_a_file_that_it_reads(tmp_path, run, pictures, capsys):
    data = shutil.copytree(pictures, tmp_path / "data")
    train(CLASSIFIER, run, "--data", data, "--steps 1 --width 4")
    rows = [(file.relative_to(data), file.parent.name) for file in data.glob("*/*")]
    labels = write_table(data / "labels.csv", ("file_name", "label"), *rows)
    before = labels.read_bytes()
    assert call(CLASSIFIER, "predict", run, "--data", data, "--output", labels) == 2
    picture = data / rows[0][0]
    assert call(CLASSIFIER, "inspect --data", data, "--output", picture) == 2
    assert capsys.readouterr().err.count("would replace the data") == 2
    assert (labels.read_bytes(), picture.read_bytes()) == (
        before,
        (pictures / rows[0][0]).read_bytes(),
    )
    for _ in range(2):  # its own last result is no part of the data
        assert call(CLASSIFIER, "predict", run, "--data", data, "--output", data / "said.csv") == 0


def test_predict_never_replaces_a_series_in_its_folder(tmp_path, run):
    rows = [
        (label, *(n + t**power for t in range(9)))
        for power, label in enumerate("ab")
        for n in range(3)
    ]
    files = [write_table(tmp_path / "data" / f"{name}.csv", *rows) for name in ("train", "test")]
    train(CLASSIFIER, run, "--data", tmp_path / "data", "--steps 1 --width 4")
    before = files[0].read_bytes()
    assert call(CLASSIFIER, "predict", run, "--data", tmp_path / "data", "--output", files[0]) == 2
    assert files[0].read_bytes() == before
