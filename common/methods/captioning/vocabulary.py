"""Between text and tokens: the training captions' words, or a pretrained model's tokenizer."""

import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from common.core.batches import TensorDict
from common.core.errors import UserError
from common.data.cells import UNSPACED
from common.models import pretrained

IGNORED = -100
CHARACTER = re.compile(f"([{UNSPACED}])")
NEEDLESS_SPACE = f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])"


class Vocabulary(Protocol):
    """Turns text into tokens, and back."""

    start: int
    end: int
    suppressed_tokens: Sequence[int]
    assets: dict[str, Any]

    def __len__(self) -> int: ...

    def encode(self, text: str) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class Words:
    """Lower-case words, without the punctuation around them. `it's` and `hi-hat` stay whole.

    With `split_characters`, each character of a script without spaces is a word.
    """

    start = end = 0
    UNKNOWN = 1
    suppressed_tokens: Sequence[int] = (UNKNOWN,)

    def __init__(self, known: Sequence[str], split_characters: bool = False) -> None:
        self.words = ["", "", *known]
        self.split_characters = split_characters
        self.assets: dict[str, Any] = {"words": list(known)}
        if split_characters:
            self.assets["needless_space"] = NEEDLESS_SPACE
        self._tokens = {word: token for token, word in enumerate(self.words)}

    @classmethod
    def of(cls, captions: Iterable[str], split_characters: bool = True) -> "Words":
        """Make a vocabulary of the words in these captions."""
        split = cls([], split_characters)._split
        words = sorted({word for caption in captions for word in split(caption)})
        return cls(words, split_characters and any(map(CHARACTER.match, words)))

    def _split(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text).lower()
        if self.split_characters:
            text = CHARACTER.sub(r" \1 ", text)
        marks = "".join(letter for letter in set(text) if not split_words(letter))
        return [bare for word in text.split() if (bare := word.strip(marks))]

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, text: str) -> list[int]:
        return [self._tokens.get(word, self.UNKNOWN) for word in self._split(text)]

    def decode(self, tokens: Sequence[int]) -> str:
        text = " ".join(self.words[token] for token in tokens)
        return re.sub(NEEDLESS_SPACE, "", text) if self.split_characters else text


class Subwords:
    """The tokenizer of a pretrained decoder."""

    def __init__(self, tokenizer: str, start: int, end: int) -> None:
        pretrained.library()
        from tokenizers import Tokenizer

        self.start = start
        self.end = end
        self.assets = {"tokenizer": tokenizer, "start": start, "end": end}
        self._tokenizer = Tokenizer.from_str(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # a caption that spells one out is just text
        added = self._tokenizer.get_added_tokens_decoder().items()
        self.suppressed_tokens: Sequence[int] = [
            t for t, about in added if about.special and t != end
        ]

    @classmethod
    def load(cls, name: str) -> "Subwords":
        """Load a pretrained model's tokenizer."""
        with pretrained.loading(name, "--decoder") as transformers:
            found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        start = found.bos_token_id
        end = found.eos_token_id
        if end is None or not hasattr(found, "backend_tokenizer") or len(found) < 10:
            raise UserError(
                f"--decoder {name} has no tokenizer.json with an end-of-text token. Save the "
                "model's tokenizer beside it."
            )
        return cls(found.backend_tokenizer.to_str(), end if start is None else start, end)

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(self._tokenizer.decode(list(tokens)).split())


def teacher_forced(vocabulary: Vocabulary, captions: Sequence[Sequence[int]]) -> TensorDict:
    """Return the `tokens` that the decoder reads, and the `targets` that follow them.

    Padding is told by place and not by token, so the end of text is learned though it also pads.
    """
    shape = len(captions), 1 + max(map(len, captions))
    tokens = np.full(shape, vocabulary.end)
    targets = np.full(shape, IGNORED)
    for row, caption in enumerate(captions):
        tokens[row, : len(caption) + 1] = [vocabulary.start, *caption]
        targets[row, : len(caption) + 1] = [*caption, vocabulary.end]
    return {"tokens": torch.from_numpy(tokens), "targets": torch.from_numpy(targets)}


def split_words(text: str) -> tuple[str, ...]:
    """Split a text into lower-case words, with punctuation deleted.

    In a script without spaces, such as Chinese or Japanese, each character counts as a word.
    """
    text = CHARACTER.sub(r" \1 ", unicodedata.normalize("NFC", text).lower())
    marks = (c for c in set(text) if c in string.punctuation or unicodedata.category(c)[0] == "P")
    return tuple(text.translate(dict.fromkeys(map(ord, marks))).split())
