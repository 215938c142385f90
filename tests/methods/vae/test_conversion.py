"""What a conversion promises of its sound, with the models that earlier releases stored."""

import io
import shutil
import zipfile

import numpy as np
import pytest
import soundfile
import soxr
from harness import ROOT, VAE, call
from scipy.signal import butter, sosfiltfilt, welch

from common import load_predictor
from common.audio.speech.f0 import RATE, track_f0
from common.methods.vae.conversion.high_band import band_edge
from common.methods.vae.conversion.speaker_statistics import MAX_STEPS, TargetFrames
from common.methods.vae.data.demo import REFERENCE, SOURCE, VOICES, say

ON_ENCODER = ROOT / "tests/format_1_reading_2/finished/encoder_vae"
ON_MELS = ROOT / "tests/format_1/vae"
BASS, ALTO = say(VOICES["bass"], SOURCE), say(VOICES["alto"], REFERENCE)
NOISE = np.random.default_rng(0).standard_normal(400_000).astype(np.float32)


@pytest.fixture(scope="module", params=[ON_ENCODER, ON_MELS], ids=["encoder", "mels"])
def predictor(request):
    return load_predictor(request.param)


@pytest.fixture
def files(tmp_path):
    soundfile.write(tmp_path / "bass.wav", BASS, RATE)
    soundfile.write(tmp_path / "alto.wav", ALTO, RATE)
    return tmp_path


def convert(folder, target, output, *flags, run=ON_ENCODER):
    paths = "--source", folder / "bass.wav", "--target", folder / target, "--output"
    return call(VAE, "convert", run, *paths, folder / output, *flags)


def bright(wave, rate, low, high):
    """The wave at another rate, with a band of noise that rises and falls with it."""
    wave = soxr.resample(wave, RATE, rate)
    band = sosfiltfilt(butter(8, (low, high), "band", fs=rate, output="sos"), NOISE[: len(wave)])
    level = np.sqrt(np.convolve(wave**2, np.ones(480) / 480, "same"))
    return (wave + 0.02 * level * band / band.std()).astype(np.float32), rate


def decibels(wave, rate, low, high):
    hertz, power = welch(wave, rate, nperseg=1024)
    return 10 * np.log10(power[(hertz > low) & (hertz < high)].sum() / power.sum() + 1e-15)


def median_pitch(wave):
    hertz, voiced = track_f0(wave)
    return np.median(hertz[voiced])


def test_the_high_band_is_the_targets(predictor):
    source, target = bright(BASS, 44_100, 15_000, 19_000), bright(ALTO, 48_000, 5000, 12_500)
    wave, rate = predictor.convert(source, (target[0] + 1e-4 * NOISE[: len(target[0])], 48_000))
    assert (len(wave), rate) == (len(source[0]), 44_100)
    wanted = decibels(*target, 9000, 12_000)
    assert decibels(wave, rate, 9000, 12_000) == pytest.approx(wanted, abs=6)


@pytest.mark.parametrize("target_rate", [16_000, 48_000])
def test_a_target_without_a_high_band_leaves_the_source_its_own(target_rate):
    source, target = bright(BASS, 44_100, 5000, 15_000), soxr.resample(ALTO, RATE, target_rate)
    wave, rate = load_predictor(ON_ENCODER).convert(source, (target, target_rate))

    def above_the_top(own):
        return decibels(own, rate, 10_000, 14_000) - decibels(own, rate, 6000, 7200)

    assert above_the_top(wave) == pytest.approx(above_the_top(source[0]), abs=6)


@pytest.mark.parametrize("rate", [8000, 48_000])
def test_another_rate_can_be_asked_for_and_the_file_says_what_it_is(files, rate):
    assert convert(files, "alto.wav", "new.wav", "--sample-rate", rate) == 0
    with soundfile.SoundFile(files / "new.wav") as sound:
        assert sound.samplerate == rate and abs(sound.frames - len(BASS) * rate / RATE) <= 1
        assert "Synthetic" in sound.comment


def test_the_pitch_moves_by_semitones_from_the_targets_or_the_sources(predictor):
    voice = predictor.prepare((ALTO, RATE))
    for keeps, wave in ((False, ALTO), (True, BASS)):
        new, _ = predictor.convert((BASS, RATE), voice, pitch_shift=4, keep_melody=keeps)
        assert median_pitch(new) == pytest.approx(median_pitch(wave) * 2 ** (4 / 12), rel=0.04)


