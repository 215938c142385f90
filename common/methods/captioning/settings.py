"""The captioner's settings, and what `auto` chooses for them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from common.audio.settings import PaddingSettings, small_if_asked
from common.methods.captioning.decoders import HEAD_SIZE
from common.modalities import modality_name
from common.models.pretrained import require
from common.settings.config import Choice
from common.settings.defaults import EffortSettings, Length
from common.settings.sections import ADJUSTABLE, INHERITED, Fraction
from common.vision.auto import backbones_in_words
from common.vision.backbones import load_pretrained
from common.vision.settings import ImageSettings, is_pretrained

# The settings that say what a captioner is made of, how it searches, and what it trains on.

SMALL = "small"


@dataclass(frozen=True)
class CaptionLength(Length):
    """`epochs`, which `quick` limits to four times `min_steps`. Little data gets fewer steps."""

    def quick_steps(self, examples: float, batch_size: int) -> int:
        epoch = examples / batch_size
        steps = max(300, self.epochs * epoch, min(self.min_steps, self.small_data_epochs * epoch))
        return round(min(4 * self.min_steps, steps))


class CaptionerSettings(PaddingSettings, ImageSettings, EffortSettings):
    title = "Model"
    default_modality: ClassVar[str] = "audio"

    modality: Annotated[Literal["auto", "audio", "images"], ADJUSTABLE] = "auto"
    """What is captioned. By default the data's files decide."""
    caption_column: Annotated[str | None, ADJUSTABLE] = None
    """The captions' column, or the name before their numbers. By default a usual name."""
    split_characters: Annotated[bool, INHERITED] = True
    """The small decoder takes scripts without spaces, such as Chinese, character by character."""
    max_seconds: float | None = Field(None, gt=0)
    """Train on so much of each clip, and caption longer ones in parts. By default it hears all."""
    encoder: Annotated[str, INHERITED] = SMALL
    """For sounds: small, from nothing; or a Whisper's or AST's Hub id or folder."""
    decoder: Annotated[str, INHERITED] = SMALL
    """small, from nothing; or a causal language model's Hub id or folder."""
    freeze_encoder: bool = False
    """Leave the encoder, or the backbone of pictures, as it is."""
    freeze_decoder: bool = False
    """Leave the decoder as it is."""
    width: Annotated[int, INHERITED] = Field(32, ge=2)
    """The small encoder's frames have four times this many features."""
    decoder_width: Annotated[int, INHERITED] = Field(128, gt=0, multiple_of=HEAD_SIZE)
    """The width of the small decoder."""
    decoder_layers: Annotated[PositiveInt, INHERITED] = 2
    """The depth of the small decoder."""
    bridge_seconds: Annotated[float, INHERITED] = Field(0.64, gt=0)
    """The decoder gets one vector for each segment of this length, and one for the whole clip."""
    dropout: Fraction = 0.1
    """In the bridge and the small decoder."""
    bridge_dropout: Fraction | None = None
    """Of the features that the bridge reads. By default --dropout."""
    beams: PositiveInt = 3
    """The width of the beam search. 1 is greedy search."""
    consensus: bool = False
    """Of the --beams best captions, write the one that is most like the others."""
    no_repeat: int | None = Field(None, ge=0)
    """No run of this many tokens is said twice; 0 allows any. By default as the captions do."""
    length_penalty: float = Field(1.0, ge=0, le=4)
    """A caption's log-probability is divided by its length to this power."""
    max_tokens: PositiveInt | None = None
    """The longest caption to write. By default, the longest in training."""
    encoder_layers: Annotated[Literal["last", "several"], INHERITED] = "last"
    """Which layers of a pretrained encoder the bridge reads."""
    lora_rank: Annotated[int, INHERITED] = Field(0, ge=0)
    """Train adapters of this rank in frozen pretrained parts. Needs the extra `lora`."""
    lora_parts: Annotated[tuple[Literal["encoder", "decoder"], ...], INHERITED] = (
        "encoder",
        "decoder",
    )
    """Which parts get adapters, of those that are pretrained."""
    sentence_model: Annotated[str | None, ADJUSTABLE] = None
    """The sentence embeddings that `sentence_similarity` is measured by: a Hub id or folder."""

    @property
    def pretrained_part(self) -> str | None:
        return self.encoder if self.encoder != SMALL else super().pretrained_part

    @property
    def pretrained_ends(self) -> list[str]:
        """Which of `encoder` and `decoder` are pretrained. A backbone is the encoder."""
        named = {"encoder": self.pretrained_part, "decoder": self.decoder != SMALL}
        return [part for part in named if named[part]]

    @property
    def sweep_name(self) -> str:
        return f"{self.recipe}-pretrained" if self.pretrained_part else self.recipe


def are_pictures(config: CaptionerSettings) -> bool:
    """Whether the data is of pictures, and not of sounds."""
    return modality_name(config) == "images"


class TrainingSettings(CaptionerSettings):
    title = "Targets and augmentation"

    label_smoothing: Fraction = 0.1
    """The fraction of each target that is spread over the whole vocabulary."""
    spec_augment: float = Field(1.0, ge=0, le=5)
    """At 1, four stripes of up to 10 % are masked."""
    distortion: float = Field(1.0, ge=0, le=10)
    """How much loudness, tone and pitch vary, for the small encoder."""
    mixup: float = Field(0.0, ge=0, le=4)
    """Mix a little of another clip into each. This is the alpha of the mixing weights."""
    length_pool: int = Field(1, ge=1)
    """Sort the batches of this many steps by length together, so that they need less padding."""

    @model_validator(mode="after")
    def _stream_has_no_pool(self) -> Self:
        if self.stream and self.length_pool > 1:
            raise ValueError("--length-pool needs the clips' lengths, which --stream does not know")
        return self


# What the captioning recipe's `auto` preset chooses.

OF_THE_SMALL_ENCODER = ("width", "distortion", "init_from")


def choose(config: CaptionerSettings, given: Collection[str]) -> Choice:
    """Pick the rows of the recipe's defaults that suit the flags."""
    if "init_from" in given:
        return Choice.small("--init-from gives the network")
    choice = (_for_pictures if are_pictures(config) else _for_sounds)(config, given)
    if "preset" in choice.settings:
        return choice
    settings = dict(choice.settings)
    if "dropout" in given:  # which then holds for the bridge too
        settings.pop("bridge_dropout", None)
    if config.effort == "best" and not {"decoder", "decoder_width", "decoder_layers"} & set(given):
        settings |= config.defaults_for("--effort best")
    decoder = settings.get("decoder", config.decoder)
    return Choice(settings, f"the {decoder} decoder reads several layers of {choice.reason}.")


def _for_sounds(config: CaptionerSettings, given: Collection[str]) -> Choice:
    named = config.encoder if "encoder" in given else None
    settings = config.defaults_for("sounds")
    if small := small_if_asked(named, given, OF_THE_SMALL_ENCODER, settings["encoder"]):
        return small
    settings["encoder"] = named or settings["encoder"]
    if config.stream:
        settings["length_pool"] = 1
    return Choice(settings, settings["encoder"])


def _for_pictures(config: CaptionerSettings, given: Collection[str]) -> Choice:
    settings = config.defaults_for("pictures")
    if "backbone" in given:
        if not is_pretrained(config.backbone):
            return Choice.small(f"the backbone is {config.backbone}")
        settings["backbone"] = config.backbone
    elif "width" in given:
        return Choice.small("--width is given")
    else:
        require(lambda: load_pretrained(settings["backbone"], None))
    return Choice(settings, backbones_in_words(config, settings))
