"""Beam search over a batch of inputs, with a key-value cache. One beam is greedy search."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from common.methods.captioning.model import Captioner
from common.methods.captioning.vocabulary import Vocabulary

NO_TOKEN = -1


@dataclass(frozen=True)
class Search:
    """The settings of a beam search."""

    beams: int
    max_tokens: int
    no_repeat: int
    """No run of this many tokens occurs twice. 0 allows any."""
    length_penalty: float = 1.0
    """A caption's log-probability is divided by its length to this power."""


def shortest_unrepeated(captions: Sequence[Sequence[int]]) -> int:
    """Return the least `no_repeat`, from 3 up, that forbids at most 1 % of these captions."""

    def repeats(caption: Sequence[int], size: int) -> bool:
        runs = [tuple(caption[i : i + size]) for i in range(len(caption) - size + 1)]
        return len(set(runs)) < len(runs)

    size = 3
    while sum(repeats(caption, size) for caption in captions) > len(captions) / 100:
        size += 1
    return size


def beam_search(
    model: Captioner, prefix: Tensor, mask: Tensor, vocabulary: Vocabulary, search: Search
) -> list[list[int]]:
    """Return each clip's best caption. A clip drops out once no open beam can beat that.

    The host reads the device once a token, to learn how many clips are still open.
    """
    device = prefix.device
    end = vocabulary.end
    cache = model.decoder.new_cache()
    clips = torch.arange(len(prefix), device=device)
    best = torch.full((len(clips), search.max_tokens), NO_TOKEN, device=device)
    best_scores = torch.full((len(clips),), -torch.inf, device=device)
    scores = torch.zeros(len(clips), 1, device=device)  # (open clips, beams)
    tokens = torch.full((len(clips), 1), vocabulary.start, device=device)  # a row for each beam
    suppressed = torch.tensor(list(vocabulary.suppressed_tokens), dtype=torch.long).to(device)
    logits = model.decode(prefix, mask, tokens, cache)
    for length in range(1, search.max_tokens + 2):
        log_probs = logits[:, -1].float().log_softmax(1).nan_to_num(nan=-1e9)
        log_probs.index_fill_(1, suppressed, -torch.inf)
        _forbid_repeats(log_probs, tokens[:, 1:], search.no_repeat)
        totals = scores[..., None] + log_probs.unflatten(0, scores.shape)
        ended, ender = totals[..., end].max(1)
        totals[..., end] = -torch.inf
        width, size = totals.shape[1:]
        scores, picks = totals.flatten(1).topk(min(search.beams, width * size))
        first_rows = torch.arange(len(clips), device=device) * width

        # An ending competes for a beam like any other token, but no caption is empty.
        is_last = length > search.max_tokens
        scale = length**search.length_penalty
        competes = ((ended >= scores[:, -1]) & (length > 1)) | is_last
        better = competes & (ended / scale > best_scores[clips])
        best_scores[clips] = torch.where(better, ended / scale, best_scores[clips])
        padding = 0, search.max_tokens - (length - 1)
        winners = F.pad(tokens[first_rows + ender, 1:], padding, value=NO_TOKEN)
        best[clips] = torch.where(better[:, None], winners, best[clips])

        is_open = scores[:, 0] / scale > best_scores[clips]
        if is_last or not (count := int(is_open.sum())):
            break
        kept = is_open.int().argsort(descending=True, stable=True)[:count]
        rows = (first_rows[:, None] + picks // size)[kept].flatten()
        clips = clips[kept]
        scores = scores[kept]
        mask = mask[rows]
        tokens = torch.cat([tokens[rows], (picks % size)[kept].view(-1, 1)], dim=1)
        cache.reorder_cache(rows)
        logits = model.decode_step(mask, tokens, cache)
    return [[token for token in row if token != NO_TOKEN] for row in best.tolist()]


def _forbid_repeats(log_probs: Tensor, hypotheses: Tensor, size: int) -> None:
    if 0 < size <= hypotheses.shape[1]:
        runs = hypotheses.unfold(1, size, 1)  # (rows, runs, size)
        begun = hypotheses[:, None, hypotheses.shape[1] - size + 1 :]
        repeats = (runs[..., :-1] == begun).all(2)
        ceilings = torch.where(repeats, -torch.inf, torch.inf).to(log_probs.dtype)
        log_probs.scatter_reduce_(1, runs[..., -1], ceilings, "amin")
