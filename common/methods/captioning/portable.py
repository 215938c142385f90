"""A captioner as two graphs, for greedy search."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from common.audio.encoders import HubAudioEncoder
from common.audio.files import decode_audio
from common.audio.graph import SpectrogramLayer
from common.audio.inputs import decode_sound, sample_waves
from common.audio.silence import silent_level
from common.data.reading import Reading
from common.data.sources.rows_by_split import choose_split
from common.methods.captioning.data.clips import sound_batch
from common.methods.captioning.evaluation.metrics import caption_metrics
from common.methods.captioning.model import Captioner
from common.methods.captioning.predictor import CaptionPredictor
from common.methods.captioning.settings import TrainingSettings
from common.models.exported import Exported
from common.models.portable import Graph, Portable, printing_script


class Listener(nn.Module):
    """(batch, samples) -> the prefix that the decoder reads, (batch, places, width)."""

    def __init__(self, front: SpectrogramLayer, model: Captioner) -> None:
        super().__init__()
        self.front, self.model = front, model

    def forward(self, waves: Tensor) -> tuple[Tensor, Tensor]:
        mels = self.front(waves)
        mask = torch.ones_like(mels[..., 0], dtype=torch.bool)
        return self.model.bridge(self.model.encode(mels, mask)[0]), mels.amax((1, 2))


class NextToken(nn.Module):
    """(prefix, tokens so far) -> the probabilities of the next token, (batch, vocabulary)."""

    def __init__(self, model: Captioner) -> None:
        super().__init__()
        self.model = model

    def forward(self, prefix: Tensor, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(prefix[..., 0], dtype=torch.bool)
        return self.model.decode(prefix, mask, tokens, last=1)[:, 0].softmax(1)


def portable(saved: Exported[TrainingSettings], reading: Reading) -> Portable:
    predictor = CaptionPredictor(saved, reading)
    model, reader, writer = predictor.model, predictor.reader, predictor.writer
    pretrained = (part for part in model.encoder.modules() if isinstance(part, HubAudioEncoder))
    front, vocabulary = SpectrogramLayer(next(pretrained, None)), writer.vocabulary
    waves = sample_waves(front.rate)

    def prefix_of(batch: Tensor) -> np.ndarray:
        sounds = [decode_sound((wave, front.rate), 0, model.encoder.spectrogram) for wave in batch]
        return model.bridge(model.encode(*sound_batch(sounds).values())[0]).numpy()

    model.cpu()
    generator, texts = torch.Generator().manual_seed(0), []
    for (batch,), length in zip(waves, (3, 1, 4), strict=False):
        tokens = torch.randint(len(vocabulary), (len(batch), length), generator=generator)
        texts.append([torch.from_numpy(prefix_of(batch)), tokens])
    free = {"prefix": {0: "batch", 1: "places"}, "tokens": {0: "batch", 1: "length"}}
    graphs = [
        Graph(
            "model",
            Listener(front, model),
            {"waves": {0: "batch", 1: "samples"}},
            "prefix",
            waves,
            prefix_of,
            further_outputs=["loudest"],
        ),
        Graph("decoder", NextToken(model), free, "probabilities", texts),
    ]
    about = front.about | {
        "most_frames": writer.most_frames,
        "silence": silent_level(model.encoder.spectrogram),
        **vocabulary.assets,
        "start": vocabulary.start,
        "end": vocabulary.end,
        "suppressed": list(vocabulary.suppressed_tokens),
        "max_tokens": writer.search.max_tokens,
        "no_repeat": writer.search.no_repeat,
    }

    def score(script: ModuleType, data: str) -> dict[str, float]:
        clips = reader.captioned(choose_split(reader.find(data), "test", data), data)
        waves = (decode_audio(clip.file.content(), front.rate) for clip in clips)
        outputs = (script.outputs_for(script.parts_of(wave)) for wave in waves)
        found = [script.describe_caption(*own)["caption"] for own in outputs]
        metrics = caption_metrics(found, [clip.captions for clip in clips])
        return {name: metrics[name] for name in ("cider_d", "rouge_l")}

    packages = ["tokenizers"] if "tokenizer" in about else []
    script = printing_script("read_sound", "describe_caption", *packages)
    return Portable(graphs, script, about, score, [front.basis, front.filters])
