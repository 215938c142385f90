"""`--effort`, and tuning from a closed form, on toy-sized encoders."""

import numpy as np
import pytest
import yaml
from harness import (
    CLASSIFIER,
    RETRIEVAL,
    TOY,
    assert_identical,
    call,
    distance,
    exported,
    history,
    read,
    train,
    weights,
    words,
)
from PIL import Image

from common import load_predictor
from common.audio import auto as audio_auto
from common.cli.catalogue import load_recipe
from common.data.reading import with_reading
from common.methods.captioning import auto as captioning_auto
from common.methods.vae import auto as vae_auto
from common.settings import effort
from common.training.complete_settings import completed
from common.training.forecast import Forecast
from common.vision import auto as vision_auto

NO_VIEWS = "--flip 0 --jitter 0 --min-crop 1"


@pytest.fixture
def toys(tiny_model, monkeypatch):
    """Tiny pretrained parts, and tuning wherever six examples are held out."""
    for name in ("BACKBONE", "BEST_BACKBONE"):
        monkeypatch.setattr(vision_auto, name, str(tiny_model("dinov2")))
    for module, name, kind in (
        (audio_auto, "ENCODER", "whisper"),
        (audio_auto, "BEST_ENCODER", "ast"),
        (captioning_auto, "BEST_DECODER", "gpt2"),
        (vae_auto, "BEST_ENCODER", "whisper"),
    ):
        monkeypatch.setattr(module, name, str(tiny_model(kind)))
    monkeypatch.setattr(effort, "FEWEST_TO_VALIDATE", 6)


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """Tall generated pictures in 20 classes of 8, each class with its own two colours."""
    folder, rng = tmp_path_factory.mktemp("people"), np.random.default_rng(0)
    for number in range(20):
        (folder / str(number)).mkdir()
        colours = rng.integers(130, size=(2, 1, 3)).repeat(32, axis=0)
        for take in range(8):
            light = rng.integers(60, size=(8, 4, 3)).repeat(8, axis=0).repeat(8, axis=1)
            pixels = colours + light + rng.integers(60, size=(64, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / str(number) / f"{take}.png")
    return folder


def chosen(name, *flags):
    return completed(with_reading(load_recipe(str(name))[0].parse(words(*flags))))


@pytest.mark.parametrize("name", ["vae", "moco", "retrieval", "classifier", "captioning"])
def test_quick_is_a_fixed_amount_and_the_others_grow_with_the_data(name):
    def steps(level, examples):
        return load_recipe(name)[0].parse(["--effort", level]).steps_for(examples, 300, epochs=5)

    assert steps("quick", 100) == steps("quick", 10**6) == steps("standard", 100) == 300
    assert steps("standard", 2 * 10**6) == pytest.approx(2 * steps("standard", 10**6), abs=2)
    assert steps("best", 10**6) > steps("standard", 10**6) > 300


@pytest.mark.parametrize("name", ["moco", "retrieval", "classifier", "captioning", "vae"])
def test_each_recipes_length_follows_the_effort(name, request):
    fixture = {"vae": "recordings", "captioning": "sounds"}.get(name, "photos")
    recipe, data = load_recipe(name)[0], request.getfixturevalue(fixture)
    quick, standard, best = (
        recipe.build(recipe.parse(words("--preset small --data", data, "--effort", level))).steps
        for level in ("quick", "standard", "best")
    )
    assert quick == standard == best / 4


@pytest.mark.parametrize("recipe", [CLASSIFIER, RETRIEVAL])
def test_the_backbone_is_tuned_where_that_can_be_validated(toys, people, photos, recipe):
    tuned = chosen(recipe, "--data", people, NO_VIEWS)
    assert tuned.trains_backbone and tuned.is_closed_form and tuned.patience
    assert (tuned.image_size, tuned.image_width) == (112, 56)
    for flags in (["--effort quick"], ["--val-fraction 0"], ["--freeze-backbone"]):
        assert not chosen(recipe, "--data", people, NO_VIEWS, *flags).trains_backbone
    assert not chosen(recipe, "--data", photos, NO_VIEWS).trains_backbone
    assert not chosen(recipe, "--data", people, NO_VIEWS, "--fold 0 --folds 3").patience


@pytest.mark.parametrize("recipe", [CLASSIFIER, RETRIEVAL])
def test_a_tuning_that_harms_stops_and_exports_its_start(toys, people, run, recipe, capsys):
    flags = "--data", people, NO_VIEWS, "--val-fraction 0.4 --batch-size 8 --eval-every 2"
    train(recipe, run, *flags, "--lr 0.3 --warmup-steps 0")
    results, rows = read(run, "results.json"), history(run)
    name, sign = ("val/brier", -1) if recipe is CLASSIFIER else ("val/map_at_r", 1)
    nearest = max((row for row in rows[1:] if name in row), key=lambda row: sign * row[name])
    assert (results["step"], results["model_step"]) == (nearest["step"] + 8, 0)
    assert all(results[name] == value for name, value in rows[0].items() if "val/" in name)
    assert "the model is the start" in capsys.readouterr().err
    start = weights(run, 0)
    model = {n: own for n, own in exported(run).items() if "novelty" not in n}  # set at the end
    assert distance({name: start[name] for name in model}, model) == 0


def test_retrieval_gains_by_tuning_and_resumes_from_its_start(toys, people, run, tmp_path):
    flags = "--data", people, NO_VIEWS, "--val-fraction 0.4 --steps 40 --batch-size 32 --lr 1e-3"
    flags = *flags, "--warmup-steps 5 --eval-every 20 --embedding-size 32"
    results = read(train(RETRIEVAL, run, *flags), "results.json")
    assert results["val/map_at_r"] > results["untrained/val/map_at_r"] + 0.02
    killed = train(RETRIEVAL, tmp_path / "killed", *flags, "--stop-at 1")
    (killed / "checkpoints/step-00000001").rename(tmp_path / "lost")
    assert_identical(train(RETRIEVAL, killed, *flags), run)
    assert load_predictor(run).embed(np.zeros((50, 50, 3), np.uint8)).shape == (1, 32)


@pytest.mark.parametrize(
    ("name", "fixture", "part"),
    [("classifier", "recordings", "ast"), ("captioning", "sounds", "gpt2")],
)
def test_best_trains_the_larger_parts(toys, request, run, tiny_model, name, fixture, part):
    data = request.getfixturevalue(fixture)
    flags = "--effort best --steps 2 --batch-size 4 --output", run
    assert call(name, "--data", data, *flags) == 0
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert stored["effort"] == "best" and str(tiny_model(part)) in stored.values()


@pytest.mark.parametrize(
    ("flags", "seconds", "said"),
    [
        ("", 0.01, "take a minute or less.\n"),
        ("", 4, "take about 66 minutes. For a result in minutes, give --effort quick"),
        ("--effort quick", 4, "take about 66 minutes.\n"),
        ("--steps 1000", 40, "take about 11 hours.\n"),
    ],
)
def test_the_pace_is_told_once(flags, seconds, said, capsys):
    forecast = Forecast(1000, load_recipe("classifier")[0].parse(words("--data a", flags)))
    for step in range(1, 100):
        forecast.count(step, seconds)
    (line,) = capsys.readouterr().err.splitlines(keepends=True)
    assert said in line


def test_a_run_tells_its_pace(run, capsys):
    train(TOY, run, "--steps 25")
    assert "At this pace the other 5 steps take" in capsys.readouterr().err
