"""The VAE's data as a task takes it: a segment to rebuild, and a reference of its speaker."""

from torch import nn

from common.core.batches import Examples, TensorDict
from common.core.cache_folder import digest_of
from common.data.reading import training_reading
from common.data.stream.order import stream_order
from common.methods.vae.architectures import architecture
from common.methods.vae.data.speech import Speech, load_speech
from common.methods.vae.reader import indexed_segments, make_speech_reader
from common.methods.vae.settings import ConversionSettings
from common.training.task import TrainingData


class TrainingSet:
    def __init__(self, config: ConversionSettings, model: nn.Module) -> None:
        splits = load_speech(config, make_speech_reader(config, training_reading(config)))
        self.val, self.test = splits.val, splits.test
        fingerprint = {
            "training": splits.train.fingerprint(),
            "validation": (splits.val or Speech()).fingerprint(),
        }
        starts = indexed_segments(config, splits.train, splits.val)
        if starts is not None:
            fingerprint["index"] = digest_of(starts.tobytes())
        kind = architecture(config)
        self.segments = segments = kind.segments(model, splits.train, starts)
        weights, self.assets = kind.ready(model, splits.train)
        self.layers, self.frozen = weights.layers, weights.frozen
        rate = kind.features.frames_per_second
        self.data = TrainingData(
            batches=stream_order(segments.streamed, config),
            name_of=segments.name_of,
            preview=lambda examples: segments.preview(examples, config.disguise, rate),
            fingerprint=fingerprint,
            reading=splits.reading,
            prepare=segments.prepare,
        )

    def __len__(self) -> int:
        return len(self.segments)

    def load(self, examples: Examples) -> TensorDict:
        return self.segments.load(examples.indices, examples.generators())
