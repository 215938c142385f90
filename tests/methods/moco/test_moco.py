"""MoCo's method, its results, and what its export is good for."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from harness import (
    CLASSIFIER,
    MOCO,
    RETRIEVAL,
    ROOT,
    build,
    call,
    exported,
    history,
    read,
    scored_on_itself,
    train,
    weights,
    words,
)
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from torch.nn import functional as F

from common.cli.catalogue import load_recipe
from common.core.batches import Examples
from common.core.shipped import recipe_files
from common.methods.moco.evaluation import knn_accuracy

TINY = "--image-size 16 --width 8 --batch-size 12 --queue-size 20 --round-size 48 --warmup-steps 0"


@pytest.fixture(scope="module")
def trained(pictures, tmp_path_factory):
    flags = "--steps 4 --save-every 1 --keep 9 --micro-batch-size 5 --key-momentum 0.9"
    run = tmp_path_factory.mktemp("moco") / "run"
    return train(MOCO, run, *scored_on_itself(pictures), TINY, flags)


def test_key_encoder_and_queue_move_once_an_update(trained):
    before, after = weights(trained, 2), weights(trained, 3)
    followed = 0.9 * before["key.1.1.weight"] + 0.1 * after["head.1.weight"]
    torch.testing.assert_close(after["key.1.1.weight"], followed)
    assert after["queue"][:8].equal(before["queue"][12:])
    assert (after["queue"][8:] @ before["queue"].T).max() < 1 - 1e-6


def test_keys_are_regrouped_and_come_back_in_batch_order(pictures):
    task = build(MOCO, "--data", pictures, TINY)
    task.rounds.read = lambda examples, view: np.array(examples)  # each view is its own number
    batch = task.batches(1)
    halves = [task.load(Examples(batch[at : at + 6], range(at, at + 6), 1, 0)) for at in (0, 6)]
    assert set(halves[0]["key"].tolist()) != set(halves[0]["query"].tolist())
    joined = {name: torch.cat([half[name] for half in halves]) for name in halves[0]}
    z = F.normalize(torch.randn(48, 128))
    outputs = {
        "query": z[joined["query"]],
        "key": z[joined["key"]],
        "key_index": joined["key_index"],
    }
    looped = [
        math.log(1 + sum(math.exp((q @ negative - 1) / 0.1) for negative in task.model.queue))
        for q in z[batch]
    ]
    found = task.batch_loss(outputs, 1)
    assert found["loss"].item() == pytest.approx(np.mean(looped), abs=1e-5)
    assert found["positive_first"] == 1
    task.after_step(outputs, 1)
    assert task.model.queue[-12:].equal(z[batch])
    assert all(part.training for part in task.model.key.modules())


def test_results_and_samples(trained, pictures, capsys):
    assert {"train/positive_first", "train/spread", "val/knn_accuracy"} < set(history(trained)[-1])
    results = read(trained, "results.json")
    assert results["test/linear_accuracy"] > 0.5
    assert {p.name for p in (trained / "samples/test").iterdir()} == {"views.png", "neighbours.png"}
    assert call(MOCO, "evaluate", trained, "--data", pictures, "--known", pictures) == 0
    assert json.loads(capsys.readouterr().out)["knn_accuracy"] > 0.2


def test_the_export_is_the_query_encoder_and_embed_gives_its_features(trained, pictures, tmp_path):
    assert {name.split(".")[0] for name in exported(trained)} == {"encoder"}
    model, file = shutil.copytree(trained / "model", tmp_path / "m"), tmp_path / "e.npz"
    assert call(MOCO, "embed", model, "--data", pictures, "--output", file) == 0
    task = build(MOCO, *scored_on_itself(pictures), TINY)
    task.model.load_state_dict(exported(trained), strict=False)
    features = task.model.encoder.eval()(torch.from_numpy(task.test.stacked()))
    with np.load(file) as arrays:
        assert arrays["names"].tolist() == task.test.names
        np.testing.assert_allclose(arrays["embeddings"], features.detach(), atol=1e-5)


@pytest.mark.parametrize("recipe", [RETRIEVAL, CLASSIFIER])
def test_other_recipes_start_from_it(trained, pictures, run, recipe):
    flags = "--init-from", trained, "--freeze-backbone --steps 2 --batch-size 8"
    theirs = exported(train(recipe, run, "--data", pictures, *flags))
    assert all(theirs[name].equal(tensor) for name, tensor in exported(trained).items())


def test_collapse_is_warned_of_and_not_exported(run, capsys):
    (folder := run.parent / "blank").mkdir()
    for number in range(12):
        Image.new("RGB", (8, 8)).save(folder / f"{number}.png")
    flags = "--data", folder, TINY, "--steps 2 --log-every 1 --output", run
    assert call(MOCO, *flags) == 1
    assert capsys.readouterr().err.count("have collapsed") == 1
    assert call(MOCO, *flags) == 1 and "has collapsed" in capsys.readouterr().err
    assert not (run / "model").exists()


def test_the_vote_is_scikit_learns():
    z = torch.randn(300, 5, generator=torch.Generator().manual_seed(0))
    labels = [str(side) for side in (z[:, 0] > 0).tolist()]
    peer = KNeighborsClassifier(20, metric="cosine").fit(z[:200], labels[:200])
    clear = 200 + np.flatnonzero(peer.predict_proba(z[200:])[:, 0] != 0.5)  # ties go otherwise
    asked = z[clear], [labels[at] for at in clear]
    assert knn_accuracy(z[:200], labels[:200], *asked) == pytest.approx(peer.score(*asked))


def test_the_actor_learner_config_trains(pictures, run):
    flags = "--config", ROOT / "configs/moco_actor_learner.yaml", "--stop-at 2 --log-every 1"
    assert history(train(MOCO, run, "--data", pictures, TINY, *flags))[-1]["train/lr"] == 0.01


@pytest.mark.parametrize("name", recipe_files())
def test_every_paper_preset_is_valid(name):
    recipe, _ = load_recipe(name)
    paper = recipe.parse(words("--preset paper --data somewhere"))
    assert paper.steps or paper.epochs
    assert paper != recipe.parse(words("--data somewhere")).model_copy(update={"preset": "paper"})


@pytest.mark.parametrize("affine", [True, False])
def test_one_pass_in_groups_is_batchnorm_on_each_group_in_turn(affine):
    from common.methods.moco.model import allow_groups, in_groups

    ours, theirs = (torch.nn.BatchNorm2d(3, affine=affine).double() for _ in range(2))
    x, slope = torch.randn(2, 12, 3, 4, 5, dtype=torch.float64)
    assert allow_groups(ours)
    with in_groups(ours, 3):
        output = ours(x.requires_grad_())
    expected = torch.cat([theirs(group) for group in x.chunk(3)])
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        torch.autograd.grad(output, [x, *ours.parameters()], slope),
        torch.autograd.grad(expected, [x, *theirs.parameters()], slope),
    )
    torch.testing.assert_close(ours.running_mean, theirs.running_mean)
    torch.testing.assert_close(ours.running_var, theirs.running_var)


def test_moco_reports_no_loss_from_one_image(run, pictures):
    flags = "--steps 2 --val-fraction 0.001 --data"
    assert "val/loss" not in read(train(MOCO, run, TINY, flags, pictures), "results.json")


@pytest.mark.slow
def test_training_without_labels_improves_the_vote_on_unseen_images(run):
    """The demo's digits: a fifth is held out, and its nearest neighbours in training vote."""
    train(MOCO, run, "--steps 250 --width 12 --eval-every 250")
    results = read(run, "results.json")
    errors, untrained = (1 - results[f"{when}val/knn_accuracy"] for when in ("", "untrained/"))
    assert errors < 0.6 * untrained
    assert results["val/positive_first"] > 2 * results["untrained/val/positive_first"]
