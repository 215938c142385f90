"""The frozen encoder that `auto` would start from, for commands that have no trained run."""

from typing import Any

from torch import Tensor

from common.audio import auto as audio
from common.core.devices import default_device
from common.core.evaluation import Evaluator
from common.data.reading import training_reading
from common.data.sources.rows_by_split import all_rows, read_source
from common.methods.classifier.data.hints import make_hints
from common.methods.classifier.data.items import Labelled
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.modalities.detection import modality_name
from common.methods.classifier.modalities.interface import Modality
from common.methods.classifier.parts import ModelParts
from common.methods.classifier.ridge.blend import Blend
from common.methods.classifier.ridge.solving import encode_for_head
from common.methods.classifier.settings import InputSettings
from common.vision import auto as vision
from common.vision.data.files import IMAGES

PLAIN_CROPS = {"min_crop": 0.7, "flip": 0, "jitter": 0, "warp": 0}
"""Views that leave nearly any label as it is."""


def with_frozen_encoder(config: InputSettings) -> InputSettings:
    """Return the settings with fixed features of the data's kind, unless they name an encoder."""
    kind, given = modality_name(config), config.given_values
    chosen: dict[str, Any] = {"head": "ridge", "freeze_backbone": True}
    if kind == "series":
        chosen = {"network": "rocket" if config.network == "rocket" else "fixed"}
    elif kind == "audio" and not config.pretrained_part:
        chosen["encoder"] = audio.encoder_for(config.effort)
    elif not config.pretrained_part:
        reading = training_reading(config)
        found = read_source(
            config.data_sources[0], IMAGES, reading, make_hints(config, reading).target
        )
        images = vision.image_statistics([row.file for row in all_rows(found)])
        chosen |= vision.frozen_backbone(config, given.keys() - {"backbone"}, images)
    return config.model_copy(update=chosen | {"views": 0, **PLAIN_CROPS})


class FrozenEncoder:
    """Encodes examples. For series it draws its filters from the `examples`."""

    def __init__(self, config: InputSettings, modality: Modality, examples: Labelled) -> None:
        self.config, self.modality = config, modality
        parts = ModelParts(config, modality, LabelScheme([""], "hard"), examples)
        encoder = parts.fixed_features()
        self.model = Blend(encoder, parts.ridge_shape(encoder), None)

    def __call__(self, items: Labelled, views: int = 0) -> Tensor:
        """Return each example's features, as their mean over it and so many further views."""
        config = self.config.model_copy(update={"views": views})
        evaluator = Evaluator(default_device(), config.seed)
        features = encode_for_head(self.model, config, self.modality, items, evaluator)
        return features.unflatten(0, (1 + views, -1)).mean(0) if views else features
