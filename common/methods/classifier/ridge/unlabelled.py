"""The examples of `--unlabelled-data`."""

from dataclasses import replace
from typing import Any

import numpy as np

from common.core.batches import evenly_spaced
from common.core.console import notice
from common.core.errors import UserError
from common.data.examples import Labelled
from common.data.load import DataSplits
from common.data.reading import reading_like_run
from common.encoding.modality import Modality
from common.methods.classifier.data.hints import hints_for_new_data
from common.methods.classifier.data.labels import LabelScheme
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import families_of_items

FEWEST_EXAMPLES = 20
OF_THE_LABELLED = ("table", "label_column", "split_column", "pattern", "data_config")


def read_pool(
    config: InputSettings,
    modality: Modality,
    scheme: LabelScheme,
    splits: DataSplits[Labelled],
    most: int,
) -> Labelled:
    """Read the pool as `predict` would, without labels or relatives of labelled examples."""
    assert config.unlabelled_data
    if config.mode == "gradient":
        raise UserError(
            "--unlabelled-data teaches a linear probe, and this model has none. Give --head "
            "ridge with a pretrained encoder, or for series --network fixed."
        )
    unset: dict[str, Any] = dict.fromkeys(OF_THE_LABELLED)
    options = replace(splits.reading.options, **unset, stream=False)
    assets = {"classes": scheme.classes, "pixel_range": splits.reading.pixel_range}
    reading = reading_like_run(options, config, assets)
    reading.usual_groups = splits.reading.usual_groups
    reading.inherited.add("group_column")
    hints = replace(hints_for_new_data(config, scheme, reading, {}), keeps_order=True)
    parts = modality.read(config.unlabelled_data, hints).values()
    found = Labelled(sorted((item for own in parts for item in own), key=lambda item: item.digest))
    pool = _unrelated(found, splits, config)
    if len(pool) < FEWEST_EXAMPLES:
        raise UserError(
            f"--unlabelled-data has {len(pool)} examples that are not in the other data, and needs "
            f"{FEWEST_EXAMPLES}. Give more, or leave it out."
        )
    remarks = [f"unlabelled: {min(most, len(pool)):,} examples"]
    if len(pool) < len(found):
        remarks.append(f"without {len(found) - len(pool):,} copies, or relatives of scored ones")
    if len(pool) > most:
        remarks.append(f"out of {len(pool):,}")
    notice(", ".join(remarks))
    return Labelled(replace(item, label={}) for item in pool.take(evenly_spaced(len(pool), most)))


def _unrelated(pool: Labelled, splits: DataSplits[Labelled], config: InputSettings) -> Labelled:
    scored = [item for own in (splits.val, splits.test) for item in own or ()]
    known = {item.digest for item in (*splits.train, *scored)}
    pool = Labelled({item.digest: item for item in pool if item.digest not in known}.values())
    if not (config.group_related and scored and pool):
        return pool
    groups = {item.group for item in scored if item.group} if splits.reading.group_name else set()
    is_related = np.array([item.group in groups for item in pool])
    if not (pool[0].window or splits.train.streamed):
        both = [*scored, *pool]
        families = families_of_items(both, (), config)
        is_related |= families[len(scored) :] < len(scored)
    return pool.take(np.flatnonzero(~is_related).tolist())
