"""The source-filter vocoder, on signals whose pitch and spectrum are known."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter, welch

from common.audio.speech.f0 import RATE, track_f0
from common.audio.speech.source_filter import analyse, band_hertz, synthesise
from common.methods.vae.conversion.envelopes import MAX_CENTRES, Kernel, Regression
from common.methods.vae.conversion.levels import as_loud_as, without_clipping
from common.methods.vae.conversion.pitch import BINS, transposed
from common.methods.vae.conversion.utterance import without_long_pauses
from common.methods.vae.envelope_model import LearnedKernel
from common.methods.vae.envelope_segments import warp

NOISE = np.random.default_rng(0).standard_normal(10 * RATE).astype(np.float32)


def resonant(source, hertz):
    wave = lfilter([1], [1, -2 * 0.97 * np.cos(2 * np.pi * hertz / RATE), 0.97**2], source)
    return (0.05 * wave / wave.std()).astype(np.float32)


def vowel(pitches, formant=700):
    phase = 2 * np.pi * np.cumsum(pitches) / RATE
    return resonant(sum(np.cos(k * phase) * (k * pitches < 7000) for k in range(1, 100)), formant)


@pytest.mark.parametrize(("low", "high"), [(70, 95), (120, 180), (250, 400)])
def test_a_gliding_pitch_is_followed_through_hum_and_the_pauses_are_unvoiced(low, high):
    pitches = np.geomspace(low, high, RATE)
    wave = np.pad(vowel(pitches), RATE // 2) + 0.001 * NOISE[: 2 * RATE]
    hertz, voiced = track_f0(wave + 0.003 * np.sin(2 * np.pi * 120 * np.arange(2 * RATE) / RATE))
    np.testing.assert_allclose(hertz[55:145], pitches[800:-800:160], rtol=0.02)
    assert voiced[55:145].all() and voiced[:40].mean() < 0.2


@pytest.mark.parametrize("kind", ["vowel", "whisper"])
def test_resynthesis_keeps_the_spectrum_and_the_voicing(kind):
    wave = vowel(np.geomspace(110, 170, RATE)) if kind == "vowel" else resonant(NOISE[:RATE], 3000)
    again = synthesise(analyse(wave), len(wave))
    before, after = (10 * np.log10(welch(own, nperseg=64)[1][1:26]) for own in (wave, again))
    assert len(again) == len(wave) and np.abs(after - before).max() < 2.5
    assert track_f0(again).voiced.mean() == pytest.approx(float(kind == "vowel"), abs=0.1)


def test_a_new_pitch_leaves_the_formant_and_a_warp_moves_it():
    frames = analyse(vowel(np.geomspace(100, 120, RATE), 1000))
    higher = analyse(synthesise(frames._replace(octaves=frames.octaves + 0.5), RATE))
    warped = warp(torch.from_numpy(frames.envelope)[None], torch.tensor([0.2]))[0].numpy()
    np.testing.assert_allclose(higher.octaves[10:-10], frames.octaves[10:-10] + 0.5, atol=0.03)
    peaks = [band_hertz()[envelope.mean(0).argmax()] for envelope in (higher.envelope, warped)]
    assert peaks == pytest.approx([1000, 1000 * np.exp(0.2)], rel=0.05)


@pytest.mark.parametrize("samples", [1, 159, 160, 5000])
def test_any_length_and_silence_go_through(samples):
    for wave in (np.zeros(samples, np.float32), 0.1 * NOISE[:samples]):
        again = synthesise(analyse(wave), samples)
        assert len(again) == samples and np.isfinite(again).all()


def test_long_pauses_of_noise_are_cut_from_a_reference():
    wave = 0.002 * NOISE
    wave[4 * RATE : 5 * RATE] += vowel(np.full(RATE, 130))
    assert 1 <= len(without_long_pauses(wave)) / RATE < 1.7
    assert not len(without_long_pauses(np.zeros(RATE, np.float32)))


def test_the_sources_loudness_is_kept_without_clipping():
    source = np.r_[0.4 * np.sin(np.arange(RATE)), np.zeros(RATE)].astype(np.float32)
    output = without_clipping(as_loud_as(0.01 * NOISE[: 2 * RATE], source), RATE)
    assert output.std() == pytest.approx(source.std(), rel=0.05)
    assert np.abs(output).max() < 1 and np.abs(output[RATE + 200 :]).max() < 1e-6


@pytest.mark.parametrize("frames", [50, MAX_CENTRES + 500])
def test_the_regression_is_scikit_learns_kernel_ridge_on_all_frames(frames):
    from sklearn.kernel_ridge import KernelRidge

    torch.manual_seed(0)
    keys = torch.nn.functional.normalize(torch.randn(frames + 9, 3, dtype=torch.float64))
    kernel, errors = Kernel(), torch.randn(frames, 2, dtype=torch.float64)
    keys, queries = keys[:frames], keys[frames:]
    known, asked = keys.numpy(), queries.numpy()
    theirs = KernelRidge(alpha=kernel.ridge, kernel="precomputed")
    expected = theirs.fit(kernel(known, known), errors).predict(kernel(asked, known))
    ours = Regression.fit(kernel, known, errors.numpy(), 1)
    np.testing.assert_allclose(ours.predict(kernel, asked), expected, atol=1e-3)
    padded = (torch.cat([own, own[:4]])[None] for own in (keys, errors))
    mask = (torch.arange(frames + 4) < frames).double()[None]
    learned = LearnedKernel().requires_grad_(False)
    np.testing.assert_allclose(
        learned.regress(queries[None], *padded, mask)[0], expected, atol=1e-6
    )


def in_range(source, target):
    """The melody `source` in a voice that has the pitches `target`, both in octaves."""
    return transposed(source, *(np.histogram(x, BINS)[0] for x in (source, target))).octaves


def test_a_melody_keeps_its_order_and_takes_a_range_that_is_wider_above_than_below():
    source = np.linspace(6.5, 7.0, 1000)
    target = np.r_[np.linspace(7.6, 7.7, 500), np.linspace(7.7, 8.3, 500)]
    moved = in_range(source, target)
    low, middle, high = np.quantile(moved, [0.03, 0.5, 0.97])
    assert (np.diff(moved) > 0).all()
    assert middle == pytest.approx(7.7, abs=0.02)
    assert high - middle > 3 * (middle - low)


def test_a_monotone_source_stays_monotone():
    moved = in_range(np.linspace(6.99, 7.01, 1000), np.linspace(7.2, 8.2, 1000))
    assert np.ptp(moved) < 0.1


def test_a_second_try_brings_the_envelope_nearer():
    frames = analyse(vowel(np.linspace(110, 160, RATE)))
    heard = (analyse(synthesise(frames, RATE, tries)).envelope for tries in (0, 1, 2))
    none, one, two = (np.abs(own - frames.envelope)[5:-5].mean() for own in heard)
    assert two < one < none


def test_a_song_is_followed_over_two_octaves_and_above_any_speech():
    notes = np.repeat([220.0, 220, 220, 330, 440, 880], RATE // 4)
    hertz, _ = track_f0(vowel(notes), is_song=True)
    np.testing.assert_allclose(hertz[12::25], notes[:: RATE // 4], rtol=0.01)
