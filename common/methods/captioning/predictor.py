"""A trained captioner, ready for use."""

from collections.abc import Sequence
from typing import Any

from common.audio.inputs import decode_sound, each_sound
from common.core.batches import chunks
from common.core.devices import device_of
from common.data.files.listing import File
from common.data.reading import Reading
from common.methods.captioning.build import make_clip_reader, make_writer, vocabulary_of
from common.methods.captioning.data.clips import Clip
from common.methods.captioning.model import Captioner
from common.methods.captioning.settings import TrainingSettings
from common.models.exported import Exported
from common.models.lora import merge_adapters
from common.models.prediction import INPUTS_AT_ONCE, Inference, name_of, silently


class CaptionPredictor:
    """Describes sounds in words."""

    def __init__(
        self, saved: Exported[TrainingSettings], reading: Reading | None = None, **changes: Any
    ) -> None:
        """`changes` are settings of the search or the reader. None keeps the run's own."""
        config = saved.config.model_copy(update={n: v for n, v in changes.items() if v is not None})
        self.model: Captioner = saved.model
        merge_adapters(self.model)
        vocabulary = vocabulary_of(saved.assets)
        self.writer = make_writer(config, vocabulary, self.model.encoder, saved.assets["search"])
        self.reader = make_clip_reader(config, self.model.encoder, reading or Reading())
        self.evaluator = Inference(device_of(self.model))

    def caption(self, inputs: Any) -> list[str]:
        """Return a sentence for each of one sound or many: paths, bytes or `(wave, rate)`."""
        sources, captions = each_sound(inputs), []
        with silently():
            for run in chunks(len(sources), INPUTS_AT_ONCE):
                captions += self.captions_of([self.clip(sources[at], at) for at in run])
        return captions

    def captions_of(self, clips: Sequence[Clip]) -> list[str]:
        return self.writer.captions(self.model, self.evaluator, clips)

    def clip(self, source: Any, number: int) -> Clip:
        name, mels = (
            name_of(source, number),
            decode_sound(source, number, self.model.encoder.spectrogram),
        )
        return Clip(name, (), File(name, name, "", bytes), [mels], 0)
