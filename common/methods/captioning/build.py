"""The parts that the captioner's settings describe."""

from collections.abc import Iterable, Mapping
from typing import Any

from common.core.errors import UserError
from common.data.reading import Reading
from common.methods.captioning.decoders import HubTextDecoder, SmallTextDecoder, TextDecoder
from common.methods.captioning.decoding import Search
from common.methods.captioning.inputs import Assets, Inputs
from common.methods.captioning.metrics import SentenceSimilarity
from common.methods.captioning.model import Captioner
from common.methods.captioning.reader import ClipReader
from common.methods.captioning.settings import SMALL, CaptionerSettings, TrainingSettings
from common.methods.captioning.vocabulary import Subwords, Vocabulary, Words
from common.methods.captioning.writer import CaptionWriter
from common.models import pretrained
from common.models.pretrained import add_adapters


def make_decoder(
    config: CaptionerSettings, captions: Iterable[str] = (), assets: Assets = None
) -> tuple[TextDecoder, Vocabulary]:
    """Make the language model. A small one's vocabulary is the words of `captions`."""
    if config.decoder == SMALL:
        words = vocabulary_of(assets) if assets else Words.of(captions, config.split_characters)
        sizes = config.decoder_width, config.decoder_layers
        return SmallTextDecoder(len(words), *sizes, config.dropout), words
    if assets:
        return HubTextDecoder.remake(assets["decoder"]), vocabulary_of(assets)
    name = pretrained.locate(config.decoder, "--decoder", (SMALL,))
    return HubTextDecoder.load(name), Subwords.load(name)


def vocabulary_of(assets: Mapping[str, Any]) -> Vocabulary:
    """Return the vocabulary that an export's `assets` hold."""
    stored = assets["vocabulary"]
    if "words" in stored:
        return Words(stored["words"], split_characters="needless_space" in stored)
    return Subwords(**stored)


def freeze_parts(config: CaptionerSettings, model: Captioner) -> None:
    """Freeze the encoder and the decoder as the settings ask, and add any adapters."""
    for part in frozen_parts(config):
        pretrained.freeze(model.get_submodule(part))
    for part in adapted_parts(config):
        add_adapters(model.get_submodule(part), config.lora_rank)


def make_clip_reader(config: CaptionerSettings, inputs: Inputs, reading: Reading) -> ClipReader:
    """Return the reader of captioned files that the settings describe."""
    return ClipReader(inputs, config.caption_column or config.label_column, reading)


def make_writer(
    config: TrainingSettings,
    vocabulary: Vocabulary,
    inputs: Inputs,
    limits: Mapping[str, int],
) -> CaptionWriter:
    """Make what searches for captions. `limits` are those that suit the training data."""
    no_repeat = limits["no_repeat"] if config.no_repeat is None else config.no_repeat
    max_tokens = config.max_tokens or limits["max_tokens"]
    search = Search(config.beams, max_tokens, no_repeat, config.length_penalty, config.consensus)
    similarity = SentenceSimilarity(config.sentence_model) if config.sentence_model else None
    max_frames = inputs.max_length(config.max_seconds, limits.get("frames", 0))
    return CaptionWriter(inputs, vocabulary, search, max_frames, config.label_smoothing, similarity)


def frozen_parts(config: CaptionerSettings) -> list[str]:
    """Return the names of the model's parts that are not trained, apart from any adapters."""
    is_frozen = {"encoder": config.freeze_encoder, "decoder": config.freeze_decoder}
    return [part for part in is_frozen if is_frozen[part] or part in adapted_parts(config)]


def adapted_parts(config: CaptionerSettings) -> list[str]:
    """Return the names of the parts that have adapters."""
    if not config.lora_rank:
        return []
    parts: list[str] = [part for part in config.lora_parts if part in config.pretrained_ends]
    if not parts:
        raise UserError("--lora-rank needs a pretrained --encoder or --decoder among --lora-parts.")
    return parts
