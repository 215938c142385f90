"""The parts of voice conversion, each against something independent."""

import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct
from torch.nn import functional as F

from common.audio.spectrogram import SILENCE, LogMel
from common.audio.speech.mel_pitch import PitchTracker
from common.audio.speech.pitch_steps import median_pitch, pitch_histogram, to_hertz
from common.audio.speech.vocoders import load_vocoder
from common.core.evaluation import Evaluator
from common.data.reading import Reading
from common.methods.vae.conversion.converter import Converter, in_chunks
from common.methods.vae.conversion.levels import Timbre, match_timbre
from common.methods.vae.data.demo import VOICES, speak
from common.methods.vae.data.speech import Recording, Speech, SpeechReader, load_speech
from common.methods.vae.evaluation.classifiers import conversion_metrics
from common.methods.vae.layers import TimeConv, instance_norm
from common.methods.vae.losses import gaussian_kl, global_variance_l1, masked_l1, pitch_l1
from common.methods.vae.mel_model import Adversary, ConvBank, FeatureSpace, Shape
from common.methods.vae.mel_segments import Segments, disguise, widened
from common.models.network import as_network

PAPER_FEATURES = LogMel(24000, 512, 2048, 300, 1200, 0, 12000)


def say(voice):
    return speak(VOICES[voice], "aiuoe", np.random.default_rng(0))


@pytest.mark.parametrize("repeats", [1, 90])
def test_features_are_those_of_transformers_speecht5_extractor(repeats):
    from transformers import SpeechT5FeatureExtractor

    wave = np.tile(say("alto"), repeats)  # the longer one spans two blocks of our STFT
    theirs = SpeechT5FeatureExtractor()(audio_target=wave, sampling_rate=16000)["input_values"][0]
    np.testing.assert_allclose(LogMel()(wave), theirs, atol=1e-3)


@pytest.mark.parametrize("voice", VOICES)
def test_pitch_is_read_off_the_spectrogram(voice):
    pitch, voiced = PitchTracker(LogMel())(torch.from_numpy(LogMel()(say(voice))))
    hertz = to_hertz(pitch)
    assert voiced.mean() > 0.7
    assert hertz[voiced > 0.5].median().item() == pytest.approx(VOICES[voice].pitch_hertz, rel=0.06)


def test_median_pitches_differ_by_the_interval_between_voices_and_silence_has_none():
    waves = say("baritone"), say("soprano"), np.zeros(9000)
    track = as_network(PitchTracker(LogMel()))
    low, high, silent = (pitch_histogram(*track(LogMel()(wave)[None])) for wave in waves)
    assert median_pitch(high) - median_pitch(low) == pytest.approx(48 * math.log2(235 / 115), abs=2)
    assert median_pitch(silent) is None


def test_timbre_is_matched_for_long_speech_and_only_sharpened_for_a_word():
    own, target = np.random.default_rng(0).normal(0, 0.1, (2, 500, 80))
    target = 1.3 * target + np.linspace(0.5, -0.5, 80)
    halves = Timbre(Timbre.of(target[:200]).moments + Timbre.of(target[200:]).moments)
    ours, theirs = (
        dct(x, norm="ortho")[:, 1:24] for x in (match_timbre(own, halves, 62.5), target)
    )
    np.testing.assert_allclose(
        [ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], atol=1e-9
    )
    for source, timbre in ((own[:30], halves), (own, Timbre.of(target[:30]))):
        after, before = (dct(x)[:, 1:24] for x in (match_timbre(source, timbre, 62.5), source))
        np.testing.assert_allclose(after.mean(0), before.mean(0), atol=1e-9)
        np.testing.assert_allclose(after.std(0), 1.2 * before.std(0))


