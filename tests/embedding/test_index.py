"""An index of a gallery: adding, removing, searching, and surviving a failed write."""

import json
import shutil

import numpy as np
import pytest
import torch
from harness import RETRIEVAL, ROOT, call, read_csv, train
from PIL import Image
from torch.nn import functional as F

from common import load_index, load_predictor
from common.embedding.index import ApproximateSearch

RUN = ROOT / "tests/format_1/retrieval"


@pytest.fixture
def index(tmp_path, photos):
    shutil.copytree(photos, tmp_path / "shop")
    assert (
        call(RETRIEVAL, "index", RUN, "--data", tmp_path / "shop", "--output", tmp_path / "index")
        == 0
    )
    return tmp_path / "index"


@pytest.mark.parametrize("how", ["--exact", "--approximate"])
def test_it_is_searched_as_its_images_are_also_from_python(index, photos, tmp_path, how):
    assert call(RETRIEVAL, "index", RUN, "--output", index, how) == 0
    shutil.rmtree(tmp_path / "shop")
    tables, query = [], photos / "red/0.png"
    for gallery in (photos, index):
        files = "--output", tmp_path / "hits.csv", "--sheet", tmp_path / "hits.png"
        assert call(RETRIEVAL, "search", RUN, "--gallery", gallery, "--query", query, *files) == 0
        tables.append([float(row["score"]) for row in read_csv(tmp_path / "hits.csv")])
    (hits,) = load_index(index).search(load_predictor(RUN).embed(query))
    assert tables == [pytest.approx([hit.score for hit in hits], abs=1e-6)] * 2
    assert hits[0][1:] == (pytest.approx(1), "red")
    assert {hit.name for hit in hits[:6]} == {f"red/{take}.png" for take in range(6)}


def test_only_what_is_new_is_embedded_and_removal_takes_a_name_or_a_class(index, tmp_path, capsys):
    shop = tmp_path / "shop"
    Image.new("RGB", (30, 30), "pink").save(shop / "red/new.png")
    Image.new("RGB", (30, 30), "navy").save(shop / "blue/0.png")
    shutil.copy(shop / "gold/1.png", shop / "gold/copy.png")
    assert call(RETRIEVAL, "index", RUN, "--data", shop, "--output", index) == 0
    assert f"Added or updated 3 of {shop}, and embedded 2." in capsys.readouterr().err
    assert call(RETRIEVAL, "index", RUN, "--remove green --remove red/1.png --output", index) == 0
    assert len(load_index(index)) == 26 - 7 and "red/1.png" not in load_index(index).names
    assert call(RETRIEVAL, "index", RUN, "--remove gold --remove nothing --output", index) == 2
    assert len(load_index(index)) == 26 - 7


def test_another_picture_of_the_same_name_replaces_nothing(index, tmp_path):
    (tmp_path / "more/red").mkdir(parents=True)
    Image.new("RGB", (30, 30), "pink").save(tmp_path / "more/red/0.png")
    for _ in range(2):
        assert call(RETRIEVAL, "index", RUN, "--data", tmp_path / "more", "--output", index) == 0
        assert len(load_index(index)) == 25


def test_a_write_that_fails_half_way_leaves_the_index_as_it_was(index, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    assert call(RETRIEVAL, "index", RUN, "--remove red --output", index) == 2
    assert len(load_index(index)) == 24


def test_queries_are_scored_against_a_separate_gallery(index, photos, pictures, capsys):
    queries = shutil.copytree(photos, index.parent / "queries")
    for file in queries.glob("*/*"):
        Image.open(file).rotate(40).save(file)
    predictor, files = load_predictor(RUN), [sorted(own.glob("*/*")) for own in (queries, photos)]
    best = (predictor.embed(files[0]) @ predictor.embed(files[1]).T).argmax(1)
    expected = np.mean(
        [a.parent.name == files[1][at].parent.name for a, at in zip(files[0], best, strict=True)]
    )
    for gallery in (photos, index):
        assert call(RETRIEVAL, "evaluate", RUN, "--data", queries, "--gallery", gallery) == 0
        assert json.loads(capsys.readouterr().out)["recall_at_1"] == pytest.approx(expected)
    assert call(RETRIEVAL, "evaluate", RUN, "--data", pictures, "--gallery", index) == 2


def test_approximate_search_reports_the_recall_that_new_queries_get():
    generator = torch.Generator().manual_seed(0)
    vectors = F.normalize(torch.randn(6300, 16, generator=generator))
    queries, vectors = vectors[:300], vectors[300:]
    search, recall = ApproximateSearch.build(vectors)
    exact, found = (queries @ vectors.T).topk(10).indices, search.nearest(queries, vectors, 10)[1]
    assert search.probes < len(search.centres)
    assert (found[:, None] == exact[..., None]).any(2).double().mean() == pytest.approx(
        recall, abs=0.02
    )


@pytest.mark.parametrize("spelling", ["{}", "./gallery/../gallery/", "link", "gallery/red"])
def test_a_changed_picture_is_replaced_however_its_folder_is_spelled(
    photos, run, tmp_path, monkeypatch, spelling
):
    monkeypatch.chdir(tmp_path)
    train(RETRIEVAL, run, "--width 4 --steps 1 --batch-size 8 --data", photos)
    gallery = shutil.copytree(photos, tmp_path / "gallery")
    (tmp_path / "link").symlink_to(gallery)
    assert call(RETRIEVAL, "index", run, "--data gallery --output shop") == 0
    shutil.copy(gallery / "blue/0.png", gallery / "red/0.png")
    assert call(RETRIEVAL, "index", run, "--data", spelling.format(gallery), "--output shop") == 0
    entries = load_index("shop").entries
    assert len(entries) == 24 and entries["red/0.png"].digest == entries["blue/0.png"].digest


def test_an_index_with_the_lists_of_faiss_stays_approximate(tmp_path):
    stored = ROOT / "tests/format_1_reading_2/index"
    with np.load(stored / "index.npz") as arrays:
        np.savez(tmp_path / "index.npz", **{**arrays, "approximate": np.zeros(9, np.uint8)})
    index, exact = load_index(tmp_path), load_index(stored)
    assert index.approximate
    found, expected = (own.search(exact.vectors[0], 3)[0] for own in (index, exact))
    assert [hit.name for hit in found] == [hit.name for hit in expected]
