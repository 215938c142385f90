"""Low-rank adapters (Hu et al. 2022) in a frozen pretrained network, through peft."""

import warnings
from typing import Any

from torch import nn

from common.core.errors import missing_extra
from common.models.pretrained import blocks_of


def add_adapters(module: nn.Module, rank: int) -> None:
    """Give the blocks' linear layers and plain convolutions adapters, which alone learn."""
    try:
        import peft
    except ImportError:
        raise missing_extra("--lora-rank", "peft", "lora") from None
    from transformers.pytorch_utils import Conv1D

    inside = set((blocks_of(module) or module).modules())
    names = [
        name
        for name, part in module.named_modules()
        if part in inside
        and isinstance(part, nn.Linear | nn.Conv2d | Conv1D)
        and getattr(part, "groups", 1) == 1
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=names)
    with warnings.catch_warnings(action="ignore"):  # of GPT-2's transposed weights
        peft.inject_adapter_in_model(config, module)


def merge_adapters(module: nn.Module) -> None:
    """Add each adapter to the weight beneath it and remove it, so that it costs nothing to run."""
    for name, part in list(module.named_modules()):
        if hasattr(part, "lora_A"):
            adapted: Any = part
            adapted.merge()
            module.set_submodule(name, adapted.get_base_layer())
