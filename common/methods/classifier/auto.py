"""What the classifier's `auto` preset chooses."""

from collections.abc import Collection

from common.core.config import Choice, Config, flag
from common.data.loading import training_reading
from common.methods.classifier.modalities import open_modality
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import read_labelled

FEWEST_FOR_A_NETWORK = 2000
"""Below this a network adds little to the fixed features, at many times their cost."""
OF_THE_SMALL_NETWORK = ("width", "distortion", "patience", "init_from")


def choose_classifier(config: InputSettings, given: Collection[str]) -> Choice:
    assert isinstance(config, Config)
    if "network" in given:
        if config.network in ("residual", "inception"):
            return Choice.small(f"--network is {config.network}")
        return Choice({}, f"--network {config.network}, as given.")
    if own := [name for name in OF_THE_SMALL_NETWORK if name in given]:
        return Choice.small(f"{flag(own[0])} is given")
    reading = training_reading(config)
    modality = open_modality(config, config.data, reading=reading)
    if modality.assets["modality"] != "series":
        return Choice.small("it has nothing better for this data")
    count = len(read_labelled(config, modality, reading)[0]["train"])
    if count < FEWEST_FOR_A_NETWORK:
        return Choice(
            {"network": "fixed"},
            f"--network fixed. With {count:,} series, a ridge head on fixed features usually beats "
            "a trained network.",
        )
    return Choice(
        {"network": "blend"},
        f"--network blend. {count:,} series are enough to train a network beside fixed features.",
    )
