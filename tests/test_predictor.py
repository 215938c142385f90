"""`load_predictor`: the commands' results from Python, for every recipe."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from harness import CLASSIFIER, ROOT, call, distance, read, read_csv, train, weights, write_table
from PIL import Image

from common import Recipe, UserError, load_model, load_predictor
from common.cli.catalogue import load_recipe
from common.training.loop import Loop

STORED = ROOT / "tests/format_1"
IMAGES, SOUNDS = (sorted(STORED.glob(f"data/{kind}/*/*")) for kind in ("images", "sounds"))


def image_forms(path):
    image = Image.open(path)
    pixels = np.array(image.convert("RGB"))
    return [path, str(path), path.read_bytes(), image, pixels, torch.from_numpy(pixels)]


def sound_forms(path):
    wave, rate = soundfile.read(path)
    whole = soundfile.read(path, dtype="int16")
    return [path, path.read_bytes(), (wave, rate), whole, (np.stack([wave, wave]), rate)]


@pytest.mark.parametrize("name", ["moco", "retrieval"])
def test_embeddings_are_the_commands_for_every_form_of_image(name, tmp_path):
    output = tmp_path / "a.npz"
    assert (
        call(name, "embed", STORED / name, "--data", STORED / "data/images", "--output", output)
        == 0
    )
    predictor, expected = load_predictor(STORED / name), np.load(output)["embeddings"]
    np.testing.assert_array_equal(predictor.embed(IMAGES), expected)
    np.testing.assert_array_equal(predictor.embed(pd.DataFrame({"path": IMAGES})), expected)
    for form in image_forms(IMAGES[0]):
        np.testing.assert_allclose(predictor.embed(form), expected[:1], atol=1e-5)
    assert predictor.embed([]).shape == (0, expected.shape[1])


def test_captions_are_the_commands_for_every_form_of_sound(tmp_path):
    run, output = STORED / "captioning", tmp_path / "a.csv"
    assert (
        call("captioning", "caption", run, "--data", STORED / "data/sounds", "--output", output)
        == 0
    )
    predictor, rows = load_predictor(run), read_csv(output)
    files = [STORED / "data/sounds" / row["file_name"] for row in rows]
    assert predictor.caption(files) == [row["caption_predicted"] for row in rows]
    first, *others = (
        example.values
        for example in next(predictor.modality.read_inputs(sound_forms(files[0]), None))
    )
    assert all(np.array_equal(first, other) for other in others)


def test_a_conversion_is_the_commands(tmp_path):
    files = "--source", SOUNDS[0], "--target", SOUNDS[2], "--output", tmp_path / "a.wav"
    assert call("vae", "convert", STORED / "vae", *files) == 0
    wave, rate = load_predictor(STORED / "vae").convert(soundfile.read(SOUNDS[0]), SOUNDS[2])
    written, written_rate = soundfile.read(tmp_path / "a.wav")
    assert rate == written_rate and np.abs(wave).max() > 1e-3
    np.testing.assert_allclose(wave, written, atol=1e-4)


def commanded(run, data, output):
    assert call(CLASSIFIER, "predict", run, "--data", data, "--output", output) == 0
    rows = read_csv(output)
    probabilities = [[float(v) for n, v in row.items() if n.startswith("p_")] for row in rows]
    return [row["label"] for row in rows], np.array(probabilities)


def test_series_give_the_commands_labels_from_a_file_a_frame_or_arrays(tmp_path):
    run, data = STORED / "classifier", STORED / "data/series.csv"
    (labels, expected), predictor = commanded(run, data, tmp_path / "a.csv"), load_predictor(run)
    frame = pd.read_csv(data)
    x = frame.iloc[:, 1:].to_numpy()
    for form in (data, data.read_bytes(), frame, x, x[:, None], x[..., None], list(x), x.tolist()):
        assert predictor.predict(form) == labels
        np.testing.assert_allclose(predictor.predict_proba(form), expected, atol=1e-6)
    assert predictor.predict(x[0]) == labels[:1]


def test_a_data_frames_channels_are_matched_by_name(tmp_path, run):
    values = np.random.default_rng(0).normal(size=(6, 20, 2)).round(3)
    rows = [(at, t, *row, at % 2) for at, own in enumerate(values) for t, row in enumerate(own)]
    data = write_table(tmp_path / "a.csv", ("id", "time", "u", "v", "label"), *rows)
    flags = "--modality series --network rocket --steps 1"
    predictor = load_predictor(train(CLASSIFIER, run, "--data", data, flags))
    expected, frame = commanded(run, data, tmp_path / "p.csv")[1], pd.read_csv(data)
    recordings = [own[["v", "u"]] for _, own in frame.groupby("id")]
    shuffled = frame.sample(frac=1, random_state=0)
    in_its_order = expected[shuffled["id"].unique()]
    np.testing.assert_allclose(predictor.predict_proba(shuffled), in_its_order, atol=1e-4)
    for form in (frame, recordings, values):
        np.testing.assert_allclose(predictor.predict_proba(form), expected, atol=1e-4)
    with pytest.raises(UserError, match="has no column v"):
        predictor.predict(frame[["id", "time", "u"]])


@pytest.mark.parametrize(("kind", "files"), [("images", IMAGES), ("sounds", SOUNDS)])
def test_images_and_sounds_give_the_commands_probabilities(tmp_path, run, kind, files):
    for file in files:
        shutil.copytree(file.parent, tmp_path / "data" / file.parent.name, dirs_exist_ok=True)
    train(CLASSIFIER, run, "--data", tmp_path / "data", "--width 4 --steps 2 --batch-size 4")
    labels, expected = commanded(run, tmp_path / "data", tmp_path / "a.csv")
    assert load_predictor(run).predict(files) == labels
    np.testing.assert_allclose(load_predictor(run).predict_proba(files), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "method", "wrong", "message"),
    [
        ("moco", "embed", np.full((9, 9, 3), 0.5), "Multiply by 255"),
        ("moco", "embed", np.zeros((3, 9, 9), np.uint8), "Put the channels last"),
        ("moco", "embed", [b"text"], "Input 0 is not an image"),
        ("moco", "embed", "missing.jpg", "missing.jpg cannot be read"),
        ("moco", "embed", [None], "is a NoneType"),
        ("captioning", "caption", np.zeros(8000), "without its sample rate"),
        ("captioning", "caption", (np.full(8000, 9000.0), 8000), "from -1 to 1"),
        ("captioning", "caption", (np.zeros(8000), 16), "such as 16000"),
        ("classifier", "predict", np.zeros((4, 30, 3)), "the model's 1 channels"),
        ("classifier", "predict", [1.0, np.inf], "infinite"),
    ],
)
def test_wrong_input_says_what_was_expected(name, method, wrong, message):
    with pytest.raises(ValueError, match=message):
        getattr(load_predictor(STORED / name), method)(wrong)


def test_it_leaves_no_trace_and_serves_several_threads(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def state():
        draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return draws, torch.is_grad_enabled(), torch.get_num_threads(), dict(os.environ)

    before = state()
    images, sounds, series = (
        load_predictor(STORED / n) for n in ("retrieval", "captioning", "classifier")
    )
    work = [
        lambda: images.embed(IMAGES).tolist(),
        lambda: sounds.caption(SOUNDS),
        lambda: series.predict_proba(STORED / "data/series.csv").tolist(),
    ]
    alone = [function() for function in work]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda function: function(), work * 4)) == alone * 4
    assert state() == before
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_a_run_can_be_used_as_it_trains_and_by_any_checkpoint(photos, tiny_model, run, monkeypatch):
    seen, save = {}, Loop._save

    def save_and_look(loop, waits=True):
        save(loop)
        if not (run / "model").exists():
            seen[loop.progress.step] = load_predictor(run).predict_proba(photos / "red/0.png")

    monkeypatch.setattr(Loop, "_save", save_and_look)
    flags = "--views 0 --steps 6 --save-every 2 --keep 3 --backbone", tiny_model("dinov2")
    train(CLASSIFIER, run, "--data", photos, *flags)
    assert list(seen) == [2, 4, 6] and not np.array_equal(seen[2], seen[6])
    for source, step in ((run, 6), (run / "checkpoints/step-00000002", 2)):
        np.testing.assert_array_equal(
            load_predictor(source).predict_proba(photos / "red/0.png"), seen[step]
        )
    assert not (run / ".model-to-be").exists()


def test_a_checkpoint_of_an_earlier_release_opens():
    model = load_model(STORED / "classifier/checkpoints/step-00000002")
    assert distance(model.state_dict(), weights(STORED / "classifier")) == 0


def test_a_recipe_of_ones_own_may_supply_a_predictor(run):
    template = load_recipe(str(ROOT / "templates/my_recipe.py"))[0]
    train(ROOT / "templates/my_recipe.py", run, "--steps 1")
    own = Recipe(template.settings, template.build, predictor=lambda saved: saved.assets["mean"])
    assert load_predictor(run, own) == read(run, "model/model.json")["assets"]["mean"]
