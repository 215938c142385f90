"""The CUDA branches, on an emulated device that raises where CUDA would and counts what it does.

This is no GPU. It shows that nothing mixes devices, and what a step launches, copies and waits for.
"""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest
import torch
from harness import (
    BIN,
    LIGHTER,
    ROOT,
    TINY_VAE,
    TOY,
    assert_identical,
    distance,
    finish,
    process_counts,
    read,
    train,
    weights,
    words,
)

CAN_EMULATE = sys.platform == "linux" and torch.__version__.startswith("2.13.0+cpu")
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.slow,
    pytest.mark.skipif(not CAN_EMULATE, reason="the emulator needs torch 2.13 for Linux's CPU"),
    pytest.mark.skipif(not shutil.which("cc"), reason="the emulator needs a C compiler"),
]

SGD = "--steps 4 --batch-size 8 --micro-batch-size 4 --optimizer sgd --lr 0.01 --log-every 2"
TUNED = "--no-freeze-backbone --views 0 --image-size 42"


def emulate(folder, commands, processes=1):
    """Run named commands in one launch, and return what each cost."""
    plan = [shlex.join(words(*command)) for command in commands.values()]
    (folder / "plan.json").write_text(json.dumps(plan))
    several = words(BIN / "torchrun", "--standalone --local-addr 127.0.0.1 --nproc-per-node 2")
    program = words(ROOT / "tests/emulator/commands.py", "plan.json costs.json")
    command = [*(several if processes == 2 else [sys.executable]), *program]
    # With Hub kernels allowed, a model that asked for them would fail here, offline.
    status, output = finish(command, folder, 900, ACCELERATE_USE_CPU=None, USE_HUB_KERNELS=1)
    assert status == 0, output
    return dict(zip(commands, read(folder, "costs.json"), strict=True))


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    path = tmp_path_factory.mktemp("series") / "series.npz"
    y = np.arange(24) % 2
    np.savez(path, x=np.random.default_rng(0).normal(size=(24, 30)) + y[:, None], y=y)
    return path


@pytest.fixture(scope="module")
def subjects(recordings, pictures, photos, sounds, series, tiny_model):
    whisper, dinov2 = tiny_model("whisper"), tiny_model("dinov2")
    judges = "--word-judge", tiny_model("ctc"), "--speaker-judge", tiny_model("wav2vec2")
    speech, held_out = ("--data", recordings, "--pairs 2"), "--val-fraction 0.3"
    return {
        "vae": ("vae", TINY_VAE, *speech, held_out),
        "moco": ("moco", LIGHTER["moco"], "--data", pictures, "--preset small"),
        "retrieval": ("retrieval", LIGHTER["retrieval"], "--data", pictures, "--preset small"),
        "classifier": ("classifier", LIGHTER["classifier"], "--val-fraction 0.03"),
        "captioning": ("captioning", LIGHTER["captioning"], "--data", sounds, held_out),
        "vae-hub": ("vae", *speech, held_out, "--encoder", whisper, "--channels 8", *judges),
        "moco-hub": ("moco", "--data", photos, "--backbone", tiny_model("resnet"), held_out),
        "retrieval-hub": ("retrieval", "--data", photos, "--backbone", dinov2, "--per-class 2"),
        "classifier-hub": ("classifier", "--data", photos, "--backbone", dinov2, held_out),
        "series": ("classifier", "--data", series, "--network rocket"),
        "captioning-hub": (
            *("captioning", "--data", sounds, held_out, "--encoder", whisper),
            *("--decoder", tiny_model("gpt2"), "--no-freeze-decoder --max-tokens 12"),
        ),
    }


@pytest.fixture(scope="module")
def emulated(tmp_path_factory, subjects, recordings, pictures, photos, sounds, series):
    """The folder of the runs, and the commands' costs."""
    folder, commands = tmp_path_factory.mktemp("emulated"), {}
    for name, flags in subjects.items():
        commands[name] = (*flags, SGD, "--output", name)
        commands[f"{name} paused"] = (*flags, SGD, "--stop-at 2 --output", f"{name}-resumed")
        commands[f"{name} resumed"] = (*flags, SGD, "--output", f"{name}-resumed")
    voices = "--source", recordings / "alto", "--target", recordings / "bass"
    for own in ("", "-hub"):
        commands |= {
            f"convert{own}": (f"vae convert vae{own}", *voices, f"--output converted{own}"),
            f"embed{own}": (f"moco embed moco{own} --output e.npz --data", pictures),
            f"search{own}": (
                *(f"retrieval search retrieval{own} --output hits.csv --gallery", pictures),
                *("--query", pictures / "3"),
            ),
            f"caption{own}": (f"captioning caption captioning{own} --output c.csv --data", sounds),
            f"judge{own}": (f"vae evaluate vae{own} --pairs 2 --data", recordings),
        }
    commands |= {
        "predict": ("classifier predict classifier-hub --output p.csv --data", pictures),
        "predict series": ("classifier predict series --output s.csv --data", series),
        "evaluate series": ("classifier evaluate series --data", series),
        "sound": ("classifier --width 4 --steps 1 --output sound --data", recordings),
        "export series": ("export series exported-series",),
        "export sound": ("export sound exported-sound",),
        "index": ("retrieval index retrieval-hub --approximate --output index --data", photos),
        "rank": ("retrieval evaluate retrieval-hub --gallery index --data", photos),
        "inspect": (subjects["classifier-hub"][0], "inspect", *subjects["classifier-hub"][1:]),
        "student": ("moco --teacher moco-hub --backbone small --width 4 --data", photos, SGD),
        "tuned student": (
            *subjects["classifier-hub"],
            SGD,
            "--teacher classifier-hub --no-freeze-backbone --wise-ft 0.5",
        ),
        "unlabelled": (*subjects["classifier-hub"], SGD, "--unlabelled-data", pictures),
        "tuned": (*subjects["classifier-hub"], SGD, TUNED),
        "tuned exactly": (*subjects["classifier-hub"], SGD, TUNED, "--exact"),
        "vae paper": (
            "vae --preset paper --channels 2 --steps 2 --val-fraction 0",
            "--data",
            recordings,
        ),
        "moco paper": (
            "moco --preset paper --image-size 16 --steps 2 --val-fraction 0",
            "--batch-size 64 --group-size 8",  # as many groups as the paper's
        ),
        "shapes": (
            "captioning",
            LIGHTER["captioning"],
            "--steps 25 --batch-size 2 --val-fraction 0",
        ),
    }
    return folder, emulate(folder, commands)


