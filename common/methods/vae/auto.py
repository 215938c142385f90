"""What the voice-conversion recipe's `auto` preset chooses."""

from collections.abc import Collection

import numpy as np

from common.audio.speech.encoders import SpeechEncoder
from common.core.console import flag, quietly
from common.data.reading import training_reading
from common.methods.vae.data.adain_features import is_features
from common.methods.vae.data.speech import find_speech, load_speech
from common.methods.vae.reader import make_features, make_speech_reader
from common.methods.vae.settings import ConversionSettings
from common.models.pretrained import require
from common.settings.config import Choice

OF_THE_SMALL_NETWORK = (
    *("channels", "bank_size", "kernel_size", "subsampling", "activation", "cepstra", "guided"),
    *("reference", "lambda_spread", "lambda_adversary", "index", "init_from", "sample_rate"),
    *("mels", "fft_size", "hop_size", "window_size", "min_hertz", "max_hertz"),
)
SHORTEST_SECONDS = 1.5


def choose(config: ConversionSettings, given: Collection[str]) -> Choice:
    """Listen to the recordings, and pick the rows of the recipe's defaults that suit them."""
    encoder = config.encoder
    if is_features(config.data):
        return Choice.small("the data has features and no sound")
    if config.stream:
        return Choice.small("a speech encoder's features cannot be kept for a stream")
    names = [name for name in ("encoder", *OF_THE_SMALL_NETWORK) if name in given]
    if encoder is None and names:
        return Choice.small(f"{flag(names[0])} is given")
    reader = make_speech_reader(config, training_reading(config))
    for rows in find_speech(config, reader).values():
        reader.decode(rows)
    with quietly():  # `build` will say what the splits hold
        speech = load_speech(config, reader).train
    seconds = np.array([r.length for r in speech]) / make_features(config).frames_per_second
    is_of_words = seconds[seconds < SHORTEST_SECONDS].sum() > seconds.sum() / 2
    if encoder is None and is_of_words:
        return Choice.small("the recordings are single words, and a speech encoder needs sentences")
    usual = config.defaults_for("sentences")["encoder"]
    if encoder is None:
        require(lambda: SpeechEncoder.load(usual))
    steps = config.default_steps("sentences", seconds.sum() / 60)
    settings = {"encoder": encoder or usual, "steps": steps, "eval_every": min(steps // 2, 3000)}
    reason = f"a VAE on the frozen features of {settings['encoder']}, with a source-filter vocoder."
    return Choice(settings, reason)
