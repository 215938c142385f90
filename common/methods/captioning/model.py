"""Sound or picture -> encoder -> bridge -> text decoder, which reads that as a prefix."""

from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.audio.encoders import AudioEncoder
from common.encoding.modality import joined_groups
from common.methods.captioning.decoders import Cache, TextDecoder
from common.models.masked import missing_to_multiple, pool_over_time
from common.vision.encoders import ImageEncoder


class Captioner(nn.Module):
    """The whole model. Masks are True where a place is real, and padding comes last."""

    def __init__(
        self,
        encoder: AudioEncoder | ImageEncoder,
        decoder: TextDecoder,
        bridge_seconds: float,
        dropout: float,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.bridge: Bridge
        if isinstance(encoder, ImageEncoder):
            self.bridge = PictureBridge(sum(encoder.group_sizes().values()), decoder.width, dropout)
        else:
            self.stride = max(1, round(bridge_seconds * encoder.frames_per_second))
            self.bridge = Bridge(2 * encoder.features, decoder.width, dropout)
        self.decoder = decoder

    def forward(
        self, values: Tensor, mask: Tensor, tokens: Tensor, encoded: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of what follows each token, and each input's summary.

        With `encoded`, `values` is the output of `encode` instead of spectrograms or pixels.
        """
        if not encoded:
            values, mask = self.encode(values, mask)
        summary = values if values.ndim == 2 else values[:, 0]
        return self.decode(*self.prefix(values, mask), tokens), summary

    def prefix(self, features: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the decoder reads of the output of `encode`, and its mask."""
        prefix = self.bridge(features.to(self.bridge.norm.weight.dtype))
        return prefix, mask.expand(prefix.shape[:2])

    def encode(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return a summary of the whole clip, then one of each segment of `stride` frames.

        A picture has only the first, (batch, features), of several layers of its backbone.
        """
        if isinstance(self.encoder, ImageEncoder):
            return joined_groups(self.encoder, values), mask
        frames, real = self.encoder(values, mask)
        longest = self.encoder.frames_in(values.shape[1])
        frames = frames[:, :longest]
        real = real[:, :longest]
        extra = missing_to_multiple(frames.shape[1], self.stride)
        segments = F.pad(frames, (0, 0, 0, extra)).reshape(-1, self.stride, frames.shape[2])
        inside = F.pad(real, (0, extra)).reshape(-1, self.stride)
        inside = F.pad(inside[:, 1:], (1, 0), value=True)  # mere padding would divide by zero
        parts = pool_over_time(segments, inside).reshape(frames.shape[0], -1, 2 * frames.shape[2])
        sound = torch.cat([pool_over_time(frames, real)[:, None], parts], dim=1)
        return sound, F.pad(real[:, :: self.stride], (1, 0), value=True)

    def decode(
        self,
        prefix: Tensor,
        mask: Tensor,
        tokens: Tensor,
        cache: Cache | None = None,
        last: int | None = None,
    ) -> Tensor:
        """Return the logits (batch, tokens, vocabulary) after each token, or the `last` few."""
        text = self.decoder.embed(tokens)
        x = torch.cat([prefix.to(text.dtype), text], dim=1)
        count = tokens.shape[1]
        positions = torch.cat([mask.cumsum(1) - 1, self._text_positions(mask, count)], dim=1)
        return self.decoder(x, F.pad(mask, (0, count), value=True), positions, last or count, cache)

    def decode_step(self, mask: Tensor, tokens: Tensor, cache: Cache) -> Tensor:
        """Return the logits after the last token. The cache holds the prefix and the others."""
        count = tokens.shape[1]
        x = self.decoder.embed(tokens[:, -1:])
        position = self._text_positions(mask, count)[:, -1:]
        return self.decoder(x, F.pad(mask, (0, count), value=True), position, 1, cache)

    def _text_positions(self, mask: Tensor, count: int) -> Tensor:
        first = mask.sum(1, keepdim=True)
        if self.decoder.counts_text_apart:
            first = torch.zeros_like(first)
        return first + torch.arange(count, device=mask.device)

    def layers(self) -> list[nn.Module]:
        """Return the layers by depth. Encoder and decoder each count from their own top."""
        levels = zip_longest(self.encoder.layers()[::-1], self.decoder.layers()[::-1])
        paired = [nn.ModuleList(part for part in level if part is not None) for level in levels]
        return [*paired[::-1], self.bridge]


class Bridge(nn.Module):
    """Turns the summaries of `Captioner.encode` into vectors that the decoder can read."""

    vectors = 1
    """How many of them a summary becomes."""

    def __init__(self, features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.features = features
        self.norm = nn.LayerNorm(features)
        self.dropout = nn.Dropout(dropout)
        self.whole = nn.Linear(features, width)
        self.part = nn.Linear(features, width)
        self.output = nn.Linear(width, self.vectors * width)

    def forward(self, summaries: Tensor) -> Tensor:
        x = self.dropout(self.norm(summaries))
        return self.output(F.gelu(torch.cat([self.whole(x[:, :1]), self.part(x[:, 1:])], dim=1)))


class PictureBridge(Bridge):
    """A picture has one summary, which is standardised and becomes several vectors.

    That is the mapping network of ClipCap (Mokady et al. 2021).
    """

    vectors = 4
    mean: Tensor
    std: Tensor

    def __init__(self, features: int, width: int, dropout: float) -> None:
        super().__init__(features, width, dropout)
        del self.part
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("std", torch.ones(features))

    def adapt(self, summaries: Tensor) -> None:
        """Take each feature's mean and spread from some training pictures."""
        std = summaries.std(0, correction=0)
        self.mean.copy_(summaries.mean(0))
        self.std.copy_(std + 0.02 * std.mean() + 1e-5)

    def forward(self, summaries: Tensor) -> Tensor:
        x = self.dropout(self.norm((summaries - self.mean) / self.std))
        return self.output(F.gelu(self.whole(x))).unflatten(1, (self.vectors, -1))
