"""A frozen teacher in the key encoder's place (Fang et al. 2021)."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from common.methods.moco.model import QueueModel
from common.methods.moco.settings import ViewSettings
from common.models.pretrained import freeze
from common.vision import auto as vision
from common.vision.adapted import PROJECTED, AdaptedEncoder, Projection
from common.vision.backbones import load_pretrained
from common.vision.encoders import ImageEncoder


class Teacher(nn.Module):
    """Gives the main axes of several of an encoder's layers."""

    def __init__(self, backbone: ImageEncoder) -> None:
        super().__init__()
        self.backbone, self.projection = backbone, Projection(backbone)
        freeze(self)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.projection.of(self.backbone, inputs)


def make_teacher(config: ViewSettings, student: Any) -> Teacher | None:
    """Load `--teacher` at its own size or, as DINOv2 takes any, at about the student's."""
    if not config.teacher:
        return None
    size = None
    if config.teacher in vision.DINOV2:
        size = next((own for own in vision.SIZES if own >= student.framing.size), None)
    return Teacher(load_pretrained(config.teacher, size, flag="--teacher"))


class Distillation(QueueModel):
    def __init__(self, student: AdaptedEncoder, teacher: Teacher, queue_size: int) -> None:
        super().__init__()
        self.encoder, self.key = student, teacher
        self.add_queue(queue_size, PROJECTED)

    def forward(self, query_views: Tensor, key_views: Tensor) -> tuple[Tensor, Tensor]:
        """Return the student's unit queries, and the teacher's unit keys."""
        queries = self.encoder.adapter(self.encoder.projected(query_views))
        return F.normalize(queries), F.normalize(self.key(key_views))

    def momentum_update(self, momentum: float) -> None:
        """Do nothing: a teacher follows no one."""