@pytest.mark.parametrize("features", [LogMel(), PAPER_FEATURES])
def test_griffin_lim_gives_a_periodic_sound_with_the_same_spectrogram(features):
    mels = features(say("baritone"))
    wave = load_vocoder("griffin-lim", features)(mels)
    assert len(wave) == len(mels) * features.hop_size
    assert np.linalg.norm(10 ** features(wave)[:-1] - 10**mels) < 0.25 * np.linalg.norm(10**mels)
    assert np.median(np.abs(features(wave)[:-1] - mels)) < 0.1  # 2 dB
    middle = np.diff(wave[4000:5000])
    assert max(np.corrcoef(middle[lag:], middle[:-lag])[0, 1] for lag in range(120, 160)) > 0.6


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (2, 1), (4, 2), (5, 1), (5, 2)])
@pytest.mark.parametrize("convolves_on_cpu", [False, True])
def test_the_channels_last_convolution_is_conv1d(kernel, stride, convolves_on_cpu):
    conv, x = TimeConv(3, 4, kernel, stride), torch.randn(2, 10, 3)
    conv.convolves_on_cpu = convolves_on_cpu
    padded = F.pad(x.mT, (kernel // 2, (kernel - 1) // 2))
    torch.testing.assert_close(conv(x), F.conv1d(padded, conv.weight.mT, conv.bias, stride).mT)


@pytest.mark.parametrize("frames", [1, 8, 11])
def test_winograds_method_gives_the_same_outputs_and_gradients(frames):
    bank = ConvBank(3, Shape(4, 4, 9, 5, (1,), "silu"), bias=True).double()
    x = torch.randn(2, frames, 3, dtype=torch.float64, requires_grad=True)

    def results():
        outputs = [bank(x), *(conv(x) for conv in bank.bank)]
        loss = sum(own.square().sum() for own in outputs)
        return [*outputs, *torch.autograd.grad(loss, [x, *bank.parameters()])]

    direct = results()
    for conv in bank.bank[2:]:
        conv.suits_winograd = True
    torch.testing.assert_close(results(), direct)


def test_instance_norm_is_torchs():
    x = torch.randn(2, 10, 3) * 4 + 1
    torch.testing.assert_close(instance_norm(x), F.instance_norm(x.mT).mT)


def test_losses_follow_their_formulas_and_ignore_padding():
    def size(x):
        return abs(x) - 0.01 if abs(x) > 0.02 else x * x / 0.04

    def spread(values):
        return statistics.mean(size(value - statistics.mean(values)) for value in values)

    output, target = 0.1 * torch.randn(2, 2, 6, 3, dtype=torch.float64)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 0, 0]], dtype=torch.float64)
    for row, frames in enumerate((slice(6), slice(1, 4))):
        channels = list(
            zip(output[row, frames].T.tolist(), target[row, frames].T.tolist(), strict=True)
        )
        errors = [
            size(a - b) for ours, theirs in channels for a, b in zip(ours, theirs, strict=True)
        ]
        gaps = [size(spread(ours) - spread(theirs)) for ours, theirs in channels]
        assert masked_l1(output, target, mask)[row] == pytest.approx(statistics.mean(errors))
        assert global_variance_l1(output, target, mask)[row] == pytest.approx(statistics.mean(gaps))
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(output, (target / 2).exp()), normal(0, 1))
    torch.testing.assert_close(gaussian_kl(output, target), expected.mean((1, 2)))


def test_the_pitch_loss_counts_voiced_frames_only():
    pitch, voiced = torch.tensor([[1.0, 2, 9]]), torch.tensor([[1.0, 1, 0]])
    assert pitch_l1(torch.tensor([[0.5]]), pitch, voiced) == pytest.approx((0.49 + 1.49) / 3)


def test_the_adversarys_gradient_is_reversed_into_the_code():
    adversary, code = Adversary(4), torch.randn(2, 3, 4, requires_grad=True)
    speakers = torch.tensor([1, 300])
    plain = F.cross_entropy(
        adversary.layers(code).mT, torch.tensor([[1] * 3, [300 % Adversary.CLASSES] * 3])
    )
    ours = adversary(code, speakers, torch.ones(2, 6), 0.5).mean()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, code)[0], -0.5 * torch.autograd.grad(plain, code)[0]
    )


@pytest.mark.parametrize("cepstra", [0, 20])
def test_the_feature_space_is_centred_of_unit_power_and_invertible(cepstra):
    mels, space = LogMel()(say("bass")), FeatureSpace(80, cepstra)
    space.fit([mels[:20], mels[20:]])
    features = space(torch.from_numpy(mels))
    assert features.mean(0).abs().max() < 1e-4
    assert features.square().mean() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(space.to_mels(features), mels, atol=1e-4)


