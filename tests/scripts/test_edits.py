"""An edit of a script takes effect in each mode, or the run says why it cannot."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from generated import write_waves
from harness import ROOT, call, history, read, train

from common import load_predictor
from common.core.shipped import recipe_files

SHORT = "--steps 3 --batch-size 6 --warmup-steps 0 --val-fraction 0"
PHOTOS = "--data {photos} --backbone {dinov2} --flip 0 --jitter 0 --min-crop 1"
SERIES = "--data series.csv"
TINY_VAE = "--data {speech} --channels 4 --segment-frames 8 --pairs 0 --lr 0.03"
CAPTIONS = "--data {sounds} --decoder-width 32 --decoder-layers 1 --sentence-model none"
ROUNDS = "--round-size 12 --queue-size 12"

KL = "logits.log_softmax(1), targets,", "logits.log_softmax(1), targets.roll(1, 1),"
RIDGE = "features, features.targets)", "features, features.targets.roll(1, 1))"
METRIC = "(z, labels, config.margin or 0.1)", "(z, labels.roll(1), 0.1)"
TRIPLET = "(z, labels, config.margin or 0.2)", "(z, labels.roll(1), 0.2)"
TOKENS = "token_losses(logits,", "token_losses(-logits,"
# The recipe, its mode, flags that give it, the function that the manual names, and an edit of that.
EDITS = [
    ("classifier", "probe", PHOTOS, "fit_probe", RIDGE),
    ("classifier", "probe", SERIES, "example_losses", KL),
    ("classifier", "finetune", f"{PHOTOS} --no-freeze-backbone --lr 1e-3", "example_losses", KL),
    ("classifier", "ensemble", f"{SERIES} --network blend --width 2", "example_losses", KL),
    ("classifier", "gradient", f"{SERIES} --preset small --width 2", "example_losses", KL),
    ("retrieval", "probe", PHOTOS, "fit_whitening", ("config.shrinkage", "30")),
    ("retrieval", "probe", f"{PHOTOS} --lr 1e-2", "metric_loss", METRIC),
    ("retrieval", "finetune", f"{PHOTOS} --no-freeze-backbone --lr 1e-2", "metric_loss", TRIPLET),
    ("retrieval", "gradient", "--data {photos} --preset small --width 2", "metric_loss", METRIC),
    ("moco", "adapter", PHOTOS, "neighbour_nce", ("-log_probs.gather", "log_probs.gather")),
    (
        "moco",
        "student",
        f"--data {{photos}} --teacher {{dinov2}} --backbone small --width 2 {ROUNDS}",
        "seed_loss",
        ("kl + 1 - cosine", "kl + cosine"),
    ),
    (
        "moco",
        "contrast",
        f"--data {{photos}} --preset small --width 2 --group-size 3 {ROUNDS}",
        "info_nce",
        ("[positives, queries", "[-positives, queries"),
    ),
    ("captioning", "", f"{CAPTIONS} --encoder {{whisper}}", "forward", TOKENS),
    ("captioning", "", f"{CAPTIONS} --encoder small --width 2", "forward", TOKENS),
    ("vae", "mels", TINY_VAE, "mel_losses", ("(output, target, mask)", "(-output, target, mask)")),
    (
        "vae",
        "envelopes",
        f"{TINY_VAE} --encoder {{whisper}} --word-judge off --speaker-judge off",
        "envelope_losses",
        ("masked_l1(output @", "masked_l1(-output @"),
    ),
]
# What the manual shows.
MIXUP = (
    (ROOT / "docs/forking.md")
    .read_text()
    .split("**Mixup**")[1]
    .split("```")[1]
    .removeprefix("text\n")
)


@pytest.fixture
def filled(tmp_path, monkeypatch, photos, recordings, sounds, tiny_model):
    """flags -> those flags with the test's data and models, in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    write_waves(Path("series.csv"), ["ab"[number % 2] for number in range(16)])
    models = {kind: tiny_model(kind) for kind in ("dinov2", "whisper")}
    return lambda flags: flags.format(photos=photos, speech=recordings, sounds=sounds, **models)


def edited(recipe, old, new, within=""):
    """A copy of a script in which `old`, which lies in the function `within`, is `new`."""
    copy = Path(shutil.copy(recipe_files()[recipe], "mine.py"))
    text = copy.read_text()
    assert text.count(old) == 1
    assert not within or re.findall(r"def (\w+)", text[: text.index(old)])[-1] in (
        within,
        "envelope_l1",
    )
    copy.write_text(text.replace(old, new))
    return copy


