"""The figures that a run ends with are those of the model as it loads from `model/`."""

import json

import numpy as np
import pytest
from harness import LIGHTER, TINY_VAE, call, read, train

SMALL = "--preset small"
JUDGES = "--word-judge off --speaker-judge off --pairs 0"
CASES = [
    ("classifier", "series", ""),
    ("classifier", "series", "--network blend --width 4"),
    ("classifier", "series", f"{SMALL} --width 4 --ema 0.5"),
    ("classifier", "series", "--preset paper --width 4"),
    ("classifier", "photos", "--views 1"),
    ("classifier", "photos", "--views 0 --tune-blocks 1"),
    ("classifier", "recordings", ""),
    ("retrieval", "photos", "--views 1 --embedding-size 8"),
    ("retrieval", "photos", f"{SMALL} {LIGHTER['retrieval']}"),
    ("retrieval", "photos", "--preset paper --backbone small --image-size 16 --workers 0"),
    ("moco", "photos", f"{SMALL} {LIGHTER['moco']}"),
    ("moco", "photos", f"--preset paper --backbone small --actors 0 {LIGHTER['moco']}"),
    ("captioning", "sounds", "--decoder-width 32 --sentence-model none"),
    ("captioning", "sounds", f"{SMALL} {LIGHTER['captioning']}"),
    ("captioning", "sounds", "--preset paper --encoder {whisper} --decoder {gpt2} --beams 1"),
    ("vae", "recordings", f"{SMALL} {TINY_VAE} {JUDGES}"),
    ("vae", "recordings", f"--encoder {{whisper}} --channels 8 {JUDGES}"),
    ("vae", "recordings", f"--preset paper --code-size 4 {TINY_VAE} {JUDGES}"),
]
METRICS = {
    "classifier": "log_loss",
    "retrieval": "map_at_r",
    "moco": "feature_spread",
    "captioning": "loss",
    "vae": "loss",
}


def waves(path, classes, seed):
    rng, labels = np.random.default_rng(seed), np.arange(24) % classes
    x = np.sin(np.arange(16) * (1 + labels[:, None] + seed) / 3) + rng.normal(0, 0.2, (24, 16))
    np.savez(path, x=x, y=labels)
    return path


def assert_loads_as_reported(recipe, run, data, capsys):
    capsys.readouterr()
    own = "--sentence-model none" if recipe == "captioning" else "--pairs 0" * (recipe == "vae")
    known = ("--known", data) if recipe == "moco" else ()  # or it would score only half
    assert call(recipe, "evaluate", run / "model", "--data", data, own, *known) == 0
    found, name = json.loads(capsys.readouterr().out), METRICS[recipe]
    assert found[name] == pytest.approx(read(run, "results.json")[f"test/{name}"], rel=1e-3)
    return found


@pytest.mark.exhaustive
@pytest.mark.parametrize(("recipe", "kind", "flags"), CASES)
def test_every_recipe_and_preset(recipe, kind, flags, run, request, toys, tiny_model, capsys):
    is_series = kind == "series"
    data = waves(run.with_name("a.npz"), 2, 0) if is_series else request.getfixturevalue(kind)
    flags = flags.format(whisper=tiny_model("whisper"), gpt2=tiny_model("gpt2"))
    short = "--no-group-related --steps 3 --batch-size 8 --val-fraction 0 --warmup-steps 0"
    train(recipe, run, "--data", data, "--test-data", data, flags, short)
    assert_loads_as_reported(recipe, run, data, capsys)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_ridge_head_is_solved_again_after_init_from(run, tmp_path, capsys, classes):
    flags = "--no-group-related --network rocket --steps 2 --data"
    source = train("classifier", tmp_path / "source", flags, waves(tmp_path / "a.npz", 2, 0))
    data = waves(tmp_path / "b.npz", classes, 1)
    train("classifier", run, flags, data, "--test-data", data, "--init-from", source)
    assert read(run, "results.json")["val/accuracy"] == 1
    assert assert_loads_as_reported("classifier", run, data, capsys)["accuracy"] == 1