def test_a_song_keeps_every_note():
    notes = np.array([196.0, 262, 330, 392, 523, 784])
    phase = 2 * np.pi * np.cumsum(notes.repeat(RATE // 2)) / RATE
    song = 0.1 * sum(np.sin(k * phase) / k for k in range(1, 9))
    wave, _ = load_predictor(ON_ENCODER).convert((song, RATE), (ALTO, RATE), keep_melody=True)
    hertz = np.fft.rfftfreq(RATE, 1 / RATE)
    for note, sung in zip(notes, wave.reshape(len(notes), -1), strict=True):
        spectrum = np.abs(np.fft.rfft(sung * np.hanning(len(sung)), RATE)) * (hertz < 1.5 * note)
        assert hertz[spectrum.argmax()] == pytest.approx(note, rel=0.006)  # a tenth of a semitone


def test_a_targets_noise_stays_out_of_the_sources_pauses(predictor):
    source = np.r_[BASS, np.zeros(2 * RATE), BASS]
    source += 0.003 * BASS.std() * NOISE[: len(source)]
    target = np.pad(ALTO, RATE // 4)
    target += 0.1 * ALTO.std() * NOISE[-len(target) :]
    wave, _ = predictor.convert((source, RATE), (target, RATE))
    pause = slice(len(BASS) + RATE // 2, len(BASS) + 3 * RATE // 2)
    assert wave[pause].std() < 1.2 * source[pause].std()


def test_odd_recordings_give_speech_of_the_same_length_and_loudness(predictor):
    clipped, beats = (8 * BASS).clip(-1, 1), 0.1 * NOISE[:RATE] * (np.arange(RATE) % 4000 < 800)
    for source, target in [
        (clipped, ALTO),
        (np.c_[BASS, BASS], ALTO),
        (beats, ALTO),
        (BASS, ALTO[RATE : RATE + 6000]),
    ]:
        wave, _ = predictor.convert((source, RATE), (target, RATE))
        assert wave.shape == (len(source),) and np.abs(wave).max() < 1
        assert 0.4 < wave.std() / source.std() < 1.1


def test_what_cannot_be_done_is_refused(predictor):
    source, target, time = (BASS, RATE), (ALTO, RATE), np.arange(4 * RATE) / RATE
    chord = sum(
        np.sin(2 * np.pi * h * k * time) / k for h in (220, 277, 311, 415) for k in (1, 2, 3)
    )
    for attempt, message in [
        (lambda: predictor.convert(source, (0.1 * NOISE[: 4 * RATE], RATE)), "music or noise"),
        (lambda: predictor.convert(source, (0.05 * chord, RATE)), "music or noise"),
        (lambda: predictor.convert(source, (0 * ALTO, RATE)), "is silent"),
        (lambda: predictor.convert(source, target, pitch_shift=float("nan")), "semitones from"),
        (lambda: predictor.convert(source, target, sample_rate=44), "from 8000"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


@pytest.mark.parametrize(("run", "seconds"), [(ON_ENCODER, 9), (ON_MELS, 9), (ON_MELS, 1)])
def test_a_prepared_voice_converts_as_its_recordings_do(files, run, seconds):
    soundfile.write(files / "bass.wav", *bright(BASS, 22_050, 8000, 10_000))
    soundfile.write(files / "alto.wav", *bright(ALTO[: seconds * RATE], 48_000, 8500, 12_500))
    flags = "--target", files / "alto.wav", "--output", files / "alto.voice"
    assert call(VAE, "prepare", run, *flags) == 0
    assert convert(files, "alto.wav", "a.wav", run=run) == 0
    assert convert(files, "alto.voice", "b.wav", run=run) == 0
    assert (files / "a.wav").read_bytes() == (files / "b.wav").read_bytes()
    opened = io.BytesIO((files / "alto.voice").read_bytes())
    wave, _ = load_predictor(run).convert(files / "bass.wav", opened)
    np.testing.assert_allclose(wave, soundfile.read(files / "a.wav")[0], atol=1e-4)


def test_a_stored_voice_opens_and_a_wrong_one_is_refused(files, capsys):
    voice = shutil.copy(ROOT / "tests/voice_format_1/alto.voice", files / "alto.voice")
    assert convert(files, "alto.voice", "new.wav") == 0
    pitch = median_pitch(soundfile.read(files / "new.wav", dtype="float32")[0])
    assert pitch == pytest.approx(median_pitch(ALTO), rel=0.04)

    (files / "cut.voice").write_bytes(voice.read_bytes()[:5000])
    for attempt, message in [
        (lambda: convert(files, "alto.voice", "no.wav", run=ON_MELS), "for another model"),
        (lambda: convert(files, "alto.voice", "no.wav", "--target", voice), "no other --target"),
        (lambda: convert(files, "cut.voice", "no.wav"), "is damaged"),
        (lambda: convert(files, "gone.voice", "no.wav"), "does not exist"),
        (
            lambda: call(VAE, "prepare", ON_MELS, "--target", files, "--output a.wav"),
            "end in .voice",
        ),
    ]:
        assert attempt() == 2 and message in capsys.readouterr().err
    assert not (files / "no.wav").exists()


def test_a_voice_for_the_source_filter_is_refused_with_another_vocoder(files, capsys):
    flags = "--target", files / "alto.wav", "--output", files / "alto.voice"
    assert call(VAE, "prepare", ON_MELS, *flags) == 0
    assert convert(files, "alto.voice", "no.wav", "--vocoder griffin-lim", run=ON_MELS) == 2
    assert "needs the target's recordings" in capsys.readouterr().err
    assert not (files / "no.wav").exists()


@pytest.mark.parametrize("source", [NOISE[:1], np.zeros(9000), np.full(9000, 0.3)])
def test_a_sample_silence_and_an_offset_go_through_at_a_high_rate(predictor, source):
    wave, _ = predictor.convert((0.5 * source, 96_000), bright(ALTO, 48_000, 5000, 12_500))
    assert len(wave) == len(source) and np.abs(wave).max() < 0.1


def test_frames_lend_their_own_detail_and_a_long_target_is_sampled_throughout():
    keys = np.linalg.qr(np.random.default_rng(0).standard_normal((3, 3)))[0].repeat(40, axis=0)
    detail = np.arange(3.0).repeat(40)[:, None]
    found = TargetFrames.of(keys, detail).detail_for(keys[::-1])
    np.testing.assert_allclose(found[40::80, 0], [2, 1, 0], atol=1e-6)

    places = np.linspace(0, 1, 3 * MAX_STEPS)[:, None]
    kept = TargetFrames.of(places, places).keys
    assert len(kept) == MAX_STEPS and kept.min() == 0 and kept.max() > 0.95


@pytest.mark.parametrize("hertz", [440, 880, 1047])
def test_a_high_note_stays_a_note_in_a_deep_voice(predictor, hertz):
    time = np.arange(RATE) / RATE
    note = sum(np.sin(2 * np.pi * k * hertz * time) / k**1.3 for k in range(1, 7500 // hertz))
    song = np.pad(0.2 * note, 3200) + 2e-4 * NOISE[: RATE + 6400]
    deep = ALTO + 20 * sosfiltfilt(butter(2, 300, fs=RATE, output="sos"), ALTO)
    target = (0.5 * deep / np.abs(deep).max()).astype(np.float32), RATE
    wave, _ = predictor.convert((song.astype(np.float32), RATE), target, keep_melody=True)
    assert decibels(wave[6400:16_000], RATE, 0, 0.7 * hertz) < -10


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_a_target_from_a_telephone_leaves_the_source_its_treble(predictor, rate):
    source = bright(BASS, RATE, 4500, 7500)
    telephone = soxr.resample(soxr.resample(ALTO, RATE, 8000), 8000, rate)
    wave, _ = predictor.convert(source, (telephone, rate))
    assert decibels(wave, RATE, 4500, 7500) == pytest.approx(decibels(*source, 4500, 7500), abs=3)
    assert median_pitch(wave) > 1.3 * median_pitch(BASS)


def test_real_speech_has_no_band_edge_until_it_is_resampled(real_data):
    with zipfile.ZipFile(real_data / "librispeech/test.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".flac")][::6]
        waves = [soundfile.read(io.BytesIO(archive.read(n)), dtype="float32")[0] for n in names]
    assert {band_edge(wave, RATE) for wave in waves} == {RATE / 2}
    narrow = [soxr.resample(soxr.resample(wave, RATE, 8000), 8000, RATE) for wave in waves]
    assert all(3000 <= band_edge(wave, RATE) < 4000 for wave in narrow)
