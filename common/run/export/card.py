"""The model card, and settings that can be shown to others: no local path, and no user's name."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import yaml

from common.core.console import flag, shell_command
from common.core.shipped import recipe_files
from common.core.urls import is_url
from common.models.trained_on import LOCAL, PRETRAINED_PARTS, is_hub_id
from common.settings.config import Config
from common.settings.sections import ADJUSTABLE, PATH, READING_NAMES

C = TypeVar("C", bound=Config)

CARD = "README.md"
NEW_CARD = "README.new.md"
MODEL_SETTINGS = (
    *PRETRAINED_PARTS,
    "teacher",
    "text_encoder",
    "sentence_model",
    "word_judge",
    "speaker_judge",
)
"""Settings that may name a Hub model, a folder or a run."""
MAX_CLASSES = 200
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


def _is_private(name: str, value: Any, is_public: Callable[[str], bool]) -> bool:
    """Whether a setting's value shows a folder or an account of the user's."""
    if isinstance(value, tuple | list):
        return any(_is_private(name, part, is_public) for part in value)
    if not isinstance(value, str) or not value:
        return isinstance(value, Path)
    if is_url(value) or re.search(r"""["'](/|~/|[A-Za-z]:\\)""", value):
        return True
    has_folder = bool(re.search(r"[/\\]", value))
    with suppress(OSError, ValueError):  # of a text that is too long to be a name
        if name in MODEL_SETTINGS:
            return not is_public(value) if has_folder else _is_model_folder(value)
        return has_folder and (
            value[0] in ".~" or Path(value).is_absolute() or Path(value).exists()
        )
    return False


def _is_model_folder(name: str) -> bool:
    return any(Path(name, file).is_file() for file in ("config.json", "model.json", "run.json"))


def without_private(config: C, is_public: Callable[[str], bool] = is_hub_id) -> C:
    """Return the settings with a placeholder for each path, and without the W&B account.

    Call it in the folder that training ran in, or say by `is_public` which names are Hub ids.
    """
    changes: dict[str, Any] = {}
    for name, value in config:
        default = type(config).model_fields[name].default
        if name in ("output", "init_from") or name.startswith("wandb_"):
            changes[name] = default
        elif value and name in config.marked(PATH):
            changes[name] = name.upper() if isinstance(value, str) else (name.upper(),)
        elif _is_private(name, value, is_public):
            is_text = isinstance(value, str) and not value.startswith("{")
            changes[name] = LOCAL + name if is_text else _placeholder(name, value, default)
    return config.model_copy(update=changes)


def _placeholder(name: str, value: Any, default: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_placeholder(name, part, LOCAL + name) for part in value)
    return Path(LOCAL + name) if isinstance(value, Path) else default


def _command(config: Config, program: str) -> str:
    """Return a command with every setting that shapes the run and is not the recipe's default."""
    words = ["lockstep", program]
    defaults = {name: field.default for name, field in type(config).model_fields.items()}
    defaults |= config.presets.get(config.preset, {}) | config.implied(type(config).model_fields)
    shown = {"preset", *config.marked(PATH), *READING_NAMES, "label_column", "group_column"}
    for name, value in config:
        field = type(config).model_fields[name]
        is_usual = value is None or (value == defaults[name] and name not in ("preset", "data"))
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


def model_card(config: Config, about: Mapping[str, Any], results: Mapping[str, Any]) -> str:
    """Return a model's card. `config` is from `without_private`, and `about` its model.json."""
    assets = about["assets"]
    parts = about.get("pretrained", ())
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
    if assets.get("labels") == "normal":
        blocks.append("All were normal. It scores how unlike them an input is.")
    elif isinstance(classes := assets.get("classes"), list):
        noun = "numbers" if assets.get("labels") == "regression" else "classes"
        listed = json.dumps(classes[:MAX_CLASSES], ensure_ascii=False)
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
    if about.get("has_init_from"):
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
