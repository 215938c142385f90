"""The recipe from its command line: training, `convert` and `evaluate`."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import soundfile
import torch
from harness import TINY_VAE, VAE, call, history, read, scored_on_itself, train

from recipes.vae import Settings

SMALL = "--channels 32 --steps 500 --annealing-steps 100 --log-every 50 --eval-every 500"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(VAE, tmp_path_factory.mktemp("vae") / "run", SMALL)


@pytest.fixture
def convert(trained, recordings):
    def run_it(source, output, *flags, target=recordings / "child", run=trained):
        return call(
            VAE, "convert", run, "--source", source, "--target", target, "--output", output, *flags
        )

    return run_it


@pytest.mark.slow
def test_a_short_run_learns_to_convert_generated_speech(trained):
    results = read(trained, "results.json")
    assert results["val/target_speaker_accuracy"] > 0.6
    assert results["val/words_accuracy"] > 0.6


def test_the_logged_parts_add_up_and_the_kl_weight_anneals(trained):
    rows = history(trained)
    assert [row["train/kl_weight"] / rows[-1]["train/kl_weight"] for row in rows] == [0.5] + [1] * 9
    for split in ("train", "val"):
        part = {name.partition("/")[2]: v for name, v in rows[-1].items() if name.startswith(split)}
        total = (
            10 * part["reconstruction"]
            + rows[-1]["train/kl_weight"] * part["kl"]
            + Settings().lambda_spread * part["spread"]
        )
        assert part["loss"] == pytest.approx(total + part["pitch"], rel=1e-5)


def test_validation_writes_something_to_hear_and_see(trained):
    folder = trained / "samples/step-00000500"
    for name in ("source", "target", "reconstruction", "conversion"):
        assert soundfile.read(folder / f"{name}.wav")[0].std() > 0.005
    assert (folder / "spectrograms.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("rate", "frames", "channels"), [(8000, 3, 1), (44100, 30000, 2), (16000, 600000, 1)]
)
def test_the_output_lasts_as_long_as_any_source(convert, tmp_path, rate, frames, channels):
    noise = np.random.default_rng(0).normal(0, 0.05, (frames, channels))
    soundfile.write(tmp_path / "in.flac", noise, rate)
    assert convert(tmp_path / "in.flac", tmp_path / "out.wav") == 0
    info = soundfile.info(tmp_path / "out.wav")
    assert (info.format, info.channels, info.samplerate, info.frames) == ("WAV", 1, rate, frames)


def test_silence_stays_silent(convert, tmp_path):
    soundfile.write(tmp_path / "in.wav", np.zeros(20000), 16000)
    assert convert(tmp_path / "in.wav", tmp_path / "out.wav") == 0
    assert np.abs(soundfile.read(tmp_path / "out.wav")[0]).max() < 1e-3


def test_a_folder_keeps_its_names_and_a_copied_model_gives_the_same(
    convert, trained, recordings, tmp_path
):
    assert convert(recordings, tmp_path / "out") == 0
    names = [
        sorted(p.relative_to(f) for p in f.rglob("*.wav")) for f in (recordings, tmp_path / "out")
    ]
    assert names[0] == names[1]

    model = shutil.copytree(trained / "model", tmp_path / "elsewhere")
    first, *rest = sorted((recordings / "child").iterdir())
    more = [word for path in rest for word in ("--target", path)]
    source, expected = recordings / "bass/aus_0.wav", (tmp_path / "out/bass/aus_0.wav").read_bytes()
    assert convert(source, tmp_path / "all.wav", *more, target=first, run=model) == 0
    assert convert(source, tmp_path / "one.wav", target=first, run=model) == 0
    assert (tmp_path / "one.wav").read_bytes() != (tmp_path / "all.wav").read_bytes() == expected


def test_a_hifigan_folder_is_used_as_the_vocoder(convert, recordings, tmp_path):
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    network = SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=16))
    torch.nn.init.zeros_(network.conv_post.weight)
    torch.nn.init.constant_(network.conv_post.bias, 0.25)
    network.save_pretrained(tmp_path / "hifigan")
    source = recordings / "bass/aus_0.wav"
    assert convert(source, tmp_path / "out.wav", "--vocoder", tmp_path / "hifigan") == 0
    wave = soundfile.read(tmp_path / "out.wav")[0]
    assert len(wave) == soundfile.info(source).frames
    np.testing.assert_allclose(wave, soundfile.read(source)[0].std(), rtol=0.02)


def test_wrong_input_to_convert_writes_nothing(convert, recordings, tmp_path, capsys):
    folder = shutil.copytree(recordings / "bass", tmp_path / "bass")
    source, out = folder / "aus_0.wav", tmp_path / "out"
    soundfile.write(tmp_path / "silent.wav", np.zeros(900), 8000)
    twins = shutil.copytree(folder, tmp_path / "twins")
    shutil.copy(source, twins / "aus_0.flac")
    bad = shutil.copytree(folder, tmp_path / "bad")
    (bad / "z.wav").write_text("text")
    with zipfile.ZipFile(tmp_path / "climbs.zip", "w") as archive:
        archive.writestr("../up.wav", source.read_bytes())
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    for attempt, message in [
        (lambda: convert(tmp_path / "gone.wav", out), "gone.wav does not exist"),
        (lambda: convert(source, out, run=tmp_path), "is not a run folder"),
        (lambda: convert(source, source), "would replace"),
        (lambda: convert(folder, folder), "would replace"),
        (lambda: convert(folder, tmp_path / "one.wav"), "must be a folder"),
        (lambda: convert(source, tmp_path / "out.mp3"), "must end in .wav"),
        (lambda: convert(source, out, target=tmp_path / "silent.wav"), "is silent"),
        (lambda: convert(twins, out), "would both be"),
        (lambda: convert(bad, out), "z.wav is not audio"),
        (lambda: convert(tmp_path / "climbs.zip", out), "outside"),
        (lambda: convert(source, out, "--vocoder", folder), "Cannot load --vocoder"),
        (lambda: call(VAE, "convert", tmp_path), "Missing option '--source'"),
    ]:
        assert attempt() == 2
        assert message in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


@pytest.mark.slow
def test_evaluate_prints_what_the_run_found_on_its_test_data(recordings, run, capsys):
    train(VAE, run, TINY_VAE, *scored_on_itself(recordings), "--val-fraction 0")
    capsys.readouterr()
    assert call(VAE, "evaluate", run, "--data", recordings, "--pairs 4") == 0
    printed = json.loads(capsys.readouterr().out)
    assert {"loss", "target_speaker_accuracy", "content_speaker_accuracy"} <= printed.keys()
    expected = {name[5:]: v for name, v in read(run, "results.json").items() if "test/" in name}
    assert printed == expected


def test_moved_data_resumes_and_changed_data_does_not(recordings, run, tmp_path, capsys):
    train(VAE, run, TINY_VAE, "--data", recordings, "--stop-at 1")
    copy = shutil.copytree(recordings, tmp_path / "copy")
    assert call(VAE, "--output", run, TINY_VAE, "--data", copy, "--stop-at 2") == 0
    (copy / "bass/aus_0.wav").write_bytes((copy / "alto/aus_0.wav").read_bytes())
    assert call(VAE, "--output", run, TINY_VAE, "--data", copy) == 2
    assert "data differs" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[3], [1, 200, 40000], [40000] * 3])
def test_odd_corpora_train(run, tmp_path, lengths):
    """A single clip, clips of a few samples, pure silence, and no speaker known."""
    (tmp_path / "flat").mkdir()
    for index, length in enumerate(lengths):
        noise = np.random.default_rng(index).normal(0, 0.1 * index, length)
        soundfile.write(tmp_path / f"flat/{index}.wav", noise, 22050)
    train(VAE, run, TINY_VAE, *scored_on_itself(tmp_path / "flat"))
    assert history(run)[-1]["train/skipped_steps"] == 0
    assert read(run, "results.json")["test/loss"] >= 0


def test_the_paper_preset_trains_and_converts(convert, recordings, run, tmp_path, capsys):
    train(
        VAE, run, "--preset paper --steps 2 --batch-size 2 --pairs 2 --workers 0 --data", recordings
    )
    assert "train/adversary" not in history(run)[-1]
    assert convert(recordings / "bass/aus_0.wav", tmp_path / "out.wav", run=run) == 0
    assert soundfile.info(tmp_path / "out.wav").samplerate == 16000
    assert convert(recordings, tmp_path / "out", "--vocoder any", run=run) == 2
    assert "needs SpeechT5's features" in capsys.readouterr().err
