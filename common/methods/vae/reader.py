"""The parts that the speech settings describe: the features, the reader and the segments."""

import numpy as np

from common.audio.spectrogram import LogMel
from common.data.reading import Reading
from common.methods.vae.data.adain_features import read_index
from common.methods.vae.data.speech import Speech, SpeechReader
from common.methods.vae.settings import SpeechSettings


def make_features(config: SpeechSettings) -> LogMel:
    return LogMel(
        sample_rate=config.sample_rate,
        mels=config.mels,
        fft_size=config.fft_size,
        hop_size=config.hop_size,
        window_size=config.window_size,
        min_hertz=config.min_hertz,
        max_hertz=config.max_hertz,
    )


def make_speech_reader(config: SpeechSettings, reading: Reading) -> SpeechReader:
    features = make_features(config)
    return SpeechReader(
        features, reading, config.speaker_column or config.label_column, config.words_column
    )


def indexed_segments(
    config: SpeechSettings, train: Speech, val: Speech | None
) -> np.ndarray | None:
    """Return the segments of `--index` that lie in the training recordings, or None without it."""
    if not config.index:
        return None
    lengths = {recording.name: recording.length for recording in (*(val or ()), *train)}
    return read_index(config.index, lengths, [recording.name for recording in train])
