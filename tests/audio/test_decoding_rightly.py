"""No sound is lost on the way in: at block ends, between channels, above the band, or by length."""

import io
import struct

import numpy as np
import pytest
import soundfile
import torch
from harness import CLASSIFIER, read, train

from common import load_predictor
from common.audio import encoders, files
from common.audio import encoders as small_encoder
from common.audio.energy import needed_slow_down
from common.audio.files import decode_audio
from common.audio.spectrogram import EVERYDAY_SOUND, log_mels
from common.data.files.listing import File, Unreadable


def tone(hertz, rate, seconds=0.5, seed=0):
    time = np.arange(int(seconds * rate)) / rate
    noise = np.random.default_rng(seed).normal(0, 0.003, len(time))
    return 0.3 * np.sin(2 * np.pi * hertz * time) + noise


def encoded(wave, rate, kind="WAV"):
    soundfile.write(file := io.BytesIO(), wave, rate, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("rate", [22_050, 24_000, 48_000])
def test_an_mp3_in_blocks_is_the_mp3_at_once(rate, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_FRAMES", 5000)
    content = encoded(tone(440, rate, 4), rate, "MP3")
    whole, _ = soundfile.read(io.BytesIO(content), dtype="float32")
    np.testing.assert_allclose(decode_audio(content, rate), whole, atol=1e-4)


@pytest.mark.parametrize("sign", [1, -1])
def test_channels_do_not_cancel(sign):
    wave = tone(440, 16_000)
    found = decode_audio(encoded(np.stack([wave, sign * wave], 1), 16_000), 16_000)
    np.testing.assert_allclose(found, wave, atol=1e-4)


def test_m4a():
    av = pytest.importorskip("av")
    wave = tone(440, 16_000, 2).astype(np.float32)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("aac", 16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert np.corrcoef(decode_audio(file.getvalue(), 16_000)[: len(wave)], wave)[0, 1] > 0.99
    with pytest.raises(Unreadable, match="damaged"):
        decode_audio(file.getvalue()[:200], 16_000)


def test_ordinary_sounds_and_hiss_are_not_slowed():
    hiss = np.random.default_rng(0).normal(0, 0.1, 48_000)
    for wave in hiss, tone(300, 96_000):
        content = encoded(wave, 96_000)
        assert needed_slow_down([File("a.wav", "a.wav", "", lambda own=content: own)]) == 1


def test_ultrasonic_calls_are_told_apart(tmp_path, run):
    for at in range(12):
        (folder := tmp_path / "data" / "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        wave = tone((25_000, 45_000)[at % 2] + 99 * at, 256_000, 0.05, at)
        soundfile.write(folder / f"{at}.wav", wave, 256_000)
    flags = "--preset small --width 8 --steps 40 --batch-size 8 --data", tmp_path / "data"
    assert read(train(CLASSIFIER, run, *flags), "model/model.json")["assets"]["slow_down"] == 6
    calls = [(tone(hertz, 192_000, 0.05, 99), 192_000) for hertz in (25_500, 45_500)]
    assert load_predictor(run).predict(calls) == ["a", "b"]


def test_a_long_recording_in_parts_is_the_recording_at_once(tiny_model, monkeypatch):
    wave = tone(440, 16_000, 12) * np.linspace(0, 1, 192_000) ** 9
    content, whisper = (
        encoded(wave, 16_000),
        encoders.HubAudioEncoder.load(str(tiny_model("whisper"))),
    )
    pooled, small = (
        encoders.PooledAudioEncoder(whisper).eval(),
        small_encoder.SoundEncoder(64, 8).eval(),
    )

    @torch.no_grad()
    def everything():
        theirs, ours = (
            torch.from_numpy(mels).float()[None]
            for mels in (whisper.spectrogram(content), log_mels(EVERYDAY_SOUND, content))
        )
        long = theirs.repeat(1, 1 + 5 * whisper.window_frames // theirs.shape[1], 1)
        return theirs, ours, small(ours), pooled(long), pooled.groups(long)

    monkeypatch.setattr(encoders, "WINDOW_BATCH_SIZE", 10**6)
    at_once = everything()
    for owner, name, value in (
        (files, "FRAME_BATCH_SIZE", 100),
        (encoders, "FRAME_BATCH_SIZE", 100),
        (encoders, "WINDOW_BATCH_SIZE", 2),
        (small_encoder, "PART", 160),
    ):
        monkeypatch.setattr(owner, name, value)
    torch.testing.assert_close(everything(), at_once, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("riff", "data"), [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (4036, 4000)])
def test_a_wav_whose_header_was_never_closed_holds_its_samples(riff, data):
    file = io.BytesIO()
    soundfile.write(file, np.sin(np.arange(48_000) / 9) / 2, 16_000, "PCM_16", format="WAV")
    whole = file.getvalue()
    unclosed = whole[:4] + struct.pack("<I", riff) + whole[8:40] + struct.pack("<I", data)
    assert np.array_equal(decode_audio(unclosed + whole[44:], 16_000), decode_audio(whole, 16_000))


def test_a_tag_after_the_samples_is_no_sound():
    file = io.BytesIO()
    soundfile.write(file, np.ones(1000) / 2, 16_000, "PCM_16", format="WAV")
    assert len(decode_audio(file.getvalue() + b"ID3\x03" + bytes(100_000), 16_000)) == 1000
