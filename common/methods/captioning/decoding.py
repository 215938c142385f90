"""Beam search over a batch of inputs, with a key-value cache. One beam is greedy search."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.methods.captioning.metrics import overlaps
from common.methods.captioning.model import Captioner
from common.methods.captioning.vocabulary import Vocabulary

NO_TOKEN = -1
CONSENSUS_TEMPERATURE = 2
"""The finalists stand for many more captions, so the less likely ones get more of a say."""


@dataclass(frozen=True)
class Search:
    """The settings of a beam search."""

    beams: int
    max_tokens: int
    no_repeat: int
    """No run of this many tokens occurs twice. 0 allows any."""
    length_penalty: float = 1.0
    """A caption's log-probability is divided by its length to this power."""
    consensus: bool = False
    """Whether the caption is the one that the best `beams` agree with most, or else the best."""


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
    """Return each clip's best caption. A clip drops out once no open beam can be a finalist.

    The host reads the device once a token, to learn how many clips are still open.
    """
    device = prefix.device
    end = vocabulary.end
    cache = model.decoder.new_cache()
    clips = torch.arange(len(prefix), device=device)
    places = search.beams if search.consensus else 1
    finalists = torch.full((len(clips), places, search.max_tokens), NO_TOKEN, device=device)
    final_scores = torch.full((len(clips), places), -torch.inf, device=device)
    scores = torch.zeros(len(clips), 1, device=device)  # (open clips, beams)
    tokens = torch.full((len(clips), 1), vocabulary.start, device=device)  # a row for each beam
    suppressed = torch.tensor(list(vocabulary.suppressed_tokens), dtype=torch.long).to(device)
    logits = model.decode(prefix, mask, tokens, cache)
    for length in range(1, search.max_tokens + 2):
        log_probs = logits[:, -1].float().log_softmax(1).nan_to_num(nan=-1e9)
        log_probs.index_fill_(1, suppressed, -torch.inf)
        _forbid_repeats(log_probs, tokens[:, 1:], search.no_repeat)
        totals = scores[..., None] + log_probs.unflatten(0, scores.shape)
        ended = totals[..., end].clone()
        totals[..., end] = -torch.inf
        width, size = totals.shape[1:]
        scores, picks = totals.flatten(1).topk(min(search.beams, width * size))
        first_rows = torch.arange(len(clips), device=device) * width

        # An ending competes for a beam like any other token, but no caption is empty.
        is_last = length > search.max_tokens
        scale = length**search.length_penalty
        competes = ((ended >= scores[:, -1:]) & (length > 1)) | is_last
        ended = torch.where(competes, ended / scale, -torch.inf)
        ranked = torch.cat([final_scores[clips], ended], dim=1).sort(descending=True, stable=True)
        padding = 0, search.max_tokens - (length - 1)
        texts = F.pad(tokens[:, 1:], padding, value=NO_TOKEN).unflatten(0, ended.shape)
        texts = torch.cat([finalists[clips], texts], dim=1)
        finalists[clips] = texts.take_along_dim(ranked.indices[:, :places, None], dim=1)
        final_scores[clips] = ranked.values[:, :places]

        is_open = scores[:, 0] / scale > final_scores[clips, -1]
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
    found = zip(finalists.tolist(), final_scores.tolist(), strict=True)
    return [_winner(rows, row_scores, search.length_penalty) for rows, row_scores in found]


def _winner(rows: list[list[int]], scores: list[float], length_penalty: float) -> list[int]:
    """Return the finalist that is most like the others, each weighed by its probability.

    That is minimum Bayes risk decoding (Kumar and Byrne 2004).
    """
    captions = [[token for token in row if token != NO_TOKEN] for row in rows]
    if len(captions) == 1:
        return captions[0]
    log_probs = np.array(scores) * np.array([len(c) + 1 for c in captions]) ** length_penalty
    weights = np.exp((log_probs - log_probs.max()) / CONSENSUS_TEMPERATURE)
    return captions[int((overlaps(captions) @ weights).argmax())]


def _forbid_repeats(log_probs: Tensor, hypotheses: Tensor, size: int) -> None:
    if 0 < size <= hypotheses.shape[1]:
        runs = hypotheses.unfold(1, size, 1)  # (rows, runs, size)
        begun = hypotheses[:, None, hypotheses.shape[1] - size + 1 :]
        repeats = (runs[..., :-1] == begun).all(2)
        ceilings = torch.where(repeats, -torch.inf, torch.inf).to(log_probs.dtype)
        log_probs.scatter_reduce_(1, runs[..., -1], ceilings, "amin")