def predictions(run, photos, recordings):
    predictor, sounds = load_predictor(run), sorted(recordings.glob("*/*"))[:2]
    if hasattr(predictor, "convert"):
        return predictor.convert(*sounds)[0]
    if hasattr(predictor, "caption"):
        words = [caption.ljust(99)[:99] for caption in predictor.caption(sounds)]
        return np.array([ord(letter) for letter in "".join(words)])
    if not hasattr(predictor, "predict_proba"):
        return predictor.embed(sorted(photos.glob("*/0.png")))
    is_series = read(run, "model/model.json")["assets"]["modality"] == "series"
    return predictor.predict_proba("series.csv" if is_series else sorted(photos.glob("*/0.png")))


@pytest.mark.parametrize(
    ("recipe", "mode", "flags", "function", "edit"), EDITS, ids=[f"{e[0]}-{e[1]}" for e in EDITS]
)
def test_an_edit_of_the_loss_that_the_manual_names_changes_a_prediction(
    recipe, mode, flags, function, edit, filled, photos, recordings
):
    rows = (ROOT / "docs/forking.md").read_text().splitlines()
    (row,) = (r for r in rows if r.startswith(f"| `{recipe}` | " + f"`{mode}`" * bool(mode)))
    assert f"`{function}`" in row
    plain = train(recipe, Path("plain"), SHORT, filled(flags))
    assert not mode or load_predictor(plain).exported.config.mode == mode
    changed = train(edited(recipe, *edit, function), Path("changed"), SHORT, filled(flags))
    before, after = (predictions(run, photos, recordings) for run in (plain, changed))
    assert np.abs(before - after).max() > 1e-4


def with_mixup():
    line = '        if config.mode == "probe":  #'
    script = edited("classifier", line, MIXUP + line)
    script.write_text(script.read_text().replace("from pydantic", "import torch\nfrom pydantic"))
    return script


@pytest.mark.parametrize(
    "flags",
    [
        f"{PHOTOS} --no-freeze-backbone --lr 1e-3",
        "--data {photos} --preset small --width 2",
        f"{SERIES} --network blend --width 2",
        "--data {speech} --encoder {whisper} --no-freeze-backbone --lr 1e-3",
    ],
    ids=["finetune", "gradient", "ensemble", "sounds"],
)
def test_mixup_works_wherever_the_backbone_learns(flags, filled):
    runs = (
        train(script, Path(name), SHORT, "--log-every 1", filled(flags))
        for name, script in (("plain", "classifier"), ("mixed", with_mixup()))
    )
    plain, mixed = (history(run)[-1]["train/loss"] for run in runs)
    assert np.isfinite(mixed) and mixed != plain


@pytest.mark.parametrize(
    ("flags", "advice"), [(PHOTOS, "--no-freeze-backbone"), (SERIES, "--network residual")]
)
def test_asking_a_probe_for_pixels_names_the_flag_that_brings_them(flags, advice, filled, capsys):
    script = with_mixup()
    assert call(script, SHORT, filled(flags), "--output refused") == 2
    assert f"To train on those, give {advice}." in capsys.readouterr().err
    assert call(script, SHORT, filled(flags), advice, "--output run") == 0


@pytest.mark.parametrize(
    ("recipe", "old", "new", "advice"),
    [
        ("retrieval", '**batch["inputs"]', 'batch["inputs"]["values"]', "--no-freeze-backbone"),
        ("moco", '"features" not in batch', "True", "--no-adapter"),
    ],
)
def test_so_does_asking_a_frozen_embedding(recipe, old, new, advice, filled, capsys):
    script, flags = edited(recipe, old, new), filled(f"{SHORT} {PHOTOS}")
    assert call(script, flags, "--output refused") == 2
    assert advice in capsys.readouterr().err.splitlines()[-1]
    assert call(script, flags, advice, ROUNDS * (recipe == "moco"), "--output run") == 0


def test_the_help_the_first_line_and_the_run_follow_the_table_of_defaults(filled, capsys):
    script = edited("classifier", "steps=200, batch_size=64, lr=0.03", "steps=7, lr=0.0123")
    assert call(script, "--help-all") == 0
    said = " ".join(re.sub(r"[^\w.,;:/ -]", " ", capsys.readouterr().out).split())
    assert "; 7 for a linear probe;" in said and "0.0123 for a linear probe;" in said
    assert "Default: facebook/dinov2-small" in said
    run = train(script, Path("run"), filled(PHOTOS))
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["steps"], stored["lr"]) == (7, 0.0123)
    assert "classifier (auto): Linear probe on frozen dinov2, 4 classes." in capsys.readouterr().err
