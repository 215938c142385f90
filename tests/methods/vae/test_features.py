"""AdaIN-VC's pickles and their index."""

import json
import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from harness import TINY_VAE, VAE, build, call, train
from scipy.signal import lfilter

from common import UserError
from common.audio.files import decode_audio
from common.audio.spectrogram import LogMel
from common.core.batches import Examples
from common.data.reading import Reading
from common.methods.vae.data import adain_features as features
from common.methods.vae.data.adain_features import load_arrays
from common.methods.vae.data.speech import SpeechReader

THEIRS = LogMel(24_000, 40, 2048, 300, 1200, 0, 12_000)


@pytest.fixture
def waves(recordings):
    files = sorted(recordings.glob("*/*.wav"))
    return {f"{path.parent.name}_{path.name}": decode_audio(path, 24_000) for path in files}


@pytest.fixture
def data(waves, tmp_path):
    """By the formulas of AdaIN-VC's preprocessing."""
    decibels = {n: 20 * THEIRS(lfilter([1, -0.97], [1], wave)) for n, wave in waves.items()}
    scaled = {name: ((levels - 20 + 100) / 100).clip(1e-8, 1) for name, levels in decibels.items()}
    mean, std = (f(np.concatenate(list(scaled.values())), axis=0) for f in (np.mean, np.std))
    (tmp_path / "attr.pkl").write_bytes(pickle.dumps({"mean": mean, "std": std + 1e-3}))
    arrays = {name: (values - mean) / (std + 1e-3) for name, values in scaled.items()}
    (tmp_path / "train.pkl").write_bytes(pickle.dumps(arrays))
    return tmp_path / "train.pkl"


def index(data, pairs):
    (file := data.with_name("samples.json")).write_text(json.dumps(pairs))
    return "--data", data, "--index", file


def test_the_features_are_those_of_the_audio_and_are_unpickled_only_once(data, waves, monkeypatch):
    speech = SpeechReader(THEIRS, Reading()).read(str(data))
    assert [r.speaker for r in speech] == ["alto"] * 4 + ["bass"] * 4 + ["child"] * 4
    for recording in speech:
        clean = THEIRS(waves[recording.name])
        assert np.median(np.abs(recording.values - clean)[clean > -3]) < 0.03
    loaded = []
    monkeypatch.setattr(
        features, "load_arrays", lambda raw, at: loaded.append(at) or load_arrays(raw, at)
    )
    assert SpeechReader(THEIRS, Reading()).read(str(data)).fingerprint() == speech.fingerprint()
    assert loaded == [str(data.with_name("attr.pkl"))]


def test_the_index_gives_the_segments(data, waves):
    names = list(waves)
    task = build(VAE, *index(data, [[names[5], 7], [names[0], 0]]), TINY_VAE, "--val-fraction 0")
    mels = SpeechReader(THEIRS, Reading()).read(str(data))[5].values
    assert task.train_size == 2
    assert np.array_equal(task.load(Examples([0], range(1), 1, 0))["mels"][0], mels[7:23])


def test_it_trains_and_then_converts_audio_without_the_pickle(data, waves, recordings, run):
    train(VAE, run, *index(data, [[name, 3] for name in waves]), TINY_VAE)
    with pytest.raises(UserError, match="the index data differs"):
        train(VAE, run, *index(data, [[name, 4] for name in waves]), TINY_VAE)
    data.unlink()
    files = "--source", recordings / "alto/aus_0.wav", "--target", recordings / "bass"
    assert call(VAE, "convert", run, *files, "--output", run / "new.wav") == 0


@pytest.mark.parametrize(
    ("pairs", "message"),
    [([["alto_aus_0.wav", 9999]], "outside"), ([["x", 0]], "no training utt"), ({"a": 1}, "pairs")],
)
def test_a_wrong_index_is_refused(data, pairs, message):
    with pytest.raises(UserError, match=message):
        build(VAE, *index(data, pairs))


def test_standardised_values_without_their_statistics_are_refused(data):
    data.with_name("attr.pkl").unlink()
    with pytest.raises(UserError, match=r"standardised values.*attr\.pkl beside it"):
        build(VAE, "--data", data)


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_and_layout_gives_the_array(protocol):
    x = np.arange(24.0).reshape(4, 6)
    arrays = OrderedDict(c=x, f=x.T, big=x.astype(">f4"), half=x.astype("e")[::2], none=x[:0])
    loaded = load_arrays(pickle.dumps(arrays, protocol), "a.pkl")
    assert all(np.array_equal(loaded[name], array) for name, array in arrays.items())


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for thing, message in (
        (Folder(), "would call"),
        (np.array([1, "a"], object), "not of numbers"),
    ):
        with pytest.raises(UserError, match=message):
            load_arrays(pickle.dumps({"a": thing}), "a.pkl")
    assert not (tmp_path / "made").exists()
