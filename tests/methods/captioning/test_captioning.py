"""The captioning recipe, from training to its commands."""

import json
import shutil

import pytest
import torch
from harness import (
    CAPTIONING,
    assert_identical,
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
    words,
)

from common import UserError
from common.cli.catalogue import load_recipe
from common.training.learner import Learner
from common.training.optimizers import learning_rate
from common.training.start import first_weights

TINY = "--width 8 --decoder-width 32 --decoder-layers 1 --batch-size 6 --warmup-steps 2"


@pytest.fixture(scope="module")
def trained(sounds, tmp_path_factory):
    flags = "--steps 200 --lr 0.01 --spec-augment 0 --distortion 0 --dropout 0 --eval-every 50"
    run = tmp_path_factory.mktemp("captioning") / "run"
    data = *scored_on_itself(sounds), "--val-data", sounds
    return train(CAPTIONING, run, *data, TINY, flags)


@pytest.mark.slow
def test_captions_follow_the_audio_and_not_the_name(trained, sounds, tmp_path):
    rows = read_csv(sounds / "metadata.csv")
    for row, other in zip(rows, rows[::-1], strict=True):
        shutil.copy(sounds / other["file_name"], tmp_path / row["file_name"])
    model = shutil.copytree(trained / "model", tmp_path / "moved")
    assert (
        call(CAPTIONING, "caption", model, "--data", tmp_path, "--output", tmp_path / "c.csv") == 0
    )
    said = {row["file_name"]: row["caption_predicted"] for row in read_csv(tmp_path / "c.csv")}
    assert said == {a["file_name"]: b["caption"] for a, b in zip(rows, rows[::-1], strict=True)}


def test_caption_then_score_is_evaluate_is_the_test_result(trained, sounds, tmp_path, capsys):
    file, references = tmp_path / "c.csv", sounds / "metadata.csv"
    assert call(CAPTIONING, "caption", trained, "--data", sounds, "--output", file) == 0
    assert [r["file_name"] for r in read_csv(file)] == [
        r["file_name"] for r in read_csv(references)
    ]
    assert call(CAPTIONING, "score --candidates", file, "--references", references) == 0
    scored = json.loads(capsys.readouterr().out)
    assert call(CAPTIONING, "evaluate", trained, "--data", sounds) == 0
    evaluated, results = json.loads(capsys.readouterr().out), read(trained, "results.json")
    assert scored == pytest.approx({name: evaluated[name] for name in scored})
    assert evaluated == pytest.approx({name: results[f"test/{name}"] for name in evaluated})


def test_the_best_by_cider_is_exported_and_every_part_logged(trained):
    rows = [row for row in history(trained) if "val/cider_d" in row]
    best = max(rows, key=lambda row: row["val/cider_d"])
    assert read(trained, "results.json")["model_step"] == best["step"]
    parts = 0.9 * best["train/cross_entropy"] + 0.1 * best["train/uniform_cross_entropy"]
    assert best["train/loss"] == pytest.approx(parts + 4 * best["train/keywords"], rel=1e-5)
    first = read_csv(trained / "samples/test/captions.csv")[0]
    assert first["caption"] == first["references"]
    assert (trained / "samples/test" / first["audio"]).is_file()


def test_caption_never_replaces_references(trained, sounds, tmp_path, capsys):
    file = shutil.copy(sounds / "metadata.csv", tmp_path / "clotho_captions.csv")
    assert call(CAPTIONING, "caption", trained, "--data", sounds, "--output", file) == 2
    assert "may hold your own labels or captions" in capsys.readouterr().err


def test_the_loss_is_the_mean_over_tokens_however_the_batch_is_cut(sounds, tiny_model, tmp_path):
    flags = "--encoder", tiny_model("whisper"), "--dropout 0 --optimizer sgd --lr 0.1 --steps 3"
    whole, cut = (
        train(
            CAPTIONING, tmp_path / size, "--data", sounds, TINY, *flags, "--micro-batch-size", size
        )
        for size in "61"
    )
    assert distance(weights(whole), weights(cut)) < 1e-6
    assert history(whole) == [pytest.approx(row, rel=1e-5) for row in history(cut)]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "decoder"), [("whisper", "gpt2"), ("ast", "llama")])
