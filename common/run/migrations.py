"""Reading the run.json and model.json of any format. No other module knows an earlier one.

A record is migrated in memory. It reaches the disk in the new format only when its run goes on.

Format 1 names no script. Its runs come in two kinds: those with `reading: 2` measured the range of
deep images, and subsampled their samples.

Format 2 has no ancestry, and its `model/` holds the user's paths. It took any script in recipes/
for the shipped one.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml

from common.core.console import shell_word
from common.core.errors import UserError
from common.core.storage import read_json
from common.core.urls import is_url
from common.models.exported import read_known_format
from common.models.trained_on import Ancestry, stored_pretrained
from common.run.script import is_released
from common.settings.config import Config
from common.settings.files import make_config, read_config_file

C = TypeVar("C", bound=Config)

SIXTEEN_BITS = [0.0, 65535.0]
"""The pixel range of deep images, before it was measured."""
SETTINGS_BEFORE_FORMAT_2 = {
    "group_related": False,
    "image_fit": "backbone",
    "follow_processor": False,
    "resample": False,
    "pixel_bits": None,
    "tidy_labels": False,
    "slow_down": 1,
    "more_data": [],
    "effort": "quick",
    "image_width": None,
    "erase": 0.0,
    "neck": False,
    "favour_rare": False,
    "give_up_at": None,
    "doubt_labels": False,
    "flag_unknown": False,
    "background": False,
    "unlabelled_data": None,
    "adapter": False,
    "teacher": None,
    "neighbours": 6,
    "time_gap": 0,
    "policy": None,
}
SETTINGS_BEFORE_FORMAT_3 = {
    "augmented_copies": False,
    "match_length": False,
    "true_class_probabilities": True,
    "check_labels": False,
    "bands": "rgb",
    "split_characters": False,
    "second_backbone": None,
    "classes": None,
    "use_names": False,
    "captions": False,
    "pad_seconds": 0.0,
    "text_encoder": None,
    "caption_temperature": 0.05,
    "best_by_probe": False,
    "consensus": False,
    "bridge_dropout": None,
    "unknown_by_ridge": False,
    "fast_jpeg": False,
    "layer_groups": 0,
    "wise_ft": 0.0,
}
ADDED_SETTINGS = SETTINGS_BEFORE_FORMAT_2 | SETTINGS_BEFORE_FORMAT_3
"""What a run did before these settings existed. Their defaults would make it another experiment."""


def earlier_defaults(kind: type[Config], values: Collection[str]) -> dict[str, Any]:
    """Return the settings that a run's stored `values` lack, as that run had them."""
    added = ADDED_SETTINGS.items()
    return {name: was for name, was in added if name in kind.model_fields and name not in values}


def stored_config(kind: type[C], file: Path) -> C:
    """Return the settings that a run has stored."""
    values = read_config_file(kind, file)
    values |= earlier_defaults(kind, values)
    return make_config(kind, values, origins=dict.fromkeys(values, file))


def given_config(kind: type[Config], file: Path) -> dict[str, Any]:
    """Return the values of `--config`. A run's own file, which has them all, repeats that run."""
    values = read_config_file(kind, file)
    is_whole = Config.model_fields.keys() - ADDED_SETTINGS.keys() <= values.keys()
    return values | earlier_defaults(kind, values) if is_whole else values


def read_record(file: Path, run: Path) -> dict[str, Any]:
    """Return a run.json or model.json in today's format. `run` is how messages name it."""
    record = read_known_format(file, run)
    if record["format"] == 1:
        migrate = _run_of_format_1 if file.name == "run.json" else _model_of_format_1
        record = migrate(record) | {"format": 2, "script": None}
    if record["format"] == 2:
        record = _of_format_2(record, file) | {"format": 3}
    return record


def _of_format_2(record: dict[str, Any], file: Path) -> dict[str, Any]:
    script = record.get("script")
    if script and script.get("is_shipped") and not is_released(script.get("digest")):
        script["is_shipped"] = False  # it was edited in place
    if file.name == "model.json" and file.with_name("config.yaml").is_file():
        settings = yaml.safe_load(file.with_name("config.yaml").read_bytes())
        local = {n: v for n, v in settings.items() if isinstance(v, str) and not is_url(v)}
        record["pretrained"] = stored_pretrained(file.parent, record, Ancestry.of(local.items()))
        record["holds_paths"] = True
    return record


def _run_of_format_1(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("finds_frozen", None)
    if record.pop("reading", 1) == 1:
        record |= {"keeps_all_samples": True, "pixel_range": SIXTEEN_BITS}
    return record | {"earlier_readers": True}


def settled_reading(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a run of format 1 took as given about its data, and a new run measures."""
    return {"pixel_range": tuple(record["pixel_range"])} if "pixel_range" in record else {}


def _model_of_format_1(record: dict[str, Any]) -> dict[str, Any]:
    reads_images = record.get("recipe") in ("classifier", "moco", "retrieval")
    if reads_images and isinstance(record.get("assets"), dict):
        record["assets"].setdefault("pixel_range", SIXTEEN_BITS)
    return record


def read_search(file: Path, kind: type[Config]) -> dict[str, Any]:
    """Return a search's trials.json, or nothing if there is none.

    `implied` holds the settings that every trial of an earlier release's search had unasked.
    """
    if not file.exists():
        return {}
    record = read_json(file)
    if "space" not in record:
        implied = earlier_defaults(kind, [*record["search"], "more_data"])
        if "max_seconds" in record["search"]:
            implied["max_seconds"] = record["search"]["max_seconds"]
        record["search"] |= implied
        record |= {"space": kind.recipe, "implied": implied}
    if implied := earlier_defaults(kind, [*record["search"], *SETTINGS_BEFORE_FORMAT_2]):
        record["search"] |= implied
        record["implied"] = record.get("implied", {}) | implied
    return record


@contextmanager
def explaining_earlier_readers(record: dict[str, Any], run: Path) -> Iterator[None]:
    """Add a likely cause, and a way on, when a run cannot resume on data that it once read."""
    try:
        yield
    except UserError as error:
        if not record.get("earlier_readers"):
            raise
        raise UserError(
            f"{error}\nAn earlier Lockstep started this run, and read its data by fewer "
            "rules. If the files are the same, they now read otherwise, as `inspect` shows. The "
            f"model still works. To go on from its weights, give --init-from {shell_word(run)} and "
            "another --output."
        ) from None
