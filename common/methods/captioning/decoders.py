"""Causal language models that go on from a prefix of vectors: a small one, or one from the Hub."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.devices import is_captured
from common.core.errors import UserError
from common.models import pretrained

HEAD_SIZE = 32
PLAINLY_CAUSAL = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")


class Cache(Protocol):
    """The keys and values of all that has been read."""

    def reorder_cache(self, rows: Tensor) -> None: ...


class TextDecoder(nn.Module):
    """A causal language model that reads vectors."""

    width: int
    longest: float = math.inf
    """The most positions that it can read."""
    counts_text_apart = False
    """Whether the text's positions start from 0 again, after the prefix."""
    assets: dict[str, Any]

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the tokens' vectors, (batch, tokens, width)."""
        raise NotImplementedError

    def new_cache(self) -> Cache:
        """Return an empty key-value cache."""
        raise NotImplementedError

    def layers(self) -> list[nn.Module]:
        """Return the parts from input to output, for `--layer-decay`."""
        raise NotImplementedError

    def forward(
        self, x: Tensor, mask: Tensor, positions: Tensor, last: int, cache: Cache | None = None
    ) -> Tensor:
        """(batch, time, width) -> the logits of the `last` places. `mask` covers the cache too."""
        raise NotImplementedError


class KeysAndValues(dict[nn.Module, tuple[Tensor, Tensor]]):
    """The small decoder's key-value cache."""

    def reorder_cache(self, rows: Tensor) -> None:
        self.update({block: (keys[rows], values[rows]) for block, (keys, values) in self.items()})


class SmallTextDecoder(TextDecoder):
    """A pre-norm transformer with sinusoidal positions, whose output layer is its embedding."""

    counts_text_apart = True

    def __init__(self, tokens: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.width = width
        self.assets = {}
        self.embedding = nn.Parameter(torch.randn(tokens, width) / width**0.5)
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.rates = nn.Buffer(torch.logspace(0, -3, width // 2), persistent=False)

    def embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding) * self.width**0.5 / 2

    def new_cache(self) -> Cache:
        return KeysAndValues()

    def layers(self) -> list[nn.Module]:
        return pretrained.layers_of(self)

    def forward(
        self, x: Tensor, mask: Tensor, positions: Tensor, last: int, cache: Cache | None = None
    ) -> Tensor:
        angles = positions[..., None] * self.rates
        x = x + torch.cat([angles.sin(), angles.cos()], dim=2)
        visible = _visible(mask, x.shape[1])
        for block in self.blocks:
            x = block(x, visible, cache)
        return F.linear(self.norm(x[:, -last:]), self.embedding)


def _visible(mask: Tensor, queries: int) -> Tensor:
    """Return (batch, 1, queries, places): what each of the last few places may attend to."""
    places = torch.arange(mask.shape[1], device=mask.device)
    return mask[:, None, None] & (places <= places[-queries:, None])


class _Block(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.inputs = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.output = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, visible: Tensor, cache: KeysAndValues | None) -> Tensor:
        heads = self.inputs(x).unflatten(2, (3, -1, HEAD_SIZE))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)  # (batch, heads, time, size) each
        if cache is not None:
            if earlier := cache.get(self):
                keys = torch.cat([earlier[0], keys], 2)
                values = torch.cat([earlier[1], values], 2)
            cache[self] = keys, values
        mixed = F.scaled_dot_product_attention(queries, keys, values, visible)
        x = x + self.dropout(self.output(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class HubTextDecoder(TextDecoder):
    """A pretrained causal language model of transformers."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.assets = pretrained.describe_model(network)
        self.width = network.get_input_embeddings().embedding_dim
        self.longest = getattr(network.config, "max_position_embeddings", None) or math.inf
        is_renamed = "cache" in inspect.signature(network.forward).parameters  # in later releases
        self._cache_name = "cache" if is_renamed else "past_key_values"
        self._is_plainly_causal = (
            network.config.model_type in PLAINLY_CAUSAL
            and network.config._attn_implementation == "sdpa"
            and not getattr(network.config, "sliding_window", None)
        )
        pretrained.store_tied_weights_once(self)

    @classmethod
    def load(cls, name: str) -> "HubTextDecoder":
        with pretrained.loading(name, "--decoder") as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            reads_both_ways = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            if not is_causal or reads_both_ways or config.is_encoder_decoder:
                raise UserError(
                    f"--decoder {name} is a {config.model_type} model. Give a causal language "
                    "model, such as distilbert/distilgpt2."
                )
            return cls(pretrained.load_model(transformers.AutoModelForCausalLM, name))

    @classmethod
    def remake(cls, assets: Mapping[str, Any]) -> "HubTextDecoder":
        """Make the decoder that an export's `assets` describe, with fresh weights."""
        return cls(pretrained.remake_model("AutoModelForCausalLM", assets))

    def embed(self, tokens: Tensor) -> Tensor:
        return self.network.get_input_embeddings()(tokens)

    def new_cache(self) -> Cache:
        return pretrained.library().DynamicCache(config=self.network.config)

    def layers(self) -> list[nn.Module]:
        return pretrained.layers_of(self.network)

    def forward(
        self, x: Tensor, mask: Tensor, positions: Tensor, last: int, cache: Cache | None = None
    ) -> Tensor:
        # Given the padding alone, transformers reads the device to see whether there is any.
        knows_its_mask = self._is_plainly_causal and not (mask.is_cpu or is_captured())
        return self.network(
            inputs_embeds=x,
            attention_mask=_visible(mask, x.shape[1]) if knows_its_mask else mask.long(),
            position_ids=positions.clamp(
                max=min(self.longest, 2**31) - 1
            ),  # only padding is beyond
            use_cache=cache is not None,
            logits_to_keep=last,
            **{self._cache_name: cache},
        ).logits[:, -last:]
