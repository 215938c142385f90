"""The VAE's settings, the reader that they describe, and what `auto` chooses for them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, PositiveInt, model_validator

from common.audio.spectrogram import LogMel
from common.audio.speech.encoders import SpeechEncoder
from common.core.console import flag, quietly
from common.data.reading import Reading, training_reading
from common.methods.vae.data.adain_features import THEIR_FEATURES, contents, is_features, read_index
from common.methods.vae.data.demo import RATE
from common.methods.vae.data.speech import Speech, SpeechReader, find_speech, load_speech
from common.methods.vae.mel_segments import Reference
from common.models.pretrained import require
from common.settings.config import Choice
from common.settings.defaults import TIMES_LONGER_AT_BEST, EffortSettings, Length
from common.settings.sections import ADJUSTABLE, INHERITED, NEEDS_ALL_FEATURES, PATH

# The settings that say how speech is read. The defaults are SpeechT5's features.

WORD_JUDGE = "facebook/wav2vec2-base-960h"


@dataclass(frozen=True)
class SpeechLength(Length):
    """A default for `--steps` by the minutes of speech, which stand in for the examples."""

    epochs: float = 0
    per_minute: int = 0
    max_quick_steps: int = 0

    def steps(self, examples: float, config: EffortSettings) -> int:
        steps = max(self.min_steps, int(round(self.per_minute * examples, -2)))
        if config.effort == "quick":
            return min(steps, self.max_quick_steps)
        return steps * TIMES_LONGER_AT_BEST if config.effort == "best" else steps

    def __str__(self) -> str:
        return f"{self.per_minute} a minute of speech but at least {self.min_steps:,}"


class SpeechSettings(EffortSettings):
    title = "Speech"

    speaker_column: Annotated[str | None, ADJUSTABLE] = None
    """The column that names the speaker. By default a usual name, else the sub-folder."""
    words_column: Annotated[str | None, ADJUSTABLE] = None
    """The column that labels what a short clip says. Only evaluation reads it."""
    index: Annotated[str | None, PATH, ADJUSTABLE] = None
    """AdaIN-VC's JSON list of [name, start frame]: the segments to train on."""
    sample_rate: int = Field(LogMel.sample_rate, ge=4000, le=192_000)
    """Recordings are resampled to this rate."""
    mels: int = Field(LogMel.mels, ge=8)
    """Mel bands."""
    fft_size: int = Field(LogMel.fft_size, gt=0, multiple_of=2)
    """Samples in one Fourier transform."""
    hop_size: PositiveInt = LogMel.hop_size
    """Samples from one frame to the next."""
    window_size: PositiveInt = LogMel.window_size
    """Samples in the Hann window."""
    min_hertz: float = Field(LogMel.min_hertz, ge=0)
    """The lower edge of the mel bands."""
    max_hertz: float = Field(LogMel.max_hertz, gt=0)
    """The upper edge of the mel bands."""

    def implied(self, given: Collection[str]) -> dict[str, Any]:
        values = super().implied(given)
        if not (self.data and is_features(self.data)):
            return values
        mels = {} if "mels" in given else {"mels": contents(self.data)[1]}
        return THEIR_FEATURES | mels | values

    @model_validator(mode="after")
    def _features_exist(self) -> Self:
        if not self.min_hertz < self.max_hertz <= self.sample_rate / 2:
            raise ValueError(
                "--max-hertz must lie above --min-hertz and at most at half of --sample-rate"
            )
        if not 2 * self.hop_size <= self.window_size <= self.fft_size:
            raise ValueError("--window-size must lie between twice --hop-size and --fft-size")
        return self


Encoder = Annotated[str | None, AfterValidator(lambda name: None if name == "small" else name)]


class ConversionSettings(SpeechSettings):
    title = "Examples and judges"

    segment_frames: PositiveInt = 48
    """The length of a training example. With --encoder a frame is 20 ms."""
    reference: Reference = "other"
    """What the speaker encoder hears: other speech of the speaker, or the paper's same segment."""
    disguise: float = Field(0.9, ge=0, le=5)
    """How strongly the voice is altered before the content encoder hears it."""
    pairs: Annotated[int, ADJUSTABLE] = Field(100, ge=0)
    """Conversions that each evaluation has judged."""
    encoder: Annotated[Encoder, INHERITED] = None
    """A Whisper, wav2vec2, HuBERT or WavLM by Hub id or folder, whose features are the content."""
    word_judge: Annotated[str, ADJUSTABLE] = WORD_JUDGE
    """The recogniser that counts word errors at the end: a CTC model, a Whisper, or `off`."""
    speaker_judge: Annotated[str | None, ADJUSTABLE] = None
    """An x-vector model, or `resemblyzer`, which is the default where it is installed, or `off`."""

    @property
    def mode(self) -> Literal["mels", "envelopes"]:
        """What the decoder writes: log-mels, or with `--encoder` a vocoder's envelopes."""
        return "envelopes" if self.encoder else "mels"

    @property
    def sweep_name(self) -> str:
        return f"{self.recipe}-pretrained" if self.encoder else self.recipe

    @model_validator(mode="after")
    def _encoder_has_sound(self) -> Self:
        if self.encoder and (self.sample_rate != RATE or self.index or is_features(self.data)):
            raise ValueError(f"--encoder needs recordings at --sample-rate {RATE}, and no --index")
        if self.stream and self.encoder:
            raise ValueError(f"--encoder {NEEDS_ALL_FEATURES}")
        return self


# The parts that the speech settings describe: the features, the reader and the segments.


def make_features(config: SpeechSettings) -> LogMel:
    """Return the log-mel spectrogram that the settings describe."""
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
    """Return the reader of recordings that the settings describe."""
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


# What the voice-conversion recipe's `auto` preset chooses.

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
    default_encoder = config.defaults_for("sentences")["encoder"]
    if encoder is None:
        require(lambda: SpeechEncoder.load(default_encoder))
    steps = config.default_steps("sentences", seconds.sum() / 60)
    settings = {
        "encoder": encoder or default_encoder,
        "steps": steps,
        "eval_every": min(steps // 2, 3000),
    }
    reason = f"a VAE on the frozen features of {settings['encoder']}, with a source-filter vocoder."
    return Choice(settings, reason)
