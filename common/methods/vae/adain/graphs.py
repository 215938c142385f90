"""AdaIN-VC in the parts that a conversion calls, and that an export writes."""

import torch
from torch import Tensor, nn

from common.methods.vae.adain.model import AdainVC
from common.models.portable import Graph


class Part(nn.Module):
    def __init__(self, model: AdainVC) -> None:
        super().__init__()
        self.model = model


class Content(Part):
    def forward(self, windows: Tensor) -> tuple[Tensor]:
        return (self.model.encode(windows)[0],)


class Speaker(Part):
    def forward(self, windows: Tensor) -> tuple[Tensor]:
        return (self.model.summarise(windows),)


class UsualPitch(Part):
    def forward(self, summary: Tensor) -> tuple[Tensor]:
        return (self.model.usual_pitch(summary),)


class DecoderGraph(Part):
    def forward(
        self,
        code: Tensor,
        summary: Tensor,
        pitch: Tensor | None = None,
        voiced: Tensor | None = None,
    ) -> tuple[Tensor]:
        """Only a guided model takes each frame's pitch and voicing."""
        harmonics = (
            None if pitch is None or voiced is None else self.model.pitch.harmonics(pitch, voiced)
        )
        return (self.model.space.to_mels(self.model.decode(code, summary, harmonics)),)


def parts(model: AdainVC) -> dict[str, nn.Module]:
    found = {"content": Content(model), "speaker": Speaker(model), "model": DecoderGraph(model)}
    return (
        found
        | {"pitch": model.pitch}
        | ({"usual_pitch": UsualPitch(model)} if model.guided else {})
    )


@torch.no_grad()
def graphs(model: AdainVC, speech: Tensor, frames: int) -> list[Graph]:
    """Describe the parts for an export, with samples from the log-mels of some speech."""
    windows = speech.unfold(0, frames, frames // 2).mT
    batches = [windows[:2].contiguous(), windows[2:3].contiguous(), windows[:3].contiguous()]
    decoded = [[model.encode(own)[0].contiguous(), model.summarise(own)] for own in batches]
    names = ["code", "summary"]
    if model.guided:
        names += ["pitch", "voiced"]
        for sample, own in zip(decoded, batches, strict=True):
            sample += model.pitch(own)
    module, batch = parts(model), {0: "batch"}
    of_windows = [[own] for own in batches]
    of_any_length = [[batches[0]], [speech[None]], [speech[None, :1]]]
    found = [
        Graph("content", module["content"], {"windows": batch}, "code", of_windows),
        Graph("speaker", module["speaker"], {"windows": batch}, "summary", of_windows),
        Graph("model", module["model"], dict.fromkeys(names, batch), "mels", decoded),
        Graph(
            "pitch",
            module["pitch"],
            {"mels": batch | {1: "frames"}},
            "pitch",
            of_any_length,
            further_outputs=["voiced"],
        ),
    ]
    if model.guided:
        summaries = [sample[1:2] for sample in decoded]
        found.append(
            Graph("usual_pitch", module["usual_pitch"], {"summary": batch}, "pitch", summaries)
        )
    return found
