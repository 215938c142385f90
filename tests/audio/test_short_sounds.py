"""Whisper hears a short sound as its makers pad it, whatever else is in the batch."""

import numpy as np
import pytest
import torch
import transformers as hf

from common.audio.encoders import HubAudioEncoder
from common.core.samples import Sound
from common.models.masked import pad_batch


@pytest.fixture
def whisper(tiny_model):
    return HubAudioEncoder.load(str(tiny_model("whisper"))).padded_to(2).eval()


def word(seconds):
    time = np.arange(int(16_000 * seconds)) / 16_000
    return (0.3 * np.sin(2000 * time) * np.hanning(len(time)) ** 2).astype(np.float32)


def batch_of(spectrograms):
    batch = pad_batch(spectrograms)
    return {"mask": torch.ones(batch["values"].shape[:2], dtype=torch.bool)} | batch


def mels(whisper, wave):
    return whisper.spectrogram(Sound(wave, 16_000).render())


@torch.no_grad()
def test_a_short_sound_has_the_features_of_whispers_own_padded_window(whisper, tiny_model):
    extractor = hf.AutoFeatureExtractor.from_pretrained(tiny_model("whisper"))
    padded = extractor(word(0.4), sampling_rate=16_000, return_tensors="pt")["input_features"]
    theirs = hf.AutoModel.from_pretrained(tiny_model("whisper")).encoder(padded).last_hidden_state
    batch = batch_of([mels(whisper, word(0.4))])
    ours, _ = whisper(**batch)
    bare, _ = whisper.padded_to(0)(**batch)
    assert ours.shape[1] == 20
    assert (ours - theirs[:, :20]).abs().max() < 0.1 * (bare - theirs[:, :20]).abs().max()


@torch.no_grad()
def test_a_longer_neighbour_changes_nothing(whisper):
    whisper.padded_to(1)
    short = mels(whisper, word(0.31))
    alone, _ = whisper(**batch_of([short]))
    together, real = whisper(**batch_of([short, mels(whisper, word(1.7))]))
    assert torch.allclose(together[0][real[0]], alone[0], atol=1e-5)
