"""A captioner as `lockstep serve` offers it."""

from collections.abc import Sequence

from common.audio.playing import playable
from common.data.service import Answer, Card, Field, Uploads, decoded
from common.methods.captioning.data.clips import Clip
from common.methods.captioning.predictor import CaptionPredictor


class CaptionService:
    about = "Describes a sound in words."
    fields = (Field("file", "Sounds", is_sound=True),)

    def __init__(self, predictor: CaptionPredictor) -> None:
        self.predictor = predictor

    def read(self, uploads: Uploads) -> list[Clip]:
        spectrogram = self.predictor.model.encoder.spectrogram
        return [Clip(own.name, (), own, [decoded(own, spectrogram)], 0) for own in uploads.files]

    def answer(self, examples: Sequence[Clip]) -> list[Answer]:
        pairs = zip(examples, self.predictor.captions_of(examples), strict=True)
        return [{"name": clip.name, "caption": caption} for clip, caption in pairs]

    def show(self, uploads: Uploads) -> list[Card]:
        pairs = zip(uploads.files, self.answer(self.read(uploads)), strict=True)
        return [
            Card(file.name, answer["caption"] or "Nothing is heard.", media=[playable(file)])
            for file, answer in pairs
        ]
