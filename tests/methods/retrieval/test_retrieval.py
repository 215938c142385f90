"""The retrieval recipe, from training to search."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from harness import (
    RETRIEVAL,
    build,
    call,
    distance,
    exported,
    history,
    read,
    read_csv,
    scored_on_itself,
    train,
    weights,
)
from PIL import Image

from common import UserError

TINY = "--image-size 16 --width 8 --batch-size 16 --warmup-steps 0 --val-fraction 0.3"


@pytest.fixture(scope="module")
def trained(pictures, tmp_path_factory):
    run = tmp_path_factory.mktemp("retrieval") / "run"
    return train(RETRIEVAL, run, *scored_on_itself(pictures), TINY, "--steps 60")


def search(run, gallery, query, output, *flags):
    files = "--gallery", gallery, "--query", query, "--output", output
    return call(RETRIEVAL, "search", run, *files, *flags)


def test_it_beats_its_untrained_figure_and_evaluate_agrees(trained, pictures, capsys):
    results = read(trained, "results.json")
    assert results["test/map_at_r"] > results["untrained/test/map_at_r"] + 0.1
    assert call(RETRIEVAL, "evaluate", trained, "--data", pictures) == 0
    found = json.loads(capsys.readouterr().out)
    assert found == pytest.approx({name: results[f"test/{name}"] for name in found})
    assert len(found) == 7


def test_validation_holds_out_whole_classes(pictures):
    task = build(RETRIEVAL, "--data", pictures, TINY)
    taught = {task.name_of(index).split("/")[0] for index in range(task.train_size)}
    assert (len(taught), len(task.val.classes)) == (7, 3)
    assert not taught & set(task.val.classes)


def test_search_ranks_by_embeds_cosine_from_images_or_a_file(trained, pictures, tmp_path):
    file, query = tmp_path / "gallery.npz", pictures / "3"
    assert call(RETRIEVAL, "embed", trained, "--data", pictures, "--output", file) == 0
    assert search(trained, file, query, tmp_path / "a.csv", "--top 4") == 0
    sheet = tmp_path / "hits.png"
    assert search(trained, pictures, query, tmp_path / "b.csv", "--top 4 --sheet", sheet) == 0
    assert Image.open(sheet).width > 100
    with np.load(file) as arrays:
        names, vectors = arrays["names"].tolist(), arrays["embeddings"]
    for rows in map(read_csv, (tmp_path / "a.csv", tmp_path / "b.csv")):
        assert len(rows) == 4 * len(list(query.iterdir()))
        for row in rows:
            scores = vectors @ vectors[names.index(f"3/{row['query']}")]
            place = np.argsort(-scores)[int(row["rank"]) - 1]
            assert row["file_name"] == names[place]
            assert float(row["score"]) == pytest.approx(scores[place], abs=1e-5)


def test_a_gallery_of_another_model_is_refused(trained, pictures, tmp_path, capsys):
    np.savez(tmp_path / "g.npz", names=["a"], embeddings=np.ones((1, 128)), model="other")
    assert search(trained, tmp_path / "g.npz", pictures, tmp_path / "a.csv") == 2
    assert "another model" in capsys.readouterr().err


def test_a_name_that_looks_like_a_formula_stays_text(trained, pictures, tmp_path):
    query = shutil.copy(pictures / "0/0.png", tmp_path / "=1+1.png")
    assert search(trained, pictures, query, tmp_path / "a.csv", "--top 500 --dba 3 --qe 2") == 0
    assert [row["query"] for row in read_csv(tmp_path / "a.csv")] == ["'=1+1.png"] * 120


def test_blended_parts_are_logged_and_the_first_rate_is_full(pictures, run):
    flags = "--loss npair-angular --cross-entropy-weight 0.3 --steps 1 --schedule step --lr 0.002"
    row = history(train(RETRIEVAL, run, "--data", pictures, TINY, flags))[-1]
    metric = (row["train/npair"] + 0.02 * row["train/l2"] + 2 * row["train/angular"]) / 3
    assert row["train/loss"] == pytest.approx(0.7 * metric + 0.3 * row["train/cross_entropy"])
    assert row["train/lr"] == 0.002


def test_the_loss_sees_the_whole_batch_at_any_micro_batch_size(pictures, tiny_model, tmp_path):
    flags = "--data", pictures, "--backbone", tiny_model("dinov2"), "--batch-size 16 --steps 3"
    flags = *flags, "--optimizer sgd --lr 0.05 --warmup-steps 0 --val-fraction 0 --save-every 1"
    whole, cut = (
        train(RETRIEVAL, tmp_path / size, *flags, "--micro-batch-size", size)
        for size in ("16", "3")
    )
    assert distance(weights(whole), weights(cut)) < 1e-5 < distance(weights(cut), weights(cut, 2))


@pytest.mark.parametrize("flag", ["--freeze-backbone", "", "--no-keep-statistics"])
def test_a_pretrained_backbone_works_without_its_source(pictures, tiny_model, run, capsys, flag):
    source = shutil.copytree(tiny_model("resnet"), run.parent / "source")
    flags = "--backbone", source, "--steps 3 --batch-size 8 --attention", flag
    train(RETRIEVAL, run, *scored_on_itself(pictures), *flags)
    before, after = safetensors.torch.load_file(source / "model.safetensors"), exported(run)

    def is_kept(end):
        name = f"embedder.embedder.{end}"
        return before[f"resnet.{name}"].equal(after[f"encoder.network.{name}"])

    frozen = flag == "--freeze-backbone"
    assert is_kept("convolution.weight") == is_kept("normalization.weight") == frozen
    assert is_kept("normalization.running_mean") == (flag != "--no-keep-statistics")
    assert any(name.startswith("encoder.") for name in weights(run)) != frozen
    shutil.rmtree(source)
    assert call(RETRIEVAL, "evaluate", run / "model", "--data", pictures) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["map_at_r"] == pytest.approx(read(run, "results.json")["test/map_at_r"])


def test_images_without_classes_are_refused(pictures):
    with pytest.raises(UserError, match="two or more classes"):
        build(RETRIEVAL, "--data", pictures / "1")
