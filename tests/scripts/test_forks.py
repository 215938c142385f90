"""A copy of a shipped recipe, changed as a researcher would: a loss, a setting and the network."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import (
    BIN,
    LIGHTER,
    TINY_VAE,
    assert_identical,
    call,
    distance,
    exported,
    finish,
    read,
    tool,
    train,
    words,
)

from common import UserError, load_model, load_predictor
from common.core.shipped import recipe_files

SETTING = '    focus: float = 0.0\n    """Ours."""\n'
LOSSES = {
    "classifier": (
        'return F.kl_div(logits.log_softmax(1), targets, reduction="none").sum(1)',
        "return -(targets * (1 - logits.softmax(1)) ** focus * logits.log_softmax(1)).sum(1)",
        "labels: str)",
        "labels: str, focus: float)",
        "batch, data.labels)",
        "batch, data.labels, config.focus)",
    ),
    "retrieval": ("config.margin or 0.1)", "0.1) + config.focus * z.square().mean()"),
    "moco": ("info_nce(*vectors, config.temperature)", "info_nce(*vectors, 0.1 + config.focus)"),
    "captioning": ("config.keyword_weight * parts", "config.focus * parts"),
    "vae": ("config.lambda_spread * terms", "(1 + config.focus) * terms"),
}
# None adds or removes a weight, so the shipped code could load each and be wrong in silence.
NETWORKS = {
    "classifier": ("return classifier.Classifier(", "encoder.register_forward_hook(squash)"),
    "retrieval": ("retrieval.freeze_backbone(", "model.projection.register_forward_hook(squash)"),
    "moco": ("return encoder", "encoder.register_forward_hook(squash)"),
    "captioning": ("captioning.freeze_parts(", "model.bridge.register_forward_hook(squash)"),
    "vae": ("return model", "model.decoder.register_forward_hook(squash)"),
}
SQUASH = "def squash(module, inputs, output):\n    return (3 * output).tanh()\n\n\n"
every_recipe = pytest.mark.parametrize("name", recipe_files())


def flags_of(name):
    return f"{LIGHTER.get(name, TINY_VAE)} --steps 4 --batch-size 6 --val-fraction 0.03"


def edit(file, *pairs):
    text = file.read_text()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    file.write_text(text)


def change_loss(file, name):
    edit(file, "\n    lr: float", f"\n{SETTING}    lr: float", *LOSSES[name])


def change_network(file, name):
    if name == "vae":
        last = "lambda_adversary > 0,\n    )\n"
        edit(file, "return vae.AdainVC(", "model = vae.AdainVC(", last, f"{last}    return model\n")
    before, line = NETWORKS[name]
    edit(file, before, f"{line}\n    {before}", "def build(", f"{SQUASH}def build(")


def outputs(name, predictor, pictures, recordings):
    sounds = sorted(recordings.glob("*/*"))[:2]
    if name == "vae":
        return predictor.convert(*sounds)[0]
    if name == "captioning":
        return predictor.model.bridge(predictor.model.bridge.norm.weight.view(1, 1, -1)).numpy()
    if name == "classifier":
        return predictor.predict_proba(np.sin(np.arange(100.0)))
    return predictor.embed(sorted(pictures.glob("*/*"))[:2])


@pytest.fixture
def fork(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tool("new mine --template", name) == 0
    return Path("mine.py")


@pytest.mark.exhaustive
@every_recipe
def test_a_changed_loss_and_its_setting_train_and_resume(name, fork, run, capsys):
    change_loss(fork, name)
    flags = flags_of(name), "--no-best-by-probe" * (name == "moco")  # or both export their start
    plain = train(fork, Path("plain"), *flags)
    unbroken = train(fork, Path("unbroken"), *flags, "--focus 2")
    assert distance(exported(plain), exported(unbroken)) > 1e-5
    assert call(fork, *flags, "--focus 2 --stop-at 2 --output", run) == 0
    assert call(fork, "--output", run) == 0
    assert_identical(run, unbroken)
    assert load_model(run).exported.config.focus == 2
    assert re.search(r"Try next:\n  lockstep \./mine\.py ", capsys.readouterr().err)
    assert "lockstep ./mine.py" in (run / "model/README.md").read_text()
    assert "mine.py" in Path("sweeps/mine.yaml").read_text()


@every_recipe
def test_a_plain_copy_is_never_loaded_with_the_shipped_code(
    name, tmp_path, monkeypatch, pictures, recordings, capsys
):
    monkeypatch.chdir(tmp_path)
    copy = Path(shutil.copy(recipe_files()[name], "my copy.py"))
    change_network(copy, name)
    run = train(copy, Path("run"), flags_of(name))
    assert read(run, "run.json")["script"]["file"] == copy.name
    own = outputs(name, load_predictor(run), pictures, recordings)

    assert call(name, "evaluate run --data data") == call(name, "--steps 9 --output run") == 2
    assert capsys.readouterr().err.count("was made by the script my copy.py") == 2
    with pytest.raises(UserError, match=r"my copy\.py"):
        load_predictor(run, name)
    elsewhere = copy.rename(tmp_path / "renamed.py")
    with pytest.raises(UserError, match=r"my copy\.py, which is not in this folder"):
        load_predictor(run)
    assert np.array_equal(own, outputs(name, load_predictor(run, elsewhere), pictures, recordings))

    shutil.copy(recipe_files()[name], copy)  # the same name, without the change
    assert np.abs(own - outputs(name, load_predictor(run), pictures, recordings)).max() > 1e-4


@pytest.mark.parametrize("name", ["classifier"])
def test_a_run_folder_brings_no_code_along(name, fork, monkeypatch):
    run = train(fork, Path("run").absolute(), flags_of(name))
    (run / "mine.py").write_text(f"open('ran', 'w')\n{fork.read_text()}")
    monkeypatch.chdir(run)
    for where in (".", "model"):
        with pytest.raises(UserError, match=r"mine\.py"):
            load_model(where)
    assert not Path("ran").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["classifier"])  # test_promise.py has every recipe
def test_a_fork_passes_verify(name, fork, tmp_path):
    change_loss(fork, name)
    change_network(fork, name)
    command = words(BIN / "lockstep", "verify ./mine.py --focus 2 --val-fraction 0.03")
    status, output = finish(command, tmp_path, 400)
    assert status == 0, output
    assert "1 process against 2" in output
    assert "The promise holds.\nThat is for one micro-batch size." in output  # BatchNorm
    assert not (tmp_path / "runs").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["classifier", "retrieval", "moco", "captioning"])
def test_a_fork_exports_its_own_network(name, fork, capsys):
    change_network(fork, name)
    train(fork, Path("run"), flags_of(name))
    elsewhere = fork.rename("renamed.py")
    assert tool("export run --output onnx") == 2
    assert "mine.py" in capsys.readouterr().err
    assert tool("export run --output onnx --recipe", elsewhere) == 0  # it compares with torch
    assert Path("onnx/model.onnx").is_file()