@pytest.mark.parametrize("tuned", ["", "encoder", "decoder"])
def test_pretrained_parts(sounds, tiny_model, tmp_path, capsys, encoder, decoder, tuned):
    """Frozen weights stay out of checkpoints, a resume is exact, and the export stands alone."""
    folders = [shutil.copytree(tiny_model(name), tmp_path / name) for name in (encoder, decoder)]
    flags = "--encoder", folders[0], "--decoder", folders[1], tuned and f"--no-freeze-{tuned}"
    flags = *flags, *scored_on_itself(sounds), TINY, "--steps 3 --max-tokens 5"
    flags = *flags, "--preset small"
    whole = train(CAPTIONING, tmp_path / "whole", *flags)
    train(CAPTIONING, tmp_path / "paused", *flags, "--stop-at 1")
    assert_identical(train(CAPTIONING, tmp_path / "paused", *flags), whole)
    assert {name.split(".")[0] for name in weights(whole)} == {"bridge", tuned or "bridge"}
    assert ("decoder.network.lm_head.weight" in exported(whole)) == (decoder == "llama")
    for folder in folders:
        shutil.rmtree(folder)
    assert call(CAPTIONING, "evaluate", whole, "--data", sounds) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(read(whole, "results.json")["test/loss"])


@pytest.mark.parametrize("schedule", ["cosine", "step --decay-every 3 --decay-rate 0.5"])
def test_each_group_keeps_its_layers_scale_through_the_schedule(
    sounds, tiny_model, run, monkeypatch, schedule
):
    seen, begin = [], Learner.__init__

    def watch(learner, *arguments):
        begin(learner, *arguments)
        names = {parameter: name for name, parameter in learner.task.model.named_parameters()}

        def note(optimizer, *_):
            groups = optimizer.param_groups
            seen.append(
                {names[p]: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
            )

        learner.optimizer.register_step_pre_hook(note)

    monkeypatch.setattr(Learner, "__init__", watch)
    flags = "--data", sounds, TINY, "--encoder", tiny_model("whisper"), "--no-freeze-encoder"
    flags = *flags, "--preset small"
    flags = *flags, "--steps 8 --layer-decay 0.5 --lr 0.01 --warmup-lr 0.001 --schedule", schedule
    train(CAPTIONING, run, *flags)
    config = load_recipe(str(CAPTIONING))[0].parse(words(*flags))
    scales = {
        "bridge.output.weight": 1,
        "decoder.blocks.0.output.weight": 0.5,
        "decoder.embedding": 0.25,
        "encoder.network.layers.1.fc1.weight": 0.5,
        "encoder.network.layers.0.fc1.bias": 0.25,
        "encoder.network.conv1.weight": 0.125,
    }
    assert [rates["bridge.output.weight"][0] for rates in seen[:3]] == pytest.approx(
        [1e-3, 5.5e-3, 1e-2]
    )
    assert len(seen) == 8
    for step, rates in enumerate(seen, start=1):
        for name, scale in scales.items():
            assert rates[name][0] == pytest.approx(scale * learning_rate(config, step))
    decayed = {name for name, (_, decay) in seen[-1].items() if decay}
    assert "bridge.output.weight" in decayed
    assert not [name for name in decayed if "norm" in name or "bias" in name]


def test_another_vocabulary_gets_a_new_embedding(trained, sounds, tmp_path):
    table = shutil.copytree(sounds, tmp_path / "other") / "metadata.csv"
    table.write_text(table.read_text().replace("beep", "tone"))
    task = build(CAPTIONING, "--data", table.parent, "--init-from", trained)
    first_weights(task, str(trained))
    assert torch.equal(task.model.bridge.output.weight, exported(trained)["bridge.output.weight"])
    assert not torch.allclose(task.model.decoder.embedding, exported(trained)["decoder.embedding"])


@pytest.mark.parametrize(
    ("flag", "kind", "more", "message"),
    [
        ("--encoder", "gpt2", "", "Give a Whisper or an AST"),
        ("--decoder", "whisper", "", "Give a causal language model"),
        ("--decoder", "gpt2", "--max-tokens 62", "the decoder has 64"),
    ],
)
def test_parts_that_cannot_work_are_refused(sounds, tiny_model, flag, kind, more, message):
    with pytest.raises(UserError, match=message):
        build(CAPTIONING, "--data", sounds, flag, tiny_model(kind), more)
