"""What the retrieval recipe's `auto` preset chooses."""

from collections.abc import Collection, Sequence

from common.core.console import flag
from common.data.files.listing import File
from common.data.reading import training_reading
from common.data.sources.rows_by_split import row_names, training_rows
from common.methods.retrieval.settings import EmbeddingSettings
from common.settings.config import Choice
from common.settings.effort import FEWEST_TUNING_STEPS
from common.settings.files import make_config
from common.vision import auto as vision
from common.vision.data.files import IMAGES
from common.vision.data.images import class_target

SHAPE_THE_HEAD = ("pooling", "attention", "init_from")
TUNING_EPOCHS = 8


def choose(config: EmbeddingSettings, given: Collection[str]) -> Choice:
    target = class_target(config.label_column, needs_classes=True)
    reading = training_reading(config)
    rows = training_rows(config, IMAGES, reading, target)
    files = [row.file for row in rows]
    labels = [{name: 1.0} if name else {} for name in row_names(rows, config.label_column, reading)]
    return vision.with_harmless_views(_model(config, given, files), config, given, files, labels)


def _model(config: EmbeddingSettings, given: Collection[str], files: Sequence[File]) -> Choice:
    if "init_from" in given and config.pooling == "layers":
        return Choice({"freeze_backbone": True, **vision.VIEWS}, "the network of --init-from.")
    own = [name for name in SHAPE_THE_HEAD if name in given]
    if own and config.pooling != "layers":
        return Choice.small(f"{flag(own[0])} is given")
    images = vision.image_statistics(files)
    if small := vision.small_if_better(config, given, images):
        return small
    if config.reads_only_batches:
        return vision.without_features_kept(config, given, images)
    settings = vision.frozen_backbone(config, given, images)
    backbone = settings.get("backbone", config.backbone)
    settings |= {"pooling": "layers", "embedding_size": 512}
    reason = f"{images.count:,} photographs get several layers of {backbone}, whitened by class"
    if not config.tunes(given, images.count):
        return Choice(settings, reason + vision.views_in_words(config, given, settings))
    settings |= vision.tuned_backbone(config, given, images)
    chosen = {name: value for name, value in settings.items() if name not in given}
    draft = make_config(type(config), config.given_values, chosen=chosen)  # for its batch size
    steps = draft.steps_for(images.count, FEWEST_TUNING_STEPS, TUNING_EPOCHS)
    settings |= config.tuning_schedule(steps)
    return Choice(settings, f"{reason}. It is then tuned while that gains on the validation data.")
