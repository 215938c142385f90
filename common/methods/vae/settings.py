"""The settings that say how speech is read. The defaults are SpeechT5's features."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from common.audio.spectrogram import LogMel
from common.core.config import ADJUSTABLE, PATH, ReadingSettings
from common.methods.vae.adain_features import THEIR_FEATURES, contents, is_features


class SpeechSettings(ReadingSettings):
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

    @classmethod
    def implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if not is_features(given.get("data")):
            return {}
        return THEIR_FEATURES | ({} if "mels" in given else {"mels": contents(given["data"])[1]})

    @model_validator(mode="after")
    def _features_exist(self) -> Self:
        if not self.min_hertz < self.max_hertz <= self.sample_rate / 2:
            raise ValueError(
                "--max-hertz must lie above --min-hertz and at most at half of --sample-rate"
            )
        if not 2 * self.hop_size <= self.window_size <= self.fft_size:
            raise ValueError("--window-size must lie between twice --hop-size and --fft-size")
        return self
