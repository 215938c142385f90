"""The converter on a pretrained encoder's features, its judges, and sentences with any model."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import yaml
from harness import TINY_VAE, VAE, call, read, scored_on_itself, train, weights
from hypothesis import given
from hypothesis import strategies as st

from common import load_predictor
from common.audio.speech.encoders import SpeechEncoder
from common.audio.speech.f0 import RATE, track_f0
from common.core.errors import UserError
from common.methods.vae.data.demo import REFERENCE, SOURCE, VOICES, say
from common.methods.vae.evaluation import judges
from common.training.complete_settings import completed
from recipes import vae

SHORT = "--channels 16 --steps 30 --warmup-steps 2 --batch-size 4 --pairs 2"


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentences")
    for voice in ("bass", "tenor", "soprano"):
        (folder / voice).mkdir()
        for name, text in (("a", SOURCE), ("b", REFERENCE)):
            soundfile.write(folder / voice / f"{name}.wav", say(VOICES[voice], text), RATE)
    return folder


@pytest.fixture(scope="module", params=["whisper", "wav2vec2", "small"])
def trained(request, tmp_path_factory, sentences, tiny_model):
    """A run whose encoder's own folder is gone."""
    folder, encoder = tmp_path_factory.mktemp("encoder"), "small"
    if request.param != "small":
        encoder = shutil.copytree(tiny_model(request.param), folder / "encoder")
    run = train(
        VAE, folder / "run", "--data", sentences, "--encoder", encoder, SHORT, "--val-fraction 0"
    )
    shutil.rmtree(folder / "encoder", ignore_errors=True)
    return run


def median_pitch(wave):
    hertz, voiced = track_f0(wave)
    return np.median(hertz[voiced])


def test_a_conversion_has_the_targets_pitch_and_the_sources_timing_and_loudness(trained):
    source, target = 0.2 * say(VOICES["bass"], SOURCE), say(VOICES["soprano"], REFERENCE)
    noise = 0.001 * np.random.default_rng(0).standard_normal(len(target) + 30 * RATE)
    untidy = (np.pad(target, 15 * RATE) + noise).astype(np.float32)
    wave, rate = load_predictor(trained).convert((source, RATE), (untidy, RATE))
    assert (len(wave), rate) == (len(source), RATE)
    assert wave.std() == pytest.approx(source.std(), rel=0.02)
    assert median_pitch(wave) == pytest.approx(median_pitch(target), rel=0.05)
    levels = (np.log(own[: 3 * RATE].reshape(-1, 320).std(1)) for own in (wave, source))
    assert np.corrcoef(*levels)[0, 1] > 0.95


def test_a_long_source_is_converted_in_pieces_and_silence_stays_silent(trained):
    sentence = say(VOICES["tenor"], SOURCE)
    source = np.r_[np.tile(sentence, 6), np.zeros(25 * RATE), sentence[:300]].astype(np.float32)
    wave, _ = load_predictor(trained).convert((source, RATE), (sentence, RATE))
    assert len(wave) == len(source) and np.abs(wave[-20 * RATE : -RATE]).max() < 1e-6
    levels = wave[: 6 * len(sentence)].reshape(6, -1).std(1)
    np.testing.assert_allclose(levels, sentence.std(), rtol=0.15)


def test_griffin_lim_can_still_be_asked_for(trained, sentences, tmp_path):
    flags = "--source", sentences / "bass/a.wav", "--target", sentences / "soprano", "--output"
    assert call(VAE, "convert", trained, *flags, tmp_path / "a.wav") == 0
    assert call(VAE, "convert", trained, *flags, tmp_path / "b.wav", "--vocoder griffin-lim") == 0
    first, second = (soundfile.read(tmp_path / name)[0] for name in ("a.wav", "b.wav"))
    assert second.std() == pytest.approx(first.std(), rel=0.05)
    assert not np.allclose(first, second, atol=1e-3)


