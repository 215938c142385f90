"""Retrieval's settings, and what `auto` chooses for them."""

from collections.abc import Collection, Sequence
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from common.audio.settings import encoder_of_sounds
from common.core.console import flag, quietly
from common.data.cells import find_column
from common.data.files.listing import File
from common.data.layout.captions import caption_target, captions_of
from common.data.layout.targets import caption_columns
from common.data.reading import Reading, training_reading
from common.data.rows import columns_of
from common.data.sources.opening import open_source
from common.data.sources.rows_by_split import row_names, training_rows
from common.data.tables.labels import LABEL_COLUMNS, Label
from common.embedding.examples import class_target
from common.encoding.freezing import Mode
from common.methods.retrieval.model import Pooling
from common.modalities import ModalitySettings, modality_name
from common.models.pretrained import require
from common.series.settings import FIXED_NETWORKS
from common.settings.config import Choice, Config
from common.settings.defaults import SAY_WHAT_LEARNS
from common.settings.sections import INHERITED
from common.vision import auto as vision
from common.vision.backbones import bands_of_data, load_pretrained, make_image_encoder
from common.vision.comparison import Backbones, choose_backbones
from common.vision.files import IMAGES
from common.vision.label_preserving import OFF
from common.vision.text import text_model_of

# The settings that retrieval's data and its `auto` preset read.


class EmbeddingSettings(ModalitySettings):
    title = "Embedding"
    default_modality = "images"
    usual_groups = ("camera", "cam", *Config.usual_groups)

    embedding_size: Annotated[PositiveInt, INHERITED] = 128
    """The length of an embedding."""
    attention: Annotated[bool, INHERITED] = False
    """Put a self-attention block before the pooling."""
    pooling: Annotated[Pooling, INHERITED] = "backbone"
    """`backbone` forgets where things are, `flatten` keeps it, `layers` whitens several layers."""
    captions: Annotated[bool, INHERITED] = False
    """Learn from a table of captions, on a SigLIP backbone. Without any, export it as it is."""
    text_encoder: Annotated[str | None, INHERITED] = None
    """The SigLIP model whose text tower `search --text` uses. `auto` takes one for photographs."""
    per_class: int = Field(4, ge=2)
    """Examples of each class in a batch."""

    @property
    def sweep_name(self) -> str:
        return f"{self.recipe}-pretrained" if self.pretrained_part else self.recipe

    @property
    def trains_backbone(self) -> bool:
        return self.network not in FIXED_NETWORKS and super().trains_backbone

    @property
    def encoder_in_words(self) -> str:
        return "fixed features" if self.network in FIXED_NETWORKS else super().encoder_in_words

    @property
    def mode(self) -> Mode:
        if self.captions:
            return "probe"
        if self.pooling != "layers":
            return "gradient"
        return "finetune" if self.trains_backbone else "probe"

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.batch_size < 4:
            raise ValueError("--batch-size must be at least 4: two examples of two classes")
        if self.network == "blend":
            raise ValueError("--network blend is the classifier's. Give fixed, or residual")
        if self.network in FIXED_NETWORKS and self.pooling != "layers":
            raise ValueError(f"--network {self.network} needs --pooling layers")
        if self.attention and self.pooling == "layers":
            raise ValueError("Give either --attention or --pooling layers")
        return self


# What the retrieval recipe's `auto` preset chooses.

CAPTIONS = "captions, or no labels"
WITH_TEXT_SPACE = "a frozen SigLIP"
OF_A_NEW_NETWORK = ("width", "init_from")
SHAPE_THE_HEAD = ("pooling", "attention", "init_from")


def choose(config: EmbeddingSettings, given: Collection[str]) -> Choice:
    """Look at the data, and pick the rows of the recipe's defaults that suit it."""
    for_kind = {"series": _for_series, "audio": _for_sounds, "images": _for_images}
    return for_kind[modality_name(config)](config, given)


def _for_series(config: EmbeddingSettings, given: Collection[str]) -> Choice:
    if "network" in given and config.network not in FIXED_NETWORKS:
        return Choice.small(f"--network is {config.network}")
    if "network" not in given and (named := [n for n in OF_A_NEW_NETWORK if n in given]):
        return Choice.small(f"{flag(named[0])} is given")
    return Choice(config.defaults_for("series"), "series get fixed features, whitened by class.")


def _for_sounds(config: EmbeddingSettings, given: Collection[str]) -> Choice:
    if "init_from" in given and config.pooling == "layers":
        return Choice({"freeze_backbone": True}, "the network of --init-from.")
    chosen = encoder_of_sounds(config, given, OF_A_NEW_NETWORK)
    if isinstance(chosen, Choice):
        return chosen
    encoder, settings = chosen
    return Choice(settings, f"sounds get several layers of {encoder}, whitened by class.")


