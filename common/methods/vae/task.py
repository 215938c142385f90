"""The VAE's data as a task takes it: a segment to rebuild, and a reference of its speaker."""

from functools import partial

from torch import nn

from common.core.batches import Examples, TensorDict
from common.core.cache_folder import digest_of
from common.data.reading import training_reading
from common.data.stream.order import stream_order
from common.encoding.freezing import name_in_words
from common.methods.vae.architectures import architecture
from common.methods.vae.data.speech import Speech, load_speech
from common.methods.vae.evaluation.assessment import Losses, assess, judge
from common.methods.vae.settings import ConversionSettings, indexed_segments, make_speech_reader
from common.training.task import Evaluation, Export, TrainingData


class TrainingSet:
    """Holds the groups of a `Task`: `data`, `weights` and `export`."""

    def __init__(self, config: ConversionSettings, model: nn.Module) -> None:
        splits = load_speech(config, make_speech_reader(config, training_reading(config)))
        self.config = config
        self.val = splits.val
        self.test = splits.test
        fingerprint = {
            "training": splits.train.fingerprint(),
            "validation": (splits.val or Speech()).fingerprint(),
        }
        starts = indexed_segments(config, splits.train, splits.val)
        if starts is not None:
            fingerprint["index"] = digest_of(starts.tobytes())
        kind = architecture(config)
        self.segments = segments = kind.segments(model, splits.train, starts)
        self.weights, assets = kind.ready(model, splits.train)
        next_command = "lockstep {recipe} convert {run} --source words.wav --target voice.wav"
        next_command += " --output new.wav"
        if not config.data:
            next_command = "lockstep {recipe} --data YOUR_SPEECH/  # a folder for each speaker"
        self.export = Export(assets=assets, next_command=next_command)
        self.description = "A VAE on log-mels"
        if config.encoder:
            self.description = f"A VAE on frozen {name_in_words(config.encoder)}"
        length = "a pretrained encoder" if config.encoder else "log-mels"
        rate = kind.features.frames_per_second
        self.data = TrainingData(
            train_size=len(segments),
            example_count=len(splits.train),
            load=self.load,
            steps=config.default_steps(length, len(segments)),
            batches=stream_order(segments.streamed, config),
            name_of=segments.name_of,
            preview=lambda examples: segments.preview(examples, config.disguise, rate),
            fingerprint=fingerprint,
            reading=splits.reading,
            prepare=segments.prepare,
        )

    def evaluation(self, losses: Losses) -> Evaluation:
        """Return the evaluation: these losses, and how well conversion works."""
        # The judges are downloads, which a run without pretrained parts needs only for a test.
        is_judged = self.config.encoder or self.test is not None
        return Evaluation(
            evaluate=partial(assess, self.config, losses),
            evaluate_at_end=partial(judge, self.config) if is_judged else None,
            val=self.val,
            test=self.test,
        )

    def load(self, examples: Examples) -> TensorDict:
        """Return a micro-batch of segments, each with a reference of its speaker."""
        return self.segments.load(examples.indices, examples.generators())
