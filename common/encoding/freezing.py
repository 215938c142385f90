"""Which weights of a pretrained encoder learn: none, adapters, its last blocks, or all."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from common.core.errors import UserError
from common.models import pretrained
from common.models.pretrained import add_adapters
from common.settings.defaults import MANY_EXAMPLES, EffortSettings
from common.settings.sections import INHERITED, EncoderSettings

Mode = Literal["gradient", "probe", "finetune", "ensemble"]


class FreezingSettings(EncoderSettings, EffortSettings):
    title = "Encoder"

    freeze_backbone: bool = False
    """Train only what follows the backbone. Its BatchNorm statistics stand still too."""
    lora_rank: Annotated[int, INHERITED] = Field(0, ge=0)
    """Freeze a pretrained backbone, and train adapters of this rank. Needs the extra `lora`."""
    tune_blocks: int = Field(0, ge=0)
    """Freeze the backbone but for this many of its last blocks."""
    views: int = Field(0, ge=0, le=64)
    """Augmented views of each example that a linear probe learns from, if there is one."""

    @property
    def mode(self) -> Mode:
        """How the model learns.

        `gradient` trains by gradient alone. `probe` solves a linear map on frozen features.
        `finetune` goes on to train the encoder beneath it. `ensemble` trains a network beside it.
        """
        return "gradient"

    @property
    def max_cpu_micro_batch_size(self) -> int | None:
        batch = self.defaults.get(MANY_EXAMPLES, {}).get("batch_size")
        return batch.smallest if batch and self.mode == "finetune" else None

    @property
    def trains_backbone(self) -> bool:
        """Whether any weight of the encoder learns."""
        return not self.freeze_backbone or bool(self.lora_rank or self.tune_blocks)

    @property
    def encoder_in_words(self) -> str:
        """Name the encoder, and say if it is frozen."""
        name = " and ".join(map(name_in_words, self.pretrained_parts))
        return name if self.trains_backbone else f"frozen {name}"


def name_in_words(pretrained: str | None) -> str:
    """Name a network by its Hub id, or by the last part of its folder."""
    if not pretrained:
        return "a new network"
    return Path(pretrained).name if Path(pretrained).exists() else pretrained


def frozen_prefixes(config: FreezingSettings) -> tuple[str, ...]:
    """Return the name prefixes of the frozen weights, in a model that has an `encoder`."""
    return () if config.trains_backbone else ("encoder.",)


def freeze_backbone(config: FreezingSettings, encoder: nn.Module) -> None:
    """Freeze the backbone if that is asked for, apart from any adapters and last blocks."""
    if config.lora_rank and not config.pretrained_part:
        raise UserError("--lora-rank needs a pretrained encoder. Name one, or leave it out.")
    if config.freeze_backbone or config.lora_rank or config.tune_blocks:
        pretrained.freeze(encoder)
    if config.lora_rank:
        add_adapters(encoder, config.lora_rank)
    if config.tune_blocks:
        for block in (pretrained.blocks_of(encoder) or [encoder])[-config.tune_blocks :]:
            block.requires_grad_(True)


def omitted_weights(config: FreezingSettings, model: nn.Module) -> tuple[str, ...]:
    """Return `Task.frozen`: the pretrained weights of the model's `encoder` that never change."""
    is_frozen = config.freeze_backbone or config.lora_rank or config.tune_blocks
    if not (is_frozen and config.pretrained_part):
        return ()
    return pretrained.frozen_names(model, ("encoder.",))
