"""A captioner as `lockstep serve` offers it."""

from collections.abc import Callable, Sequence

from common.core.samples import Table
from common.data.files.listing import File
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.service import Answer, Answered, Card, Failure, Item, Service, Uploads
from common.encoding.uploads import read_items, shown, upload_fields
from common.methods.captioning.data import Clip
from common.methods.captioning.inference import CaptionPredictor


class CaptionService(Service):
    """Serves a caption for each uploaded sound or picture."""

    def __init__(self, predictor: CaptionPredictor) -> None:
        self.predictor = predictor
        self.modality = modality = predictor.modality
        self.title = f"Describe a {modality.singular} in words"
        self.about = f"It takes {modality.upload_description}."
        self.fields = upload_fields(modality)
        self.answer_fields = {"caption": "The sentence. Silence gets an empty one"}

    def reader(self, uploads: Uploads) -> Callable[[File], Sequence[Item | Failure]]:
        return lambda file: read_items(self.modality, file, ReaderOptions(Reading()), uploads)

    def answer(self, items: Sequence[Item]) -> list[Answer]:
        captions = self.predictor.captions_of([Clip.of(item.value) for item in items])
        return [{"name": i.name, "caption": text} for i, text in zip(items, captions, strict=True)]

    def results(self, answered: Answered) -> dict[str, Table]:
        rows = [(item.name, answer["caption"]) for item, answer in answered]
        return {"captions.csv": Table(("file_name", "caption_predicted"), rows)}

    def cards(self, name: str, answered: Answered) -> list[Card]:
        return [
            Card(
                name,
                answer["caption"] or "Nothing is heard.",
                media=shown(self.modality, item.value),
            )
            for item, answer in answered
        ]
