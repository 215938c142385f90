"""A trained captioner in use: its predictor and its export."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.audio.energy import silent_level
from common.audio.files import decode_audio
from common.core.devices import device_of, use_mixed_precision
from common.data.reader_options import ReaderOptions
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split
from common.methods.captioning.build import make_clip_reader, make_writer, vocabulary_of
from common.methods.captioning.data import Clip
from common.methods.captioning.inputs import inputs_of
from common.methods.captioning.metrics import caption_metrics
from common.methods.captioning.model import Captioner
from common.methods.captioning.settings import TrainingSettings
from common.models.exported import Exported
from common.models.portable import Graph, Portable, printing_script
from common.models.prediction import Inference, silently
from common.models.pretrained import merge_adapters

# A trained captioner, ready for use.


class CaptionPredictor:
    """Describes sounds or pictures in words."""

    def __init__(
        self, saved: Exported[TrainingSettings], reading: Reading | None = None, **changes: Any
    ) -> None:
        """`changes` are settings of the search or the reader. None keeps the run's own."""
        config = saved.config.model_copy(update={n: v for n, v in changes.items() if v is not None})
        self.model: Captioner = saved.model
        merge_adapters(self.model)
        use_mixed_precision(self.model, "encode")
        vocabulary = vocabulary_of(saved.assets)
        self.inputs = inputs_of(saved)
        self.writer = make_writer(config, vocabulary, self.inputs, saved.assets["search"])
        self.reader = make_clip_reader(config, self.inputs, reading or Reading())
        self.modality = self.inputs.modality
        self.evaluator = Inference(device_of(self.model))

    def caption(self, inputs: Any) -> list[str]:
        """Return a caption for each input: a path, bytes, an image or `(wave, rate)`."""
        captions = []
        with silently():
            for examples in self.modality.read_inputs(inputs, ReaderOptions(Reading())):
                captions += self.captions_of(list(map(Clip.of, examples)))
        return captions

    def captions_of(self, clips: Sequence[Clip]) -> list[str]:
        """Return a caption for each clip that is already decoded."""
        return self.writer.captions(self.model, self.evaluator, clips)


# A captioner as two graphs, for greedy search.


class Listener(nn.Module):
    """(batch, samples) -> the prefix that the decoder reads, (batch, places, width)."""

    def __init__(self, front: nn.Module, model: Captioner) -> None:
        super().__init__()
        self.front = front
        self.model = model

    def forward(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        mels = self.front(waves)
        mask = torch.ones_like(mels[..., 0], dtype=torch.bool)
        return self.model.bridge(self.model.encode(mels, mask)[0]), mels.amax((1, 2))


class Viewer(nn.Module):
    """(batch, height, width, 3) -> the prefix that the decoder reads."""

    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        mask = torch.ones_like(pixels[:, 0, 0, :1], dtype=torch.bool)
        return self.model.bridge(self.model.encode(pixels, mask)[0])


class NextToken(nn.Module):
    """(prefix, tokens so far) -> the probabilities of the next token, (batch, vocabulary)."""

    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model = model

    def forward(self, prefix: Tensor, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(prefix[..., 0], dtype=torch.bool)
        return self.model.decode(prefix, mask, tokens, last=1)[:, 0].softmax(1)


def portable(saved: Exported[TrainingSettings], reading: Reading) -> Portable:
    """Describe a trained captioner for `lockstep export`."""
    predictor = CaptionPredictor(saved, reading)
    model = predictor.model
    reader = predictor.reader
    writer = predictor.writer
    modality = predictor.modality
    options = ReaderOptions(reading)
    inputs = modality.graph_input(model, options)
    vocabulary = writer.vocabulary

    def prefix_of(batch: Tensor) -> np.ndarray:
        if not inputs.as_inputs:
            return Viewer(model)(batch).numpy()
        (examples,) = modality.read_inputs(inputs.as_inputs(batch), options)
        sounds = predictor.inputs.batch(list(map(Clip.of, examples)))
        return model.bridge(model.encode(**sounds)[0]).numpy()

    model.cpu()
    generator = torch.Generator().manual_seed(0)
    texts = []
    for (batch,), length in zip(inputs.samples, (3, 1, 4), strict=False):
        tokens = torch.randint(len(vocabulary), (len(batch), length), generator=generator)
        texts.append([torch.from_numpy(prefix_of(batch)), tokens])
    free = {"prefix": {0: "batch", 1: "places"}, "tokens": {0: "batch", 1: "length"}}
    graphs = [
        Graph(
            "model",
            Listener(inputs.front, model) if modality.is_sound else Viewer(model),
            {inputs.name: inputs.free_axes},
            "prefix",
            inputs.samples,
            prefix_of,
            further_outputs=["loudest"] if modality.is_sound else [],
        ),
        Graph("decoder", NextToken(model), free, "probabilities", texts),
    ]
    about = {
        **inputs.about,
        **vocabulary.assets,
        "start": vocabulary.start,
        "end": vocabulary.end,
        "suppressed": list(vocabulary.suppressed_tokens),
        "max_tokens": writer.search.max_tokens,
        "no_repeat": writer.search.no_repeat,
    }
    if modality.is_sound:
        about |= {"most_frames": writer.max_frames, "silence": silent_level(modality.decode)}
    describe = "describe_caption" if modality.is_sound else "describe_picture"

    def parts_of(script: ModuleType, clip: Clip) -> list[np.ndarray]:
        if not modality.is_sound:
            return list(modality.framing.middle(clip.values[None]))
        return script.parts_of(decode_audio(clip.file.content(), about["sample_rate"]))

    def score(script: ModuleType, data: str) -> dict[str, float]:
        clips = reader.captioned(choose_split(reader.find(data), "test", data), data)
        outputs = (script.outputs_for(parts_of(script, clip)) for clip in clips)
        found = [getattr(script, describe)(*output)["caption"] for output in outputs]
        metrics = caption_metrics(found, [clip.captions for clip in clips])
        return {name: metrics[name] for name in ("cider_d", "rouge_l")}

    packages = ["tokenizers"] if "tokenizer" in about else []
    script = printing_script(inputs.reader, describe, *packages)
    return Portable(graphs, script, about, score, inputs.precise)
