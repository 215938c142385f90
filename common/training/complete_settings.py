"""Completing settings with what only the data or an earlier run can tell."""

from collections.abc import Mapping
from typing import TypeVar

from common.core.console import notice
from common.data.reading import with_changed_reading
from common.data.splits.holding_out import folding
from common.models.trained_on import Ancestry
from common.run.earlier_run import inherited_settings, resumed_settings
from common.run.folder import RunFolder
from common.settings.config import Config, Values
from common.settings.files import make_config

C = TypeVar("C", bound=Config)


def open_layers(config: Config, folder: RunFolder | None = None) -> dict[str, Values]:
    """Return the layers `chosen` and `earlier` of `resolve`. `auto` looks at the data only once."""
    kind = type(config)
    given = config.given_values
    if folder and folder.stored:
        chosen = {"preset": folder.stored.preset} if config.preset == "auto" else {}
        return {"chosen": chosen, "earlier": resumed_settings(folder.stored, given)}
    earlier = inherited_settings(kind, given)
    is_whole = kind.model_fields.keys() <= given.keys()  # as a run's config.yaml is
    if config.preset != "auto" or is_whole:
        return {"chosen": {}, "earlier": earlier}
    draft = with_layers(config, {"earlier": earlier})
    with folding(draft):
        choice = draft.choose(given.keys() | earlier.keys())
    notice(f"auto: {choice.reason}")
    return {"chosen": choice.settings, "earlier": earlier}


def with_layers(config: C, layers: Mapping[str, Values]) -> C:
    """Resolve the settings again, with these layers beneath what the user has given."""
    resolved = make_config(
        type(config), config.given_values, chosen=layers.get("chosen"), earlier=layers["earlier"]
    )
    resolved._reading = config._reading
    return resolved


def completed(config: C) -> C:
    """Return the settings of a new run, for a command that has no run folder."""
    config = with_layers(config, open_layers(config))
    return with_changed_reading(config, ancestry=Ancestry.of(config))


def with_changes(config: C, changes: Values) -> C:
    """Return the settings with values as JSON holds them, which has lists and no tuples."""
    update = {n: tuple(value) if isinstance(value, list) else value for n, value in changes.items()}
    return config.model_copy(update=update)
