"""Loading transformers' models from the Hub or a folder, and making them again offline."""

import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from json import JSONDecodeError
from types import ModuleType
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import (
    convolves_faster_than_it_multiplies,
    is_free_to_read,
    is_out_of_memory,
)
from common.core.errors import Unavailable, UserError, first_few, first_line, missing_extra, suggest
from common.core.progress import has_terminal
from common.core.storage import expand_home

# Linear layers as convolutions, which torch computes twice as fast on AMD's CPUs with AVX-512.

MIN_TOKENS = 32
"""Of one example, so that the kernel does not depend on the batch."""


class ConvolvingLinear(nn.Linear):
    """A linear layer that runs as a convolution."""

    def forward(self, x: Tensor) -> Tensor:
        is_plain = is_free_to_read(x) and not torch.is_autocast_enabled("cpu")
        if not is_plain or x.dtype != torch.float32 or x.ndim != 3 or x.shape[1] < MIN_TOKENS:
            return super().forward(x)
        row = x.reshape(1, 1, -1, self.in_features).permute(0, 3, 1, 2)
        # A dilation changes nothing of one tap, but has torch choose oneDNN on one thread too.
        y = F.conv2d(row, self.weight[:, :, None, None], self.bias, dilation=2)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:2], self.out_features)


def suit_to_cpu(model: nn.Module) -> nn.Module:
    """Have the model's linear layers convolve, where this machine's CPU gains by that."""
    if (
        convolves_faster_than_it_multiplies()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    ):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = ConvolvingLinear
    return model


# Loading transformers' models from the Hub or a folder, and making them again offline.

POOLED_LAYERS = 5
"""A linear probe sees so many of an encoder's layers."""


def library() -> ModuleType:
    """Import transformers, which takes seconds, only where it is needed."""
    import transformers

    return transformers


def locate(name: str, flag: str, built_in: tuple[str, ...]) -> str:
    """Return a model's folder or Hub id. A mistyped built-in name is refused at once."""
    path = expand_home(name)
    if path.is_dir():
        return str(path)
    if name == f"local/{flag[2:]}":
        raise UserError(f"That model does not say where its {flag[2:]} lay. Give it as {flag}.")
    if name.count("/") != 1 or name.startswith((".", "~", "/")):
        raise UserError(
            f"{flag} cannot be {name}: it must be {', '.join(built_in)}, a Hub id such as "
            f"OWNER/MODEL, or a model's folder.{suggest(name, built_in)}"
        )
    return name


@contextmanager
def loading(name: str, flag: str) -> Iterator[ModuleType]:
    """Yield transformers, kept quiet, and turn its failures into one message."""
    transformers = library()
    logging = transformers.utils.logging
    level = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not has_terminal():
        logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"{flag} {name} cannot be loaded: {first_line(error)}. {_remedy(name, error)}"
        ) from None
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _remedy(name: str, error: BaseException) -> str:
    """Tell a broken install, a gated model and a cut file from a failed download."""
    from huggingface_hub.errors import GatedRepoError

    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    is_local = expand_home(name).is_dir()
    if any(isinstance(cause, ImportError) for cause in causes):
        return (
            "A library is missing or broken, and the model is not at fault. Install what is named. "
            "A torchvision must be of the same build as torch."
        )
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return "The model is gated. Accept its terms on its page, and log in with `hf auth login`."
    if any(isinstance(cause, SafetensorError | JSONDecodeError) for cause in causes):
        again = "Copy it again" if is_local else f"Run `hf download {name} --force-download`"
        return f"One of its files is cut or damaged. {again}."
    if is_local:
        return "Give the folder of a model saved with save_pretrained."
    return (
        f"Check the name and the connection. Without a network, run `hf download {name}` "
        "elsewhere, and name a copy of that folder."
    )


def load_model(kind: Any, name: str, unused: Sequence[str] = ()) -> Any:
    """Load a model in full precision, without running a repository's own code.

    It may lack the weights whose names hold a word of `unused`.
    """
    model, found = kind.from_pretrained(
        name,
        dtype=torch.get_default_dtype(),
        trust_remote_code=False,
        output_loading_info=True,
        use_kernels=False,  # which would fetch code from the Hub on a GPU
    )
    words = "pooler", *unused
    if missing := sorted(key for key in found["missing_keys"] if not any(w in key for w in words)):
        raise UserError(
            f"{name} has no weights for {first_few(missing)}, which would be random. Name a model "
            "that was saved whole, and is of the kind that this flag takes."
        )
    return suit_to_cpu(model)


def describe_model(model: Any) -> dict[str, Any]:
    """Return what `remake_model` needs, as JSON values."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return config


def remake_model(kind: str, described: Mapping[str, Any]) -> Any:
    """Make the same architecture with fresh weights. `kind` names an auto class."""
    transformers = library()
    config = transformers.CONFIG_MAPPING[described["model_type"]].from_dict(
        _without_code(described)
    )
    model = getattr(transformers, kind).from_config(config, dtype=torch.get_default_dtype())
    return suit_to_cpu(model)


def _without_code(described: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what a stranger's model could name code on the Hub by, such as an attention kernel."""
    return {
        name: _without_code(value) if isinstance(value, dict) else value
        for name, value in described.items()
        if not re.search("implementation|auto_map|quantization_config|custom_pipelines", name)
    }