def numbered(speakers, lengths):
    """Recordings whose frames hold their recording's number and their own."""
    arrays = [np.stack([np.full(n, i), np.arange(n)], axis=1) for i, n in enumerate(lengths)]
    return Speech(Recording(str(i), speaker, "", arrays, i) for i, speaker in enumerate(speakers))


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", ""]), st.integers(1, 70)), min_size=1, max_size=6)
)
def test_segments_use_every_clip_and_take_the_reference_from_other_speech(clips):
    speakers, lengths = zip(*clips, strict=True)
    segments = Segments(numbered(speakers, lengths), 16, "other")
    examples = range(len(segments))
    batch = segments.load(examples, [np.random.default_rng(i) for i in examples])
    seen = set()
    for mels, mask, reference in zip(batch["mels"], batch["mask"], batch["reference"], strict=True):
        real = mels[mask > 0]
        own, other = int(real[0, 0]), int(reference[0, 0])
        seen.add(own)
        assert len(real) == min(16, lengths[own])
        assert (real[:, 1].diff() == 1).all()
        assert (mels[mask == 0] == SILENCE).all()
        if speakers[own] and speakers.count(speakers[own]) > 1:
            assert own != other
            assert speakers[own] == speakers[other]
        else:
            assert own == other
            assert lengths[own] < 24 or not set(real[:, 1].tolist()) & set(reference[:, 1].tolist())
    assert seen == set(range(len(clips)))


def test_the_papers_reference_is_the_segment_itself():
    segments = Segments(numbered("aa", [40, 40]), 16, "same")
    batch = widened(segments.load([3], [np.random.default_rng(0)]))
    assert torch.equal(batch["reference"], batch["mels"])


def test_disguise_moves_a_peak_and_leaves_silence_silent():
    mels = torch.full((1, 2, 80), SILENCE)
    mels[0, 0, 40] = 0
    changed = disguise(mels, torch.tensor([[1.0, 1, 0, 0, 0, 0, 0, 0]]), 1)
    assert changed[0, 0].argmax() == 37
    torch.testing.assert_close(changed[0, 1], mels[0, 1])
    torch.testing.assert_close(disguise(mels, torch.zeros(1, 8), 1), mels, atol=1e-4, rtol=0)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=8))
def test_chunks_join_to_the_whole_and_never_exceed_their_size(lengths):
    wave = np.arange(sum(lengths), dtype=np.float32)
    sizes = []
    blocks = np.split(wave, np.cumsum(lengths)[:-1])
    parts = in_chunks(lambda chunk: sizes.append(len(chunk)) or -chunk, blocks, 50, 8)
    np.testing.assert_allclose(np.concatenate(list(parts)), -wave)
    assert max(sizes) <= 50


@pytest.mark.parametrize("gives", ["source", "target"])
def test_the_judge_tells_a_copy_of_the_source_from_a_copy_of_the_target(gives):
    from common import Config

    class Copier:
        features = LogMel()

        vocoder = staticmethod(load_vocoder("griffin-lim", features))

        def voice_of_mels(self, recordings):
            return recordings[0]

        def mels(self, source, voice, control):
            return (source if gives == "source" else voice).astype(np.float32)

        def code(self, mels):
            return mels[:, :30].astype(np.float32) if gives == "source" else np.ones((2, 2))

    speech = load_speech(Config(val_fraction=0), SpeechReader(LogMel(), Reading())).train
    metrics = conversion_metrics(
        Converter(Copier(), ""), Evaluator(torch.device("cpu"), 0), speech, 60
    ).metrics
    kept = ["source_speaker_accuracy", "words_accuracy", "content_speaker_accuracy"]
    high, low = (kept, ["target_speaker_accuracy"])[:: 1 if gives == "source" else -1]
    assert min(metrics[name] for name in [*high, "real_speaker_accuracy"]) > 0.85
    assert max(metrics[name] for name in low) < 0.3
