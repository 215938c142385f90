"""Search by text: in the backbone's own space, by a fitted map, and after learning captions."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from fastapi.testclient import TestClient
from harness import RETRIEVAL, call, exported, read_csv, train, write_table
from PIL import Image

from common import UserError, load_index, load_predictor
from common.data.examples import Example, ExampleSet
from common.methods.retrieval.captions import caption_recalls
from common.tools.serving.app import make_app
from common.tools.serving.serve import service_of

TEXTS = ["a Hum", "some clicks and then a beep"]


def siglips_own_scores(siglip, files):
    model = hf.AutoModel.from_pretrained(siglip)
    tokens = hf.AutoTokenizer.from_pretrained(siglip)(
        [text.lower() for text in TEXTS], padding="max_length", max_length=16, return_tensors="pt"
    )
    processor = hf.AutoImageProcessor.from_pretrained(siglip, backend="pil")
    pixels = processor([Image.open(file) for file in files], return_tensors="pt")
    with torch.no_grad():
        output = model(input_ids=tokens["input_ids"], **pixels)
    return (output.text_embeds @ output.image_embeds.T).numpy()


def scores_of(run, files):
    predictor = load_predictor(run)
    return predictor.embed_text(TEXTS) @ predictor.embed(files).T


@pytest.fixture
def flat(photos, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in photos.glob("*/*"):
        shutil.copy(file, tmp_path / f"flat/{file.parent.name}{file.name}")
    return tmp_path / "flat"


def test_unlabelled_pictures_get_the_pretrained_search(flat, run, toy_rival):
    train(RETRIEVAL, run, "--data", flat, "--image-fit backbone")
    files = sorted(flat.iterdir())
    assert scores_of(run, files) == pytest.approx(siglips_own_scores(toy_rival, files), abs=1e-3)
    assert not any("text_model" in name for name in exported(run))


def test_a_run_on_a_frozen_siglip_ranks_as_siglip_does(photos, run, toy_rival):
    train(RETRIEVAL, run, "--data", photos, "--image-fit backbone --steps 4 --views 0")
    files = sorted(photos.glob("*/*"))
    ratios = scores_of(run, files) / siglips_own_scores(toy_rival, files)
    assert ratios == pytest.approx(ratios.mean(), rel=0.02)


def test_a_run_on_another_backbone_follows_siglip(photos, run, toy_rival, tiny_model):
    flags = "--backbone", tiny_model("dinov2"), "--image-fit backbone --steps 4 --val-fraction 0"
    train(RETRIEVAL, run, "--data", photos, *flags, "--text-encoder", toy_rival)
    files = sorted(photos.glob("*/*"))
    for ours, theirs in zip(
        scores_of(run, files), siglips_own_scores(toy_rival, files), strict=True
    ):
        assert np.corrcoef(*(scores.reshape(4, 6).mean(1) for scores in (ours, theirs)))[0, 1] > 0.9


def test_a_run_without_a_map_searches_pictures_by_the_pretrained_model(
    photos, tmp_path, run, toy_rival
):
    train(RETRIEVAL, run, "--data", photos, "--effort quick --steps 2 --views 0")
    with pytest.raises(UserError, match="no map from texts"):
        load_predictor(run).embed_text("a hum")
    flags = "--gallery", photos, "--text beep --top 3 --output", tmp_path / "hits.csv"
    assert call(RETRIEVAL, "search", run, *flags) == 0
    assert [row["query"] for row in read_csv(tmp_path / "hits.csv")] == ["beep"] * 3


def test_captions_teach_the_command_the_index_and_the_server(
    flat, tmp_path, run, toy_rival, capsys
):
    words = {"red": "a beep", "green": "a hum", "blue": "a siren", "gold": "some clicks"}
    rows = [(file.name, words[file.stem[:-1]]) for file in sorted(flat.iterdir())]
    more = [(name, f"{text} and then {text}") for name, text in rows]
    write_table(flat / "captions.csv", ("file", "caption"), *rows, *more)
    train(RETRIEVAL, run, "--data", flat, "--steps 150 --lr 0.02")
    assert call(RETRIEVAL, "index", run, "--data", flat, "--output", tmp_path / "index") == 0
    flags = "--gallery", tmp_path / "index", "--text 'a siren' --text 'a hum' --top 6"
    sheet = "--sheet", tmp_path / "hits.png"
    assert call(RETRIEVAL, "search", run, *flags, "--output", tmp_path / "hits.csv", *sheet) == 0
    hits = [(row["query"], row["file_name"][:-5]) for row in read_csv(tmp_path / "hits.csv")]
    assert hits == [("a siren", "blue")] * 6 + [("a hum", "green")] * 6

    predictor = load_predictor(run)
    assert (
        load_index(tmp_path / "index").search(predictor.embed_text("a beep"))[0][0].name[:3]
        == "red"
    )
    client = TestClient(make_app(service_of(predictor, tmp_path / "index"), "retrieval", 1))
    (answer,) = client.post("/predict", data={"text": "some clicks"}).json()
    assert answer["name"] == "some clicks" and answer["hits"][0]["name"].startswith("gold")
    assert (
        client.post("/predict", files={"file": (flat / "red0.png").read_bytes()}).json()[0]["hits"][
            0
        ]["name"]
        == "red0.png"
    )
    assert client.post("/predict").status_code == 422
    assert "&lt;b&gt;" in client.post("/cards", data={"text": "<b>a hum"}).text

    capsys.readouterr()
    assert call(RETRIEVAL, "evaluate", run, "--data", flat) == 0
    assert json.loads(capsys.readouterr().out)["text_to_image_recall_at_10"] == 1


def test_recall_counts_a_captions_own_picture_in_both_directions():
    labels = [{"a": 1, "b": 1}, {"c": 1}, {"d": 1}]
    examples = ExampleSet(Example("", label, "", [], 0) for label in labels)
    vectors = {"a": [1, 0, 0], "b": [0, 1, 0.1], "c": [0.2, 1, 0], "d": [0, 0, 1]}
    recalls = caption_recalls(
        examples,
        torch.eye(3),
        lambda texts: F.normalize(torch.tensor([vectors[t] for t in texts]).float()),
    ).metrics
    assert recalls["text_to_image_recall_at_1"] == 3 / 4
    assert recalls["image_to_text_recall_at_1"] == pytest.approx(2 / 3)
    assert recalls["mean_recall"] == pytest.approx((3 / 4 + 2 / 3 + 4) / 6)