def test_the_test_is_judged_and_a_judge_that_cannot_be_loaded_is_named(
    run, sentences, tiny_model, capsys
):
    data = *scored_on_itself(sentences), "--encoder", tiny_model("whisper")
    both = "--word-judge", tiny_model("ctc"), "--speaker-judge", tiny_model("wav2vec2")
    train(VAE, run, *data, *both, SHORT, "--steps 2 --val-fraction 0")
    words = {"word_errors", "real_word_errors"}
    voices = {f"{kind}speaker_similarity" for kind in ("", "real_", "unconverted_")}
    reported = {name.removeprefix("test/") for name in read(run, "results.json")}
    assert words | voices | {"target_speaker_accuracy", "loss"} <= reported
    assert not any(name.startswith("encoder.") for name in weights(run))

    capsys.readouterr()
    assert call(VAE, "evaluate", run, "--pairs 2 --word-judge no/such --data", sentences) == 0
    output = capsys.readouterr()
    assert "The word judge no/such could not be loaded" in output.err
    assert (words | voices) & json.loads(output.out).keys() == voices


def test_resemblyzers_weights_are_read_without_importing_it(tmp_path, monkeypatch):
    (tmp_path / "resemblyzer").mkdir()
    (tmp_path / "resemblyzer/__init__.py").write_text("raise ImportError")
    theirs = judges.Ge2eEncoder()
    torch.save({"model_state": theirs.state_dict()}, tmp_path / "resemblyzer/pretrained.pt")
    monkeypatch.syspath_prepend(tmp_path)
    embed = judges.load_speaker_judge(judges.default_speaker_judge(), torch.device("cpu"))
    wave = say(VOICES["bass"], SOURCE)
    np.testing.assert_allclose(embed(0.1 * wave), theirs.embed(wave), atol=1e-5)


@given(*[st.lists(st.sampled_from("abc"), max_size=6)] * 2)
def test_word_errors_are_the_edit_distance_up_to_the_words_said(said, heard):
    def distance(a, b):
        if not (a and b):
            return len(a) + len(b)
        edits = distance(a[1:], b) + 1, distance(a, b[1:]) + 1
        return min(*edits, distance(a[1:], b[1:]) + (a[0] != b[0]))

    assert judges.word_errors(said, heard) == min(distance(said, heard), len(said))


def test_auto_takes_the_encoder_for_sentences_and_small_for_words(
    sentences, recordings, tiny_model, monkeypatch, capsys
):
    def chosen(data, *flags):
        config = completed(vae.recipe.parse(["--data", str(data), *flags]))
        return config.preset, config.encoder

    with pytest.raises(UserError, match="hf download"):
        chosen(sentences)
    monkeypatch.setitem(vae.DEFAULTS["sentences"], "encoder", str(tiny_model("whisper")))
    assert chosen(sentences) == ("auto", str(tiny_model("whisper")))
    assert chosen(recordings) == chosen(sentences, "--cepstra", "20") == ("small", None)


def test_a_demo_that_began_with_other_defaults_resumes_with_its_own(run, monkeypatch):
    earlier = vae.DEMO | {"channels": 8, "lambda_adversary": 1, "steps": 4, "lr": 3e-3}
    with monkeypatch.context() as patch:
        patch.setitem(vae.Settings.presets, "demo", earlier)
        train(VAE, run, "--val-fraction 0 --stop-at 2")
    train(VAE, run, "--val-fraction 0")
    assert read(run, "results.json")["step"] == 4
    assert yaml.safe_load((run / "config.yaml").read_text())["lr"] == 3e-3
    assert call(VAE, TINY_VAE, "--val-fraction 0 --lr 0.1 --output", run) == 2


def test_whisper_gets_the_spectrogram_of_its_own_extractor(tiny_model):
    encoder = SpeechEncoder.load(str(tiny_model("whisper")))
    wave = np.random.default_rng(0).normal(0, 0.05, 8000).astype(np.float32)
    options = {"sampling_rate": 16_000, "padding": "longest", "return_tensors": "pt"}
    theirs = encoder.network.extractor(wave, **options).input_features
    np.testing.assert_allclose(
        encoder._whisper_mels(torch.tensor(wave)[None]), theirs.mT, atol=1e-5
    )
