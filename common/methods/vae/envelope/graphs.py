"""The model on an encoder in the parts that a conversion calls, and that an export writes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from common.audio.speech.source_filter import BANDS
from common.methods.vae.envelope.model import EnvelopeVAE
from common.methods.vae.envelope.utterance import Summary, Utterance, describe, for_encoder
from common.models.portable import Graph


class Content(nn.Module):
    def __init__(self, model: EnvelopeVAE) -> None:
        super().__init__()
        self.model = model

    def forward(self, waves: Tensor, is_speech: Tensor) -> tuple[Tensor]:
        return (self.model.content(self.model.features(waves, is_speech))[0],)


class Decoder(nn.Module):
    def __init__(self, model: EnvelopeVAE) -> None:
        super().__init__()
        self.model = model

    def forward(self, code: Tensor, speech: Tensor, voice: Tensor) -> tuple[Tensor, Tensor]:
        """`speech` is a packed `Utterance`, and `voice` a `Summary`'s parts side by side."""
        summary = Summary(*voice.split([BANDS, BANDS, 1], dim=1))
        return self.model.decode(code, Utterance.unpack(speech), summary)


def parts(model: EnvelopeVAE) -> dict[str, nn.Module]:
    return {"content": Content(model), "model": Decoder(model)}


@torch.no_grad()
def graphs(model: EnvelopeVAE, waves: Sequence[np.ndarray]) -> list[Graph]:
    """Describe the parts for an export, with samples from some speech. Batches are of one."""
    module, heard, decoded = parts(model), [], []
    for wave in waves:
        speech = describe(wave)
        heard.append([torch.tensor(own) for own in for_encoder(wave, speech)])
        given = speech.pack(), np.concatenate(Summary.of(speech))
        decoded.append([*module["content"](*heard[-1]), *(torch.tensor(x)[None] for x in given)])
    listening = {"waves": {1: "samples"}, "is_speech": {1: "steps"}}
    speaking = {"code": {1: "steps"}, "speech": {1: "frames"}, "voice": {}}
    return [
        Graph("content", module["content"], listening, "code", heard),
        Graph("model", module["model"], speaking, "envelope", decoded, further_outputs=["keys"]),
    ]
