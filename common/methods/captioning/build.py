"""The parts that the captioner's settings describe."""

from collections.abc import Iterable, Mapping
from typing import Any

from common.audio.encoders import AudioEncoder, HubAudioEncoder, SmallAudioEncoder
from common.data.reading import Reading
from common.methods.captioning.beam_search import Search
from common.methods.captioning.dataset import ClipReader
from common.methods.captioning.decoders import HubTextDecoder, SmallTextDecoder, TextDecoder
from common.methods.captioning.model import Captioner
from common.methods.captioning.settings import SMALL, CaptionerSettings
from common.methods.captioning.vocabulary import Subwords, Vocabulary, Words
from common.models import pretrained

Assets = Mapping[str, Any] | None
"""An export's assets. With them nothing is downloaded, and the weights are still to load."""


def make_audio_encoder(config: CaptionerSettings, assets: Assets = None) -> AudioEncoder:
    if config.encoder == SMALL:
        return SmallAudioEncoder(config.width)
    if assets:
        return HubAudioEncoder.remake(assets["encoder"])
    return HubAudioEncoder.load(pretrained.locate(config.encoder, "--encoder", (SMALL,)))


def make_captioner(
    config: CaptionerSettings,
    encoder: AudioEncoder,
    captions: Iterable[str] = (),
    assets: Assets = None,
) -> tuple[Captioner, Vocabulary]:
    """Put a decoder behind `encoder`. A small one's vocabulary is the words of `captions`."""
    decoder: TextDecoder
    vocabulary: Vocabulary
    if config.decoder == SMALL:
        vocabulary = Words(assets["vocabulary"]["words"]) if assets else Words.of(captions)
        decoder = SmallTextDecoder(
            len(vocabulary), config.decoder_width, config.decoder_layers, config.dropout
        )
    elif assets:
        decoder = HubTextDecoder.remake(assets["decoder"])
        vocabulary = Subwords(**assets["vocabulary"])
    else:
        name = pretrained.locate(config.decoder, "--decoder", (SMALL,))
        decoder, vocabulary = HubTextDecoder.load(name), Subwords.load(name)
    return Captioner(encoder, decoder, config.bridge_seconds, config.dropout), vocabulary


def make_clip_reader(
    config: CaptionerSettings, encoder: AudioEncoder, reading: Reading | None = None
) -> ClipReader:
    return ClipReader(
        encoder, config.max_seconds, config.caption_column or config.label_column, reading
    )


def make_search(config: CaptionerSettings, usual: Mapping[str, int]) -> Search:
    """Make the search's settings. `usual` has the values that suit the training captions."""
    no_repeat = usual["no_repeat"] if config.no_repeat is None else config.no_repeat
    max_tokens = config.max_tokens or usual["max_tokens"]
    return Search(config.beams, max_tokens, no_repeat, config.length_penalty)


def frozen_parts(config: CaptionerSettings) -> list[str]:
    """Return the names of the model's parts that are not trained."""
    is_frozen = {"encoder": config.freeze_encoder, "decoder": config.freeze_decoder}
    return [part for part in is_frozen if is_frozen[part]]
