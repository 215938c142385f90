"""Which value a setting gets. From weakest to strongest:

1. the class's default
2. the preset's
3. what `Config.implied` derives from other settings
4. what the `auto` preset has chosen from the data
5. an earlier run's: all settings of the run that is resumed, or the shape of `--init-from`
6. what the user gives: a file's values, then the flags
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

Values = Mapping[str, Any]

ALTERNATIVES = (("steps", "epochs"), ("micro_batch_size", "gradient_accumulation_steps"))
"""Two ways to say one thing. Giving one of them cancels what a weaker layer said of the other."""


def resolve(
    kind: Any, given: Values, chosen: Values | None = None, earlier: Values | None = None
) -> dict[str, Any]:
    """Return the values of a `Config` class. Until `auto` has chosen, it has those of `small`."""
    explicit = (chosen or {}, earlier or {}, given)
    stated = merge(*explicit)
    preset = kind.usual_preset(stated)
    if preset == "auto":
        preset = explicit[0].get("preset", preset)
    defaults = kind.presets.get(preset, {})
    draft = kind.model_construct(**_typed(kind, merge(defaults, stated, {"preset": preset})))
    implied = draft.implied({name for layer in explicit for name in layer})
    return merge(defaults, implied, *explicit, {"preset": preset})


def merge(*layers: Values) -> dict[str, Any]:
    """Let each layer overrule those before it."""
    values: dict[str, Any] = {}
    for layer in layers:
        for pair in ALTERNATIVES:
            if any(layer.get(name) is not None for name in pair):
                values |= dict.fromkeys(pair)
        values |= layer
    return values


def _typed(kind: Any, values: Values) -> dict[str, Any]:
    """Convert each value by itself. A wrong one is left for the whole class to report."""
    typed = {}
    for name in values.keys() & kind.model_fields.keys():
        with suppress(ValidationError):
            typed[name] = _adapter(kind, name).validate_python([values[name]])[0]
    return typed


@cache
def _adapter(kind: Any, name: str) -> TypeAdapter[Any]:
    """Return the validator of one setting, inside a tuple so that it takes the class's rules."""
    field = kind.model_fields[name]
    annotation: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(tuple[annotation], config=kind.model_config)
