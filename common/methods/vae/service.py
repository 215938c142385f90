"""A voice converter as `lockstep serve` offers it."""

import io
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

import numpy as np

from common.audio.playing import playable
from common.core.errors import UserError, WrongInput, first_few
from common.data.files.listing import File
from common.data.service import (
    MAX_SHOWN,
    Answer,
    Answered,
    Card,
    Field,
    Item,
    Medium,
    Service,
    Source,
    Uploads,
    decoded,
)
from common.methods.vae.conversion.converter import (
    Voice,
    decode_voice,
    is_voice,
    resampled,
    target_pieces,
)
from common.methods.vae.conversion.pitch import PitchControl
from common.methods.vae.inference import VoicePredictor
from common.models.prediction import stop_if_abandoned


@dataclass(frozen=True)
class Target:
    """How a request's sources are to sound."""

    voice: Voice
    control: PitchControl
    used: Sequence[File]
    problems: Sequence[str]
    """Why each other file of the target is not used."""


class VoiceService(Service):
    """Serves each uploaded source in a target's voice."""

    title = "Say a recording's words in another voice"
    about = (
        "It takes recordings of speech, and for the target a prepared .voice file too. Use only "
        "voices whose owners agree."
    )
    fields = (
        Field("file", "The source, whose words are said", is_sound=True),
        Field("target", "The target voice", is_sound=True),
        Field("pitch_shift", "Shift the pitch, in semitones", "number"),
        Field("keep_melody", "Keep the melody, as for a song", "switch"),
    )
    answer_fields = {  # noqa: RUF012
        "wav": "The conversion, in base64",
        "sample_rate": "That of the source",
        "targets": "The names of the files that the voice is made of",
        "unused_targets": "Why each other one is not used",
    }

    def __init__(self, predictor: VoicePredictor) -> None:
        self.converter = predictor.converter

    def sources(self, uploads: Uploads) -> list[Source]:
        files = uploads.get("file", [])
        return files if uploads.get("target") else files[:1]

    def reader(self, uploads: Uploads) -> Callable[[File], Sequence[Item]]:
        control = PitchControl(uploads.get("pitch_shift", 0), uploads.get("keep_melody", False))
        if not (files := uploads.get("target") or uploads.get("file")[1:]):
            raise WrongInput(
                "The target voice is missing. Send it as `target`, or as a second `file`."
            )
        target = self._target(files, control)

        def read(file: File) -> list[Item]:
            self._sounding(file)
            return [Item(file.name, file.name, (file, target), uploads, is_slow=True)]

        return read

    def _sounding(self, file: File) -> list[tuple[np.ndarray, int]]:
        """Decode a recording, and refuse a silent one."""
        converter = self.converter
        pieces = decoded(file, lambda content: list(target_pieces(content)))
        waves = (resampled(wave, rate, converter.rate) for wave, rate in pieces)
        if not any(len(converter.in_band.sounding(wave)) for wave in waves):
            raise WrongInput(f"{file.name} is silent.")
        return pieces

    def _target(self, files: Sequence[File], control: PitchControl) -> Target:
        if prepared := next((file for file in files if is_voice(file.content())), None):
            voice = decode_voice(prepared.content(), prepared.name, self.converter.model)
            others = (file.name for file in files if file is not prepared)
            problems = [
                f"{name} is beside a prepared voice, which is used alone." for name in others
            ]
            return Target(voice, control, [prepared], problems)
        used = []
        recordings = []
        problems = []
        for file in files:
            try:
                recordings.append(self._sounding(file))
                used.append(file)
            except UserError as error:
                problems.append(str(error))
        if not used:
            raise WrongInput(f"{first_few(problems, 3)} Give a recording of the target's speaker.")
        voice = self.converter.prepare(chain.from_iterable(recordings))
        return Target(voice, control, used, problems)

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        return [self._converted(*item.value) for item in items]

    def _converted(self, source: File, target: Target) -> Answer:
        conversion = self.converter.convert(source.content(), target.voice, target.control)

        def while_wanted() -> Iterator[np.ndarray]:
            for block in conversion.blocks:
                yield block
                stop_if_abandoned()

        conversion._replace(blocks=while_wanted()).write(file := io.BytesIO())
        return {
            "name": source.name,
            "sample_rate": conversion.rate,
            "wav": b64encode(file.getvalue()).decode(),
            "targets": [used.name for used in target.used],
            "unused_targets": list(target.problems),
        }

    def cards(self, name: str, answered: Answered) -> list[Card]:
        ((item, answer),) = answered
        source, target = item.value
        download = f"{PurePosixPath(name).stem}-as-{PurePosixPath(target.used[0].name).stem}.wav"
        recordings = (file for file in target.used[:MAX_SHOWN] if not is_voice(file.content()))
        media = [
            Medium("audio/wav", b64decode(answer["wav"]), "Conversion", download),
            playable(source, "Source"),
            *(playable(file, f"Target: {file.name}") for file in recordings),
        ]
        warning = f"Not used: {' '.join(target.problems)}" if target.problems else ""
        return [
            Card(name, f"In the voice of {first_few(answer['targets'], 3)}", warning, media=media)
        ]