def freeze(module: nn.Module) -> None:
    """Turn off a module's gradient and keep it in eval mode: no dropout, and fixed statistics."""
    _keep_in_eval_mode(module.requires_grad_(False))


def freeze_statistics(module: nn.Module) -> None:
    """Keep BatchNorm's statistics as they are. Its gains and biases still learn."""
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            _keep_in_eval_mode(part)


def _keep_in_eval_mode(module: nn.Module) -> None:
    module.eval()
    module.train = lambda mode=True: module  # type: ignore[method-assign]


def blocks_of(module: nn.Module) -> nn.ModuleList | None:
    """Return the list with the most weights: a transformer's layers, or a ResNet's stages."""
    lists = [part for part in module.modules() if isinstance(part, nn.ModuleList)]
    return max(lists, key=lambda part: sum(p.numel() for p in part.parameters()), default=None)


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Return the embeddings, each block and what follows, in order, for `--layer-decay`."""
    if not (blocks := blocks_of(module)):
        return [module]
    inside = set(blocks.parameters())
    before = nn.ParameterList()
    after = nn.ParameterList()
    passed = False
    for parameter in module.parameters():
        passed |= parameter in inside
        if parameter not in inside:
            (after if passed else before).append(parameter)
    return [before, *blocks[:-1], nn.ModuleList([blocks[-1], after])]


def store_tied_weights_once(module: nn.Module) -> None:
    """Leave tied copies out of the state dict, such as an output layer that is the embedding."""
    first = {parameter: name for name, parameter in module.named_parameters()}
    every = module.named_parameters(remove_duplicate=False)
    twins = {name: first[parameter] for name, parameter in every if name != first[parameter]}

    def leave_out(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for twin in twins:
            del state[prefix + twin]

    def put_back(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state |= {prefix + t: state[prefix + n] for t, n in twins.items() if prefix + n in state}

    module.register_state_dict_post_hook(leave_out)
    module.register_load_state_dict_pre_hook(put_back)


def frozen_names(model: nn.Module, prefixes: tuple[str, ...]) -> tuple[str, ...]:
    """Return what `Task.frozen` must hold for these parts, if some of their weights may learn.

    It goes by prefix, so a part with adapters is listed tensor by tensor.
    """
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    names: list[str] = []
    for prefix in prefixes:
        of_part = [name for name in model.state_dict() if name.startswith(prefix)]
        names += (
            [prefix] if trained.isdisjoint(of_part) else [n for n in of_part if n not in trained]
        )
    return tuple(names)


def require(load: Callable[[], object]) -> None:
    """Stop unless the pretrained part that `auto` wants can be loaded."""
    try:
        load()
    except UserError as error:
        raise Unavailable(
            f"{error} `auto` needs it for this data. For a far weaker model that needs no "
            "download, give --preset small."
        ) from None


def of_one_shape(states: Mapping[int, Tensor]) -> list[Mapping[int, Tensor]]:
    """Keep a transformer's layers together, to pool them in few kernel launches. Part others."""
    first, *others = states.values()
    if all(state.shape == first.shape for state in others):
        return [states]
    return [{depth: state} for depth, state in states.items()]


def pooled_layers(states: Mapping[int, Tensor], mask: Tensor | None = None) -> dict[str, Tensor]:
    """Return the mean and the spread of each layer's (batch, places, features) over its places."""
    groups: dict[str, Tensor] = {}
    for layers in of_one_shape(states):
        stacked = torch.stack(list(layers.values()))
        weights = torch.ones_like(stacked[0, ..., :1]) if mask is None else mask[..., None]
        weights = weights.to(stacked)
        weights = weights / weights.sum(1, keepdim=True)
        means = (stacked * weights).sum(2)
        variances = ((stacked - means[:, :, None]).square() * weights).sum(2)
        for depth, mean, std in zip(
            layers, means.unbind(), (variances + 1e-6).sqrt().unbind(), strict=True
        ):
            groups |= {f"layer {depth}/mean": mean, f"layer {depth}/std": std}
    return groups


def some_depths(last: int, first: float) -> list[int]:
    """Return evenly spaced depths, from the share `first` of the `last` up to that."""
    step = (last - first * last) / (POOLED_LAYERS - 1)  # without NumPy, which Dynamo would trace
    return sorted({round(first * last + number * step) for number in range(POOLED_LAYERS)})


def some_layers(states: Sequence[Tensor], first: float = 0.25) -> dict[int, Tensor]:
    """Pick the hidden states of `some_depths`, and normalise each place's features."""
    depths = some_depths(len(states) - 1, first)
    dtype = torch.get_default_dtype()
    return {i: F.layer_norm(states[i].to(dtype), [int(states[i].shape[2])]) for i in depths}


# Low-rank adapters (Hu et al. 2022) in a frozen pretrained network, through peft.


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
