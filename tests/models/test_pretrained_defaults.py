"""`auto` for photographs and sounds, the feature cache and adapters, on toy-sized encoders."""

import json
import os
import shutil
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import yaml
from harness import (
    CAPTIONING,
    CLASSIFIER,
    MOCO,
    RETRIEVAL,
    assert_identical,
    build,
    call,
    distance,
    exported,
    launch_many,
    plain_keys,
    read,
    read_csv,
    scored_on_itself,
    tool,
    train,
    weights,
    write_table,
)
from huggingface_hub.errors import GatedRepoError
from PIL import Image, ImageDraw
from transformers import AutoModel, AutoTokenizer

from common import Evaluator, Examples, load_model, load_predictor
from common.audio.windows import sound_windows
from common.core.batches import similar_length_batch
from common.core.errors import UserError
from common.core.samples import Sound
from common.data.cache.features import FrozenEncoder, FrozenFeatures, _ViewCache
from common.data.examples import ExampleSet
from common.methods.retrieval.metrics import retrieval_metrics
from common.methods.retrieval.model import within_class_whitening
from common.models.pretrained import loading, merge_adapters
from common.vision.hub_encoder import HubImageEncoder

SMALL_DECODER = "--decoder-width 32 --decoder-layers 1 --sentence-model none"


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The examples that are encoded during the test, which has a cache of its own."""
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    seen, encoding = [], _ViewCache.encoding

    @contextmanager
    def noting(*arguments):
        with encoding(*arguments) as encode:
            yield lambda rows: seen.extend(rows) or encode(rows)

    monkeypatch.setattr(_ViewCache, "encoding", noting)
    return seen


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_photographs_get_a_solved_head_and_a_second_run_encodes_nothing(toys, photos, encoded, run):
    data = scored_on_itself(photos)
    train(CLASSIFIER, run, *data)
    assert (settings(run)["head"], settings(run)["views"]) == ("ridge", 4)
    assert read(run, "results.json")["val/accuracy"] > 0.9
    assert len(encoded) >= 5 * 24
    assert not any(name.startswith("encoder.") for name in weights(run))
    encoded.clear()
    train(CLASSIFIER, run.with_name("second"), *data, "--seed 1 --class-weights balanced")
    assert not encoded


@pytest.mark.parametrize("recipe", [CLASSIFIER, RETRIEVAL])
def test_drawings_stay_with_the_small_network(toys, tmp_path, run, recipe, capsys):
    for number in range(8):
        (folder := tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        image = Image.new("1", (105, 105), 1)
        ImageDraw.Draw(image).line((10, 10 * number, 90, 60), width=3)
        image.save(folder / f"{number}.png")
    train(recipe, run, "--data", tmp_path / "data", "--steps 1 --batch-size 4")
    assert "these are drawings" in capsys.readouterr().err
    assert (settings(run)["preset"], settings(run)["backbone"]) == ("small", "small")


@pytest.mark.parametrize(
    ("recipe", "fixture"),
    [
        (CLASSIFIER, "photos"),
        (RETRIEVAL, "photos"),
        (CLASSIFIER, "recordings"),
        (CAPTIONING, "sounds"),
    ],
)
def test_without_a_network_it_stops_and_its_advice_works(request, run, recipe, fixture, capsys):
    flags = "--data", request.getfixturevalue(fixture), "--steps 1 --batch-size 4 --output", run
    assert call(recipe, *flags) == 2
    assert "hf download" in (message := capsys.readouterr().err) and "--preset small" in message
    assert not run.exists()
    assert call(recipe, *flags, "--preset small") == 0


def test_a_cut_file_and_a_broken_install_are_told_from_a_failed_download(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("dinov2"), tmp_path / "cut")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:900])
    with pytest.raises(UserError, match="cut or damaged"):
        HubImageEncoder.load(str(folder), 28)
    for cause, advice in (
        (ImportError("operator torchvision::nms does not exist"), "library is missing or broken"),
        (GatedRepoError.__new__(GatedRepoError), "gated"),
    ):
        with pytest.raises(UserError, match=advice), loading("a/b", "--backbone"):
            raise OSError("it failed") from cause


def test_moco_points_to_a_pretrained_backbone_for_photographs(photos, pictures, capsys):
    for data, expected in ((photos, True), (pictures, False)):
        build(MOCO, "--data", data, "--width 8")
        assert ("--backbone facebook/dinov2-small" in capsys.readouterr().err) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "fixture", "flags"),
    [
        (CLASSIFIER, "recordings", ""),
        (RETRIEVAL, "photos", "--embedding-size 16"),
        (CAPTIONING, "sounds", SMALL_DECODER),
    ],
)
def test_a_resume_that_has_lost_the_cache_gives_the_same_bits(
    request, toys, encoded, tmp_path, run, recipe, fixture, flags
):
    flags = "--data", request.getfixturevalue(fixture), "--steps 4 --batch-size 6", flags
    whole = train(recipe, tmp_path / "whole", *flags)
    assert settings(whole)["preset"] == "auto" and encoded
    train(recipe, run, *flags, "--stop-at 2")
    shutil.rmtree(tmp_path / "cache")
    assert_identical(train(recipe, run, *flags), whole)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_two_processes_share_the_encoding_and_match_one(tiny_model, photos, pictures, tmp_path):
    """With 64 views, one solve holds 61 of the streamed pictures, so the head comes from sums."""
    assert tool("pack --data", pictures, "--output", tmp_path / "shards") == 0
    both = (
        f"--backbone {tiny_model('dinov2')} --steps 4 --batch-size 8 --micro-batch-size 4 --exact"
    )
    summed = f"--data {tmp_path / 'shards'} --stream --views 64 --val-fraction 0 --flip 0.5"
    jobs = [
        (RETRIEVAL, tmp_path / "cached", f"{both} --data {photos}", False),
        (CLASSIFIER, tmp_path / "summed", f"{both} {summed}", False),
    ]
    output = launch_many(2, jobs, tmp_path, LOCKSTEP_CACHE=tmp_path / "cache")
    assert "of 61 examples" in output and "Solved it again on all 120 examples" in output
    for script, run, flags, _ in jobs:
        alone = train(script, run.with_suffix(".alone"), flags)
        assert distance(exported(run), exported(alone)) == 0


def test_cached_features_give_the_loss_of_computed_ones(toys, sounds, tiny_model):
    task = build(CAPTIONING, "--data", sounds, "--encoder", tiny_model("whisper"), SMALL_DECODER)
    model, examples = task.model.eval(), Examples([0, 3, 5], range(3), 1, 0)
    computed = task.forward(model, task.load(examples), 1)["loss"]
    task.prepare(Evaluator(torch.device("cpu"), 0))
    batch = task.load(examples)
    assert batch["encoded"]
    torch.testing.assert_close(task.forward(model, batch, 1)["loss"], computed)


@pytest.mark.parametrize(
    ("recipe", "fixture", "flag", "kind"),
    [
        (CLASSIFIER, "photos", "--views 0 --backbone", "dinov2"),
        (CLASSIFIER, "photos", "--head linear --backbone", "resnet"),
        (CLASSIFIER, "recordings", "--encoder", "whisper"),
        (RETRIEVAL, "photos", "--views 0 --embedding-size 8 --loss npair --backbone", "dinov2"),
        (CAPTIONING, "sounds", "--width 8 --decoder", "gpt2"),
    ],
)
def test_adapters_learn_and_are_all_that_a_checkpoint_holds_of_their_part(
    request, tiny_model, run, recipe, fixture, flag, kind
):
    flags = "--data", request.getfixturevalue(fixture), flag, tiny_model(kind), "--lora-rank 2"
    train(recipe, run, *flags, "--steps 3 --batch-size 4 --warmup-steps 0 --stop-at 2")
    train(recipe, run, *flags, "--steps 3 --batch-size 4 --warmup-steps 0")
    part = "decoder." if kind == "gpt2" else "encoder."
    held = {name: tensor for name, tensor in weights(run).items() if name.startswith(part)}
    assert held and all("lora_" in name for name in held)
    assert any(tensor.any() for name, tensor in held.items() if "lora_B" in name)
    model = load_model(run)
    if fixture == "photos":
        pixels = torch.randint(256, (2, 28, 28, 3), dtype=torch.uint8)
        before = model(pixels)
        merge_adapters(model)
        assert not any("lora_" in name for name in model.state_dict())
        torch.testing.assert_close(model(pixels), before, atol=1e-3, rtol=1e-3)


def test_only_the_last_blocks_are_tuned_if_asked(toys, photos, run):
    train(CLASSIFIER, run, "--data", photos, "--tune-blocks 1 --views 0 --steps 2 --batch-size 4")
    held = [name for name in weights(run) if name.startswith("encoder.")]
    assert held and all(".1." in name for name in held)


def test_a_name_of_timms_says_what_it_needs(photos, run, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert call(CLASSIFIER, "--data", photos, "--backbone convnext_tiny --output", run) == 2
    assert "torch torchvision timm" in capsys.readouterr().err


def test_a_model_of_timms_trains_and_loads_with_its_own_preprocessing(photos, run, tmp_path):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    folder = tmp_path / "resnet"
    timm.models.save_for_hf(timm.create_model("resnet10t"), folder, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    config.pop("model_args", None)  # as in timm's published files; transformers refuses these
    (folder / "config.json").write_text(json.dumps(config))
    train(CLASSIFIER, run, "--data", photos, "--backbone", folder, "--views 0 --steps 2")
    predictor = load_predictor(run)
    assert predictor.modality.framing.size == 176
    assert predictor.predict_proba(next(photos.glob("*/*"))).sum() == pytest.approx(1)


def test_whitening_ignores_what_varies_within_classes_also_for_new_ones():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(400) // 10
    nuisance = (
        1.2 * torch.randn(400, 3, generator=generator) @ torch.randn(3, 30, generator=generator)
    )
    noise = 0.3 * torch.randn(400, 30, generator=generator)
    x = torch.randn(40, 30, generator=generator)[labels] + nuisance + noise
    whitening = within_class_whitening(x[:200], labels[:200], shrinkage=0.3)
    plain, whitened = (
        retrieval_metrics(z[200:], plain_keys(labels[200:])).metrics for z in (x, whitening(x))
    )
    assert plain["map_at_r"] < 0.5 and whitened["map_at_r"] > 0.9


def test_batches_of_similar_length_still_take_every_example_once_an_epoch():
    lengths = np.random.default_rng(0).permutation(64).tolist()
    batches = [similar_length_batch(lengths, 4, 16, 0, step) for step in range(1, 17)]
    assert sorted(at for batch in batches for at in batch) == list(range(64))
    assert all(np.ptp([lengths[at] for at in batch]) == 3 for batch in batches)
    assert batches != sorted(batches, key=lambda batch: lengths[batch[0]])


@pytest.mark.parametrize(
    ("frames", "stride", "spans"),
    [
        (401, None, [("0.00", "2.00"), ("2.00", "4.00")]),
        (500, None, [("0.00", "2.00"), ("2.00", "4.00"), ("4.00", "5.00")]),
        (350, 1, [("0.00", "2.00"), ("1.00", "3.00"), ("2.00", "3.50")]),
        (50, None, [("0.00", "0.50")]),
    ],
)
def test_windows_reach_a_recordings_end(frames, stride, spans):
    assert [(window.start, window.end) for window in sound_windows(frames, 100, 2, stride)] == spans


def test_a_long_recording_is_labelled_and_captioned_by_windows(toys, sounds, tmp_path):
    waves = {
        name: np.sin(pace * np.arange(16_000)) / 2 for name, pace in (("low", 0.1), ("high", 1.5))
    }
    for name, wave in waves.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for take in range(1, 4):
            (tmp_path / f"data/{name}/{take}.wav").write_bytes(Sound(wave / take, 16_000).render())
    long, output = tmp_path / "long.wav", tmp_path / "found.csv"
    long.write_bytes(Sound(np.concatenate([*waves.values(), waves["low"]]), 16_000).render())
    run = train(CLASSIFIER, tmp_path / "a", "--data", tmp_path / "data", "--steps 2")
    assert call(CLASSIFIER, "predict", run, "--data", long, "--window 1 --output", output) == 0
    found = [(row["start"], row["end"], row["label"]) for row in read_csv(output)]
    assert found == [("0.00", "1.00", "low"), ("1.00", "2.00", "high"), ("2.00", "3.00", "low")]
    run = train(CAPTIONING, tmp_path / "b", "--data", sounds, "--steps 1", SMALL_DECODER)
    flags = "--window 2 --stride 1 --max-seconds 1 --output", output
    assert call(CAPTIONING, "caption", run, "--data", long, *flags) == 0
    assert [(row["start"], row["end"]) for row in read_csv(output)] == [
        ("0.00", "2.00"),
        ("1.00", "3.00"),
    ]


def test_sentence_similarity_is_the_cosine_of_mean_token_states(tiny_model, tmp_path, capsys):
    folder = tiny_model("bert")
    ours, theirs = "a low tone", ("a tone and then a long noise", "noise")
    file = write_table(
        tmp_path / "a.csv",
        ("file_name", "caption_predicted", "caption_1", "caption_2"),
        ("a", ours, *theirs),
    )
    flags = "score --candidates", file, "--references", file
    assert call(CAPTIONING, *flags, "--sentence-model", folder) == 0
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    first, *others = (
        model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in (ours, *theirs)
    )
    expected = torch.cosine_similarity(first, torch.cat(others)).mean().item()
    assert json.loads(capsys.readouterr().out)["sentence_similarity"] == pytest.approx(
        expected, 1e-5
    )
    assert call(CAPTIONING, *flags) == 0
    assert "sentence_similarity is left out" in capsys.readouterr().err


def test_new_photographs_and_a_new_class_are_all_that_is_encoded(toys, photos, encoded, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    flags = "--data", data, "--views 1 --flip 0.5 --jitter 0 --min-crop 1 --steps 2"
    train(CLASSIFIER, tmp_path / "first", *flags)
    (data / "noise").mkdir()
    for seed in range(3):
        pixels = np.random.default_rng(seed).integers(256, size=(40, 40, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(data / f"noise/{seed}.png")
    encoded.clear()
    added = train(CLASSIFIER, tmp_path / "added", *flags)
    assert len(encoded) == 2 * 3
    shutil.rmtree(tmp_path / "cache")
    assert_identical(train(CLASSIFIER, tmp_path / "afresh", *flags), added)


@pytest.mark.parametrize("size", [0, 600])
def test_a_cut_table_of_features_is_encoded_again(toys, photos, encoded, tmp_path, size):
    first = train(CLASSIFIER, tmp_path / "first", "--data", photos, "--views 0 --steps 2")
    os.truncate(*(tmp_path / "cache/features").glob("*.arrow"), size)
    second = train(CLASSIFIER, tmp_path / "second", "--data", photos, "--views 0 --steps 2")
    assert len(encoded) == 2 * 24
    assert_identical(second, first)


def test_the_watchdog_hears_of_each_layer_that_encodes(encoded):
    encoder, evaluator = torch.nn.Identity(), Evaluator(torch.device("cpu"), 0)
    evaluator.beat = Mock(return_value=None)

    def encode(examples):
        return [encoder(torch.ones(1)) for _ in range(50)][:1]

    examples = ExampleSet.of_arrays([np.ones(1)])
    FrozenFeatures(FrozenEncoder(encoder, "", encode), examples).fill(evaluator)
    assert evaluator.beat.call_count >= 50
