"""The text tower of a backbone that puts pictures and texts into one space, as SigLIP does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from common.core.devices import device_of
from common.core.errors import UserError
from common.core.randomness import preserved_random_state
from common.data.cache.decoded import content_digest
from common.data.cache.features import FrozenEncoder, FrozenFeatures
from common.models import pretrained
from common.vision.encoders import ImageEncoder
from common.vision.settings import ImageSettings

TEXT_BATCH_SIZE = 4


@dataclass(frozen=True)
class _Text:
    text: str
    size = 1

    @property
    def cache_key(self) -> str:
        return content_digest(self.text.encode(errors="replace"))


class _Texts(list[_Text]):
    def take(self, indices: Iterable[int]) -> list[str]:
        return [self[index].text for index in indices]


class TextEncoder(nn.Module):
    """Embeds texts as (texts, features) of unit length. It is frozen, and no model stores it."""

    def __init__(self, name: str, flag: str = "--backbone") -> None:
        super().__init__()
        name = pretrained.locate(name, flag, ())
        with pretrained.loading(name, flag) as transformers, preserved_random_state():
            whole = pretrained.load_model(transformers.AutoModel, name)
            if whole.config.model_type != "siglip":
                raise UserError(f"{flag} {name} has no text tower. Name a whole SigLIP model.")
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
        self.network = whole.text_model
        self.features: int = whole.config.text_config.projection_size
        self.logit_scale = float(whole.logit_scale.detach().exp())
        """What its makers multiply a cosine by."""
        pretrained.freeze(self)

    def forward(self, texts: Sequence[str]) -> Tensor:
        tokens = self._tokenizer(
            [text.lower() for text in texts],  # as it was trained: in lower case, and padded
            padding="max_length",
            max_length=self.network.config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )
        return F.normalize(self.network(tokens["input_ids"].to(device_of(self))).pooler_output)

    def cached(self, texts: Sequence[str]) -> FrozenFeatures:
        """Return the texts' features, which are encoded once for all runs and processes."""
        encoder = FrozenEncoder(self, "texts", self, batch_size=TEXT_BATCH_SIZE)
        return FrozenFeatures(encoder, _Texts(map(_Text, texts)))


def text_columns_of(encoder: ImageEncoder) -> slice:
    """Return where an encoder's joined groups hold the output that texts are compared with."""
    sizes = encoder.group_sizes()
    assert encoder.text_group
    start = sum(list(sizes.values())[: list(sizes).index(encoder.text_group)])
    return slice(start, start + sizes[encoder.text_group])


def text_model_of(config: ImageSettings, encoder: ImageEncoder) -> str | None:
    """Name the pretrained model whose text tower goes with this encoder, if there is one."""
    name = config.second_backbone if encoder.members[-1].text_group else None
    name = name or config.backbone
    return name if encoder.text_group and not encoder.members[-1].is_trained else None