def _for_images(config: EmbeddingSettings, given: Collection[str]) -> Choice:
    reading = training_reading(config)
    if choice := _without_classes(config, given, reading):
        return choice
    target = class_target(config.label_column, needs_classes=True)
    rows = training_rows(config, IMAGES, reading, target)
    files = [row.file for row in rows]
    labels = [{name: 1.0} if name else {} for name in row_names(rows, config.label_column, reading)]
    return vision.with_label_preserving_views(
        _model(config, given, files, labels), config, given, files, labels
    )


def _without_classes(
    config: EmbeddingSettings, given: Collection[str], reading: Reading
) -> Choice | None:
    """Return the choice for pictures that have captions, or that have nothing at all."""
    rival = vision.rival_of(config)
    if not rival or config.stream or ("captions" in given and not config.captions):
        return None
    if not config.captions and {"label_column", "pattern", "backbone", "init_from"} & set(given):
        return None
    for source in config.data_sources:
        open_source(source, IMAGES, reading)
    with quietly():
        look = reading.for_a_look()
        target = caption_target(config.label_column, "--label-column", is_needed=False)
        rows = training_rows(config, IMAGES, look, target)
    has_captions = any(captions_of(row, config.label_column) for row in rows)
    columns = columns_of(rows)
    is_named = caption_columns(columns, "caption") or caption_columns(columns, "captions")
    are_captions = has_captions and (is_named or any(row.more_columns for row in rows))
    if not (config.captions or (are_captions and not find_column(columns, LABEL_COLUMNS))):
        by_class = training_rows(config, IMAGES, reading, class_target(None, needs_classes=True))
        if len(set(row_names(by_class, None, reading)) - {""}) > 1:
            return None
    settings = config.defaults_for(CAPTIONS) | {"backbone": rival}
    model = config.backbone if "backbone" in given else rival
    require(lambda: load_pretrained(model, None))
    if has_captions:
        reason = f"{len(rows):,} pictures and their captions adapt {model}."
        return Choice(settings, f"{reason} To learn from classes, give --no-captions.")
    reason = f"{len(rows):,} pictures have no classes or captions, so {model} stays as it is."
    return Choice(settings | {"steps": 1}, reason)


def _text_encoder(config: EmbeddingSettings, given: Collection[str]) -> str | None:
    """Whoever names a backbone may have no network, so nothing else is downloaded for them."""
    if config.effort == "quick" or config.stream or bands_of_data(config):
        return None
    if "backbone" not in given:
        return vision.rival_of(config)
    return text_model_of(config, make_image_encoder(config))


def _model(
    config: EmbeddingSettings,
    given: Collection[str],
    files: Sequence[File],
    labels: Sequence[Label],
) -> Choice:
    if "init_from" in given and config.pooling == "layers":
        views = {
            name: value
            for name, value in config.defaults_for(vision.PHOTOGRAPHS).items()
            if name in OFF
        }
        return Choice({"freeze_backbone": True, **views}, "the network of --init-from.")
    named = [name for name in SHAPE_THE_HEAD if name in given]
    if named and config.pooling != "layers":
        return Choice.small(f"{flag(named[0])} is given")
    images = vision.image_statistics(files)
    if small := vision.small_if_better(config, given, images):
        return small
    if config.reads_only_batches:
        return vision.without_features_kept(config, given, images)
    settings = vision.frozen_backbone(config, given, images)
    settings["text_encoder"] = _text_encoder(config, given)
    fine_tunes = config.fine_tunes(given, images.count)
    is_asked = bool(SAY_WHAT_LEARNS.intersection(given)) and config.trains_backbone
    classes = len({name for label in labels for name in label})
    may_gain = not fine_tunes or vision.may_gain_from_a_rival(images, classes)
    backbones = Backbones({})
    if not is_asked and (may_gain or config.effort == "best"):
        backbones = choose_backbones(
            config, given, images, files, labels, would_fine_tune=fine_tunes
        )
    settings |= backbones.settings
    names = vision.backbones_in_words(config, settings)
    reason = f"{images.count:,} photographs get several layers of {names}, whitened by class"
    if not fine_tunes or (backbones.settings and config.effort != "best"):
        if backbones.settings or config.backbone == settings.get("text_encoder"):
            settings |= config.defaults_for(WITH_TEXT_SPACE)
        ending = vision.views_in_words(config, given, settings)
        return Choice(settings, reason + ending + backbones.remark)
    settings |= vision.fine_tuned_backbone(config, given, images)
    settings |= config.fine_tuning_plan(images.count)
    return Choice(settings, f"{reason}. It is then fine-tuned while that gains.{backbones.remark}")
