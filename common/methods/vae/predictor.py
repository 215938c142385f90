"""A trained voice converter, ready for use."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from common.audio.files import decode_audio
from common.audio.inputs import decode_sound, each_sound
from common.core.errors import WrongInput
from common.methods.vae.architectures import BEST, architecture
from common.methods.vae.settings import ConversionSettings
from common.models.exported import Exported
from common.models.prediction import silently


class VoicePredictor:
    """Says one recording's words in the voice of others."""

    def __init__(self, saved: Exported[ConversionSettings]) -> None:
        converter = architecture(saved.config).converter(saved.model, BEST)
        self.converter, self.model = converter, converter.model
        self.sample_rate = converter.features.sample_rate

    def convert(self, source: Any, target: Any) -> tuple[np.ndarray, int]:
        """Return `(wave, rate)`. Each recording is a path, bytes or `(wave, rate)`.

        `target` may be several recordings of one speaker.
        """
        decode = partial(decode_sound, decode=partial(decode_audio, sample_rate=self.sample_rate))
        with silently():
            waves = (decode(own, at) for at, own in enumerate(each_sound(target), start=1))
            return self.say(decode(source, 0), self.voice_of(waves))

    def voice_of(self, waves: Iterable[np.ndarray]) -> Any:
        references = [mels for mels in map(self.converter.sounding, waves) if len(mels)]
        if not references:
            raise WrongInput("The target is silent. Expected a recording of the speaker.")
        return self.converter.voice(references)

    def say(self, wave: np.ndarray, voice: Any) -> tuple[np.ndarray, int]:
        blocks = self.converter.stream([wave], voice)
        return np.concatenate(list(blocks)).clip(-1, 1), self.sample_rate
