"""How good captions are: by their words, and by their meaning."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.console import notice
from common.core.errors import UserError
from common.core.headline import Headline
from common.core.randomness import preserved_random_state
from common.methods.captioning.vocabulary import split_words
from common.models import pretrained

# BLEU, ROUGE-L and CIDEr-D over a corpus, as the COCO caption server defines them.

Words = tuple[str, ...]
Grams = list[Counter[Words]]
"""A sentence's n-grams, for n from 1 to `ORDERS`."""

ORDERS = 4
ROUGE_BETA = 1.2
CIDER_SIGMA = 6.0


def caption_metrics(
    candidates: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Score one candidate for each clip against that clip's references."""
    candidate_words = [split_words(text) for text in candidates]
    reference_words = [[split_words(text) for text in texts] for texts in references]
    grams = (
        [_grams(s) for s in candidate_words],
        [[_grams(s) for s in word] for word in reference_words],
    )
    return {
        **{f"bleu_{n}": score for n, score in enumerate(_bleu(*grams), start=1)},
        "rouge_l": fmean(map(_rouge_l, candidate_words, reference_words)),
        "cider_d": fmean(_cider_d(*grams)),
    }


def caption_headline(
    candidates: Sequence[str], references: Sequence[Sequence[str]], names: Sequence[str]
) -> Headline:
    """Return CIDEr-D, beside that of the same captions when they are given to other clips."""
    grams = [_grams(split_words(text)) for text in candidates]
    known = [[_grams(split_words(text)) for text in texts] for texts in references]
    shuffled = [grams[i] for i in np.random.default_rng(0).permutation(len(grams))]
    return Headline(
        "cider_d",
        "CIDEr-D",
        _cider_d(grams, known),
        names=names,
        is_share=False,
        chance=fmean(_cider_d(shuffled, known)),
        chance_meaning="for the same captions in a random order",
        beside={
            "bleu_4": "the share of its word sequences that a reference has",
            "sentence_similarity": "how near its meaning is to the references'",
        },
    )


def overlaps(sentences: Sequence[Sequence[Any]]) -> np.ndarray:
    """Return how alike each two sentences are: CIDEr-D's cosines, with all n-grams alike."""
    grams = list(map(_grams, sentences))
    total = np.zeros((len(sentences), len(sentences)))
    for counts in zip(*grams, strict=True):
        found = list({gram: None for count in counts for gram in count})
        vectors = np.array([[count[gram] for gram in found] for count in counts], float)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
        total += vectors @ vectors.T
    lengths = np.array(list(map(len, sentences)))
    return total * np.exp(-((lengths[:, None] - lengths) ** 2) / (2 * CIDER_SIGMA**2))


def _grams(sentence: Sequence[Any]) -> Grams:
    return [
        Counter(zip(*(sentence[start:] for start in range(n)), strict=False))
        for n in range(1, ORDERS + 1)
    ]


def _bleu(candidates: Sequence[Grams], references: Sequence[Sequence[Grams]]) -> list[float]:
    """Return BLEU-1 to 4 (Papineni et al. 2002), with the reference of the closest length."""
    matched = [0] * ORDERS
    offered = [0] * ORDERS
    wanted_length = 0
    for candidate, reference in zip(candidates, references, strict=True):
        length = candidate[0].total()
        wanted_length += min((r[0].total() for r in reference), key=lambda n: (abs(n - length), n))
        for n, counts in enumerate(candidate):
            offered[n] += counts.total()
            matched[n] += sum(
                min(count, max(r[n].get(gram, 0) for r in reference))
                for gram, count in counts.items()
            )
    brevity = math.exp(min(0, 1 - wanted_length / offered[0])) if offered[0] else 0.0
    precisions = [hits / max(1, count) for hits, count in zip(matched, offered, strict=True)]
    return [brevity * math.prod(precisions[:n]) ** (1 / n) for n in range(1, ORDERS + 1)]


def _rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    """Return ROUGE-L (Lin 2004), from the best precision and recall over the references."""
    common = [_longest_common(candidate, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(n / len(reference) for n, reference in zip(common, references, strict=True) if n)
    return (1 + ROUGE_BETA**2) * precision * recall / (recall + ROUGE_BETA**2 * precision)


def _longest_common(first: Words, second: Words) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above = row
        row = [0]
        for index, other in enumerate(second):
            row.append(above[index] + 1 if word == other else max(above[index + 1], row[index]))
    return row[-1]


def _cider_d(candidates: Sequence[Grams], references: Sequence[Sequence[Grams]]) -> list[float]:
    """Return each clip's CIDEr-D (Vedantam et al. 2015), which weighs an n-gram by its rarity."""
    clips = Counter(
        gram
        for reference in references
        for gram in set[Words]().union(*(c for r in reference for c in r))
    )
    rarest = math.log(len(references))
    weights = {gram: rarest - math.log(count) for gram, count in clips.items()}

    def vectors(grams: Grams) -> list[dict[Words, float]]:
        return [{g: count * weights.get(g, rarest) for g, count in c.items()} for c in grams]

    def clipped_cosine(candidate: dict[Words, float], reference: dict[Words, float]) -> float:
        product = sum(
            min(x, reference[g]) * reference[g] for g, x in candidate.items() if g in reference
        )
        return product and product / (
            math.hypot(*candidate.values()) * math.hypot(*reference.values())
        )

    scores = []
    for candidate, clip_references in zip(candidates, references, strict=True):
        candidate_vectors = vectors(candidate)
        total = 0.0
        for reference in clip_references:
            gap = candidate[1].total() - reference[1].total()  # the server counts word pairs
            penalty = math.exp(-(gap**2) / (2 * CIDER_SIGMA**2))
            total += (
                penalty * sum(map(clipped_cosine, candidate_vectors, vectors(reference))) / ORDERS
            )
        scores.append(10 * total / len(clip_references))
    return scores


# How near a caption's meaning is to its references', by sentence embeddings.
#
# This is the Sentence-BERT score of Zhou et al. (2022), without their penalty for disfluency.

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE_BATCH_SIZE = 64
MAX_TOKENS = 128


class SentenceSimilarity:
    """Loads its model on first use. If it cannot be had, it says so and gives no metric."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def _parts(self) -> tuple[Any, Any] | None:
        try:
            name = pretrained.locate(self.name, "--sentence-model", ("none",))
            with pretrained.loading(name, "--sentence-model") as hub, preserved_random_state():
                tokenizer = hub.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                return tokenizer, pretrained.load_model(hub.AutoModel, name).eval()
        except UserError as error:
            notice(f"Warning: sentence_similarity is left out. {error}")
            return None

    @torch.no_grad()
    def embed(self, sentences: Sequence[str]) -> Tensor:
        """Return each sentence's mean over its tokens, of unit length."""
        assert self._parts
        (tokenizer, model) = self._parts
        sums = []
        for run in chunks(len(sentences), SENTENCE_BATCH_SIZE):
            batch = tokenizer(
                list(sentences[run.start : run.stop]),
                padding=True,
                truncation=True,
                max_length=MAX_TOKENS,
                return_tensors="pt",
            ).to(model.device)
            states = model(**batch).last_hidden_state
            sums.append((states * batch["attention_mask"][..., None]).sum(1))
        return F.normalize(torch.cat(sums)).cpu()

    def each(self, captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
        """Return each caption's mean cosine to its references."""
        sentences = sorted(
            {*captions, *(text for reference in references for text in reference)}, key=_by_length
        )
        vectors = dict(zip(sentences, self.embed(sentences), strict=True))
        return [
            fmean(float(vectors[caption] @ vectors[text]) for text in reference)
            for caption, reference in zip(captions, references, strict=True)
        ]

    def metrics(
        self, captions: Sequence[str], references: Sequence[Sequence[str]], device: torch.device
    ) -> dict[str, float]:
        """Return `sentence_similarity`, or nothing where there is no model to measure it by."""
        if self.name.lower() == "none" or not self._parts:
            return {}
        self._parts[1].to(device)
        return {"sentence_similarity": fmean(self.each(captions, references))}


def _by_length(sentence: str) -> tuple[int, str]:
    return len(sentence), sentence
