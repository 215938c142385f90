"""The settings that say what a captioner is made of, and how it searches for a caption."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from common.audio.encoders import AudioEncoder, HubAudioEncoder, SmallAudioEncoder
from common.core.config import ADJUSTABLE, INHERITED, Fraction, Section
from common.methods.captioning.beam_search import Search
from common.methods.captioning.dataset import ClipReader
from common.methods.captioning.decoders import (
    HEAD_SIZE,
    HubTextDecoder,
    SmallTextDecoder,
    TextDecoder,
)
from common.methods.captioning.model import Captioner
from common.methods.captioning.vocabulary import Subwords, Vocabulary, Words
from common.models import pretrained

SMALL = "small"

Assets = Mapping[str, Any] | None
"""An export's. With them nothing is downloaded, and the weights are still to load."""


class CaptionerSettings(Section):
    title = "Model"

    caption_column: Annotated[str | None, ADJUSTABLE] = None
    """The captions' column, or the name before their numbers. By default a usual name."""
    max_seconds: float = Field(60.0, gt=0)
    """A longer clip is cut to this, with a notice."""
    encoder: Annotated[str, INHERITED] = SMALL
    """small, from nothing; or a Whisper's or AST's Hub id or folder."""
    decoder: Annotated[str, INHERITED] = SMALL
    """small, from nothing; or a causal language model's Hub id or folder."""
    freeze_encoder: bool = False
    """Leave the encoder as it is. That is the default for a pretrained one."""
    freeze_decoder: bool = False
    """Leave the decoder as it is. That is the default for a pretrained one."""
    width: Annotated[int, INHERITED] = Field(32, ge=2)
    """The small encoder's frames have four times this many features."""
    decoder_width: Annotated[int, INHERITED] = Field(128, gt=0, multiple_of=HEAD_SIZE)
    """The width of the small decoder."""
    decoder_layers: Annotated[PositiveInt, INHERITED] = 2
    """The depth of the small decoder."""
    bridge_seconds: Annotated[float, INHERITED] = Field(0.64, gt=0)
    """The decoder gets one vector for each stretch of this length, and one for the whole clip."""
    dropout: Fraction = 0.1
    """In the bridge and the small decoder."""
    beams: PositiveInt = 3
    """The width of the beam search. 1 is greedy search."""
    no_repeat: int | None = Field(None, ge=0)
    """No run of this many tokens is said twice; 0 allows any. By default as the captions do."""
    length_penalty: float = Field(1.0, ge=0, le=4)
    """A caption's log-probability is divided by its length to this power."""
    max_tokens: PositiveInt | None = None
    """The longest caption to write. By default, the longest in training."""

    @property
    def frozen(self) -> list[str]:
        return [part for part in ("encoder", "decoder") if getattr(self, f"freeze_{part}")]

    def audio_encoder(self, assets: Assets = None) -> AudioEncoder:
        if self.encoder == SMALL:
            return SmallAudioEncoder(self.width)
        if assets:
            return HubAudioEncoder.remake(assets["encoder"])
        return HubAudioEncoder.load(pretrained.locate(self.encoder, "--encoder", (SMALL,)))

    def clip_reader(self, encoder: AudioEncoder) -> ClipReader:
        return ClipReader(encoder, self.max_seconds, self.caption_column)

    def captioner(
        self, encoder: AudioEncoder, captions: Iterable[str] = (), assets: Assets = None
    ) -> tuple[Captioner, Vocabulary]:
        decoder: TextDecoder
        vocabulary: Vocabulary
        if self.decoder == SMALL:
            vocabulary = Words(assets["vocabulary"]["words"]) if assets else Words.of(captions)
            sizes = len(vocabulary), self.decoder_width, self.decoder_layers
            decoder = SmallTextDecoder(*sizes, self.dropout)
        elif assets:
            decoder = HubTextDecoder.remake(assets["decoder"])
            vocabulary = Subwords(**assets["vocabulary"])
        else:
            name = pretrained.locate(self.decoder, "--decoder", (SMALL,))
            decoder, vocabulary = HubTextDecoder.load(name), Subwords.load(name)
        return Captioner(encoder, decoder, self.bridge_seconds, self.dropout), vocabulary

    def search(self, usual: Mapping[str, int]) -> Search:
        """`usual` holds the `no_repeat` and `max_tokens` that suit the training captions."""
        no_repeat = usual["no_repeat"] if self.no_repeat is None else self.no_repeat
        longest = self.max_tokens or usual["max_tokens"]
        return Search(self.beams, longest, no_repeat, self.length_penalty)
