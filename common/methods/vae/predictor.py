"""A trained voice converter, ready for use."""

from functools import partial
from typing import Any

import numpy as np

from common.audio.inputs import decode_sound, each_sound
from common.methods.vae.architectures import open_converter
from common.methods.vae.conversion.converter import Voice, target_pieces
from common.methods.vae.conversion.pitch import PitchControl
from common.methods.vae.conversion.voice_file import decode_voice, is_voice
from common.methods.vae.settings import ConversionSettings
from common.models.exported import Exported
from common.models.prediction import content_of, name_of, silently


class VoicePredictor:
    """Says one recording's words in the voice of others."""

    def __init__(self, saved: Exported[ConversionSettings]) -> None:
        self.converter, self.model = open_converter(saved), saved.model

    def convert(
        self,
        source: Any,
        target: Any,
        *,
        pitch_shift: float = 0,
        keep_melody: bool = False,
        sample_rate: int | None = None,
    ) -> tuple[np.ndarray, int]:
        """Return `(wave, rate)`, by default at the source's rate.

        The source is a path, bytes or `(wave, rate)`. `target` is what `prepare` takes or returns.
        """
        control, voice = PitchControl(pitch_shift, keep_melody), self.prepare(target)
        convert = partial(
            self.converter.convert, voice=voice, control=control, sample_rate=sample_rate
        )
        with silently():
            return decode_sound(source, 0, lambda content: convert(content).whole())

    def prepare(self, target: Any) -> Voice:
        """Analyse one or several recordings of a speaker, or read a .voice file."""
        if isinstance(target, Voice):
            return target
        pieces, recordings = [], each_sound(target)
        for at, own in enumerate(recordings, start=1):
            content = content_of(own)
            if len(recordings) == 1 and content and is_voice(content):
                return decode_voice(content, name_of(own, at), self.converter.model)
            is_spent = hasattr(own, "read")
            pieces += decode_sound(
                content if is_spent else own, at, lambda c: list(target_pieces(c))
            )
        with silently():
            return self.converter.prepare(pieces)
