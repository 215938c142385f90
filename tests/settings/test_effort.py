"""`--effort`, and tuning from a closed form, on toy-sized encoders."""

import numpy as np
import pytest
import torch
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

from common import Config, load_predictor
from common.cli.catalogue import load_recipe
from common.data.reading import with_reading
from common.settings.defaults import Length
from common.training.complete_settings import completed
from common.training.loop import Forecast
from common.training.optimizers import make_optimizer

NO_VIEWS = "--flip 0 --jitter 0 --min-crop 1"


@pytest.fixture
def toys(toys, monkeypatch):
    """Tiny pretrained parts, and fine-tuning wherever six examples are held out."""
    monkeypatch.setattr("common.settings.defaults.MIN_TO_VALIDATE", 6)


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
def test_quick_has_a_limit_and_the_others_grow_with_the_data_in_every_case(name):
    recipe = load_recipe(name)[0]
    lengths = {
        case: row["steps"] for case, row in recipe.settings.defaults.items() if "steps" in row
    }
    cases = [case for case in lengths if "frames" not in case and case != "a linear probe"]
    assert cases
    for case in cases:

        def steps(level, examples, case=case):
            return recipe.parse(["--effort", level]).default_steps(case, examples)

        assert steps("quick", 10**6) == steps("quick", 10**7) < steps("standard", 10**6)
        assert steps("standard", 2 * 10**6) == pytest.approx(2 * steps("standard", 10**6), abs=2)
        assert steps("best", 10**6) == 4 * steps("standard", 10**6)


@pytest.mark.parametrize("name", ["moco", "retrieval", "classifier", "captioning", "vae"])
def test_each_recipes_run_is_longer_on_more_data(name, request, monkeypatch):
    fixture = {"vae": "recordings", "captioning": "sounds"}.get(name, "pictures")
    recipe, data = load_recipe(name)[0], request.getfixturevalue(fixture)
    for row in recipe.settings.defaults.values():  # whose floors these few examples stay below
        if "steps" in row:
            monkeypatch.setitem(row, "steps", Length(1, epochs=8))
    flags = words("--preset small --batch-size 4 --data", data)
    fewer, more = (
        recipe.build(recipe.parse([*flags, "--val-fraction", held_out]))
        for held_out in ("0.4", "0")
    )
    assert fewer.steps == 2 * fewer.train_size < more.steps == 2 * more.train_size


@pytest.mark.parametrize("recipe", [CLASSIFIER, RETRIEVAL])
def test_the_backbone_is_tuned_where_that_can_be_validated(toys, people, photos, recipe):
    tuned = chosen(recipe, "--data", people, NO_VIEWS)
    assert tuned.mode == "finetune" and tuned.patience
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


@pytest.mark.parametrize(
    ("flags", "examples", "batch_size", "lr", "steps"),
    [
        ("", 2000, None, None, 188),
        ("", 10_000, 128, 3e-5, 235),
        ("", 50_000, 512, 6e-5, 293),
        ("", 1_000_000, 512, 6e-5, 5860),
        ("--effort best", 1000, 512, 2.1e-5, 200),
        ("--batch-size 16", 50_000, None, None, 9375),
    ],
)
def test_the_batch_and_the_rate_grow_with_the_data(flags, examples, batch_size, lr, steps):
    plan = load_recipe("classifier")[0].parse(flags.split()).fine_tuning_plan(examples)
    assert (plan.get("batch_size"), plan.get("lr"), plan["steps"]) == (batch_size, lr, steps)


def test_layers_share_their_rates_in_groups():
    layers = [torch.nn.Linear(2, 2) for _ in range(6)]
    config = Config(layer_decay=0.5, layer_groups=2)
    groups = make_optimizer(config, torch.nn.Sequential(*layers), layers).param_groups
    assert [(group["lr_scale"], len(group["params"])) for group in groups] == [
        (1 / 16, 6),
        (0.5, 6),
    ]
