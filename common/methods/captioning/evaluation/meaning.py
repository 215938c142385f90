"""How near a caption's meaning is to its references', by sentence embeddings.

This is the Sentence-BERT score of Zhou et al. (2022), without their penalty for disfluency.
"""

from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from common.core.batches import chunks
from common.core.console import notice
from common.core.errors import UserError
from common.core.randomness import preserved_random_state
from common.models import pretrained

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES_AT_ONCE, MOST_TOKENS = 64, 128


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
        (tokenizer, model), sums = self._parts, []
        for run in chunks(len(sentences), SENTENCES_AT_ONCE):
            batch = tokenizer(
                list(sentences[run.start : run.stop]),
                padding=True,
                truncation=True,
                max_length=MOST_TOKENS,
                return_tensors="pt",
            )
            states = model(**batch).last_hidden_state
            sums.append((states * batch["attention_mask"][..., None]).sum(1))
        return F.normalize(torch.cat(sums))

    def each(self, captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
        """Return each caption's mean cosine to its references."""
        sentences = sorted(
            {*captions, *(text for own in references for text in own)}, key=_by_length
        )
        vectors = dict(zip(sentences, self.embed(sentences), strict=True))
        return [
            fmean(float(vectors[caption] @ vectors[text]) for text in own)
            for caption, own in zip(captions, references, strict=True)
        ]

    def metrics(
        self, captions: Sequence[str], references: Sequence[Sequence[str]]
    ) -> dict[str, float]:
        if self.name.lower() == "none" or not self._parts:
            return {}
        return {"sentence_similarity": fmean(self.each(captions, references))}


def _by_length(sentence: str) -> tuple[int, str]:
    return len(sentence), sentence
