"""The model card, and settings that can be shown to others: no local path, and no user's name."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from common.core.console import flag, shell_command
from common.core.shipped import recipe_files
from common.settings.config import Config
from common.settings.sections import ADJUSTABLE, PATH, READING_NAMES

C = TypeVar("C", bound=Config)

CARD, NEW_CARD = "README.md", "README.new.md"
PRETRAINED_PARTS = ("backbone", "encoder", "decoder")
LOCAL = "local/"
MOST_CLASSES = 200
INPUT_FACTS = (
    "channels",
    "channel_names",
    "columns",
    "length",
    "period",
    "profile",
    "offsets",
    "slow_down",
    "pixel_range",
)


def _looks_like_path(value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    with suppress(OSError, ValueError):  # of a text that is too long to be a name
        has_folder = bool(re.search(r"[/\\]", value))
        return has_folder and (
            value[0] in ".~" or Path(value).is_absolute() or Path(value).exists()
        )
    return False


def without_private(config: C) -> C:
    """Return the settings with a placeholder for each path, and without the W&B account."""
    changes: dict[str, Any] = {}
    for name, value in config:
        if name in ("output", "init_from") or name.startswith("wandb_"):
            changes[name] = type(config).model_fields[name].default
        elif value and name in config.marked(PATH):
            changes[name] = name.upper() if isinstance(value, str) else (name.upper(),)
        elif _looks_like_path(value):
            changes[name] = LOCAL + name
    return config.model_copy(update=changes)


def _command(config: Config, program: str) -> str:
    """Return a command with every setting that shapes the run and is not the recipe's default."""
    words = ["lockstep", program]
    usual = {name: field.default for name, field in type(config).model_fields.items()}
    usual |= config.presets.get(config.preset, {}) | config.implied(type(config).model_fields)
    shown = {"preset", *config.marked(PATH), *READING_NAMES, "label_column", "group_column"}
    for name, value in config:
        field = type(config).model_fields[name]
        is_usual = value is None or (value == usual[name] and name not in ("preset", "data"))
        is_incidental = ADJUSTABLE in field.metadata and name not in shown
        if is_usual or is_incidental or (name == "steps" and config.epochs):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), ",".join(map(str, value)) if isinstance(value, tuple) else value]
    return shell_command(words)


def _fenced(text: str, language: str = "") -> str:
    """Put text into a code block that nothing in it can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _pretrained_parts(config: Config, assets: Mapping[str, Any]) -> list[str]:
    """Name them. One of timm's, or a folder beside the user, has no owner in its name."""
    parts = []
    for setting in PRETRAINED_PARTS:
        name, stored = str(getattr(config, setting, "")), assets.get(setting)
        stored = stored if isinstance(stored, dict) else {}
        while "adapted" in stored:
            stored = stored["adapted"]
        model = stored.get("model")
        if stored.get("built_in") == "mobilenet":
            parts.append("timm/mobilenetv3_large_100.ra_in1k")
        elif "/" in name:
            parts.append(name)
        elif isinstance(model, dict):
            is_timms = model.get("model_type") == "timm_wrapper"
            parts.append(f"timm/{name}" if is_timms else LOCAL + setting)
    return parts


def model_card(config: Config, about: Mapping[str, Any], results: Mapping[str, Any]) -> str:
    """Return the card of a model. `about` is its model.json."""
    started_from = bool(config.init_from)
    config, assets = without_private(config), about["assets"]
    parts = _pretrained_parts(config, assets)
    header: dict[str, Any] = {"library_name": "lockstep", "tags": ["lockstep", config.recipe]}
    if on_hub := [name for name in parts if not name.startswith(LOCAL)]:
        header["base_model"] = on_hub
    purpose = (type(config).__doc__ or "").strip().partition("\n")[0]
    size = f"{about['examples']:,}" if "examples" in about else "an unrecorded number of"
    kind = f" ({assets['modality']})" if "modality" in assets else ""
    blocks = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# A model of Lockstep's {config.recipe} recipe",
        f"The recipe's task: {purpose} These are the weights of step {about['step']:,}.",
        "## Data",
        f"It was trained on {size} examples{kind}.",
    ]
    if isinstance(classes := assets.get("classes"), list):
        noun = "numbers" if assets.get("labels") == "regression" else "classes"
        listed = json.dumps(classes[:MOST_CLASSES], ensure_ascii=False)
        blocks += [f"It predicts {len(classes):,} {noun}:", _fenced(listed, "json")]
    if known := {name: assets[name] for name in INPUT_FACTS if assets.get(name)}:
        facts = yaml.safe_dump(known, default_flow_style=True, allow_unicode=True, sort_keys=False)
        blocks += [
            "## Inputs",
            "New inputs are held against these:",
            _fenced(facts.strip(), "yaml"),
        ]
    metrics = [f"{n}: {v:.4g}" for n, v in results.items() if "/" in n and v is not None]
    blocks += [
        "## Results",
        _fenced("\n".join(metrics)) if metrics else "Nothing has been measured.",
    ]
    script = about.get("script") or {"is_shipped": config.recipe in recipe_files()}
    file = None if script["is_shipped"] else script.get("file") or f"{config.recipe}.py"
    command = _command(config, f"./{file}" if file else config.recipe)
    blocks += ["## Training", _fenced(command, "sh")]
    if started_from:
        blocks.append("It started from the weights of another run.")
    blocks.append("## Pretrained parts")
    if parts:
        blocks += ["It contains these, whose own licences apply:", _fenced("\n".join(parts))]
    else:
        blocks.append("It contains none.")
    loader = "load_predictor" if config.card_example else "load_model"
    arguments = f'"THIS_FOLDER", {json.dumps(file)}' if file else '"THIS_FOLDER"'
    lines = [
        f"from common import {loader}\n",
        f'{loader.removeprefix("load_")} = {loader}({arguments})  # or "hf://TEAM/NAME"',
        config.card_example,
    ]
    blocks += ["## Use", _fenced("\n".join(lines).strip(), "python")]
    if file:
        blocks.append("That script is the trainer's own, and is not in this folder.")
    return "\n\n".join(blocks) + "\n"