def test_every_recipe_trains_on_the_device_and_resumes_to_the_bit(emulated, subjects):
    folder, _ = emulated
    for name in subjects:
        assert read(folder / name, "run.json")["hardware"]["device"] == "cuda"
        assert_identical(folder / f"{name}-resumed", folder / name)


def test_the_commands_write_their_results(emulated):
    folder, _ = emulated
    assert [len(list(path.iterdir())) for path in folder.glob("converted*")] == [4, 4]
    files = "e.npz", "hits.csv", "c.csv", "p.csv", "s.csv", "index/index.npz"
    files += "exported-series/model.onnx", "exported-sound/model.onnx"
    assert all((folder / name).stat().st_size for name in files)


def noted(emulated, name, words):
    return [note for note in emulated[1][name]["notes"] if words in note]


def test_tf32_reaches_no_series_feature_and_no_solved_head(emulated):
    assert noted(emulated, "classifier-hub", "TF32")
    assert not noted(emulated, "series", "TF32")


def test_exact_has_no_kernel_that_sums_in_any_order(emulated):
    assert noted(emulated, "tuned", "upsample_bicubic")
    assert not noted(emulated, "tuned exactly", "upsample_bicubic")


@pytest.mark.parametrize("name", ["vae-hub", "convert-hub", "judge-hub"])
def test_the_default_vae_asks_no_float64_of_the_device_as_mps_has_none(emulated, name):
    assert not noted(emulated, name, "float64")


def test_a_step_waits_for_the_device_at_most_three_times(emulated, subjects):
    _, costs = emulated
    steps = {name: costs[name]["steps"][-1] for name in (*subjects, "vae paper", "moco paper")}
    assert {name: step["where"] for name, step in steps.items() if step["syncs"] > 3} == {}


def test_a_probe_on_views_is_solved_with_few_waits(emulated):
    assert emulated[1]["classifier-hub"]["probes"][0]["syncs"] < 200


def test_no_tensor_is_used_on_a_stream_that_does_not_know_of_it(emulated):
    notes = [note for cost in emulated[1].values() for note in cost["notes"]]
    assert not [note for note in notes if "record_stream" in note]


def test_the_papers_vae_is_sent_each_segment_once_in_half_precision(emulated):
    assert 16e6 < emulated[1]["vae paper"]["steps"][-1]["bytes to device"] < 17e6


def test_the_papers_moco_takes_few_launches_and_is_sent_plain_images(emulated):
    step = emulated[1]["moco paper"]["steps"][-1]
    assert step["launches"] < 900
    assert "makes float64" in " ".join(emulated[1]["moco paper"]["notes"])  # the colours' matrices


def test_views_that_the_device_makes_are_those_of_the_actors(emulated, subjects, tmp_path):
    recipe, *flags = subjects["moco"]
    on_cpu = train(recipe, tmp_path / "run", *flags, SGD)
    assert distance(weights(on_cpu), weights(emulated[0] / "moco")) < 1e-4


def test_the_captioner_gets_few_shapes(emulated):
    shapes = emulated[1]["shapes"]["shapes"]
    assert len(shapes) == 25 and len(set(map(tuple, shapes))) <= 5


@pytest.mark.parametrize("name", ["caption", "caption-hub"])
def test_beam_search_waits_once_a_token(emulated, name):
    for search in emulated[1][name]["searches"]:
        assert 2 < search["tokens"] < search["syncs"] <= search["tokens"] + 3


def test_two_ranks_are_the_same_experiment(emulated, subjects):
    folder, _ = emulated
    names = "moco", "series", "vae-hub", "retrieval-hub", "classifier-hub", "captioning-hub"
    commands = {name: (*subjects[name], SGD, "--output", f"{name}-two") for name in names}
    commands["exact"] = (TOY, "--exact --loss coupled --output exact")
    emulate(folder, commands, processes=2)
    for name in names:
        assert process_counts(folder / f"{name}-two") == [2]
        assert distance(weights(folder / f"{name}-two"), weights(folder / name)) <= 1e-5
