"""A voice converter as `lockstep serve` offers it."""

import io
from base64 import b64decode, b64encode
from collections.abc import Sequence
from functools import partial
from itertools import chain

from common.audio.files import decode_audio
from common.audio.playing import playable
from common.core.errors import WrongInput
from common.data.files.listing import File
from common.data.service import Answer, Card, Field, Medium, Uploads, decoded
from common.methods.vae.conversion.converter import Voice, target_pieces
from common.methods.vae.predictor import VoicePredictor


class VoiceService:
    about = "Says one recording's words in another voice. Use only voices whose owners agree."
    fields = (
        Field("file", "The source, whose words are said", is_sound=True),
        Field("target", "The target voice", is_sound=True),
    )

    def __init__(self, predictor: VoicePredictor) -> None:
        self.predictor = predictor

    def read(self, uploads: Uploads) -> list[tuple[str, bytes, Voice]]:
        sources, targets = _sources_and_targets(uploads)
        converter = self.predictor.converter
        recordings = [
            decoded(file, lambda content: list(target_pieces(content))) for file in targets
        ]
        voice = converter.prepare(chain.from_iterable(recordings))
        for file in sources:
            decoded(file, partial(decode_audio, sample_rate=converter.rate))
        return [(file.name, file.read(), voice) for file in sources]

    def answer(self, examples: Sequence[tuple[str, bytes, Voice]]) -> list[Answer]:
        answers = []
        for name, source, voice in examples:
            conversion, file = self.predictor.converter.convert(source, voice), io.BytesIO()
            conversion.write(file)
            wav = b64encode(file.getvalue()).decode()
            answers.append({"name": name, "sample_rate": conversion.rate, "wav": wav})
        return answers

    def show(self, uploads: Uploads) -> list[Card]:
        (sources, targets), cards = _sources_and_targets(uploads), []
        for file, answer in zip(sources, self.answer(self.read(uploads)), strict=True):
            converted = Medium("audio/wav", b64decode(answer["wav"]), "Conversion", "converted.wav")
            media = [converted, playable(file, "Source"), playable(targets[0], "Target voice")]
            cards.append(Card(file.name, f"In the voice of {targets[0].name}", media=media))
        return cards


def _sources_and_targets(uploads: Uploads) -> tuple[Sequence[File], Sequence[File]]:
    if uploads.targets:
        return uploads.files, uploads.targets
    if len(uploads.files) < 2:
        raise WrongInput("The target voice is missing. Send it as `target`, or as a second `file`.")
    return uploads.files[:1], uploads.files[1:]
