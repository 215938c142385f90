"""Completing settings with what only the data or an earlier run can tell."""

from collections.abc import Mapping
from typing import TypeVar

from common.core.console import notice
from common.data.reading import with_changed_reading
from common.data.splits.holding_out import folding
from common.distributed.processes import Processes
from common.models.trained_on import Ancestry
from common.run.earlier_run import inherited_settings, resumed_settings
from common.run.folder import RunFolder
from common.settings.config import Choice, Config, Values
from common.settings.files import make_config

C = TypeVar("C", bound=Config)


def open_layers(
    config: Config, folder: RunFolder | None = None, processes: Processes | None = None
) -> dict[str, Values]:
    """Return the layers `chosen` and `earlier` of `resolve`. `auto` looks at the data only once.

    Where `processes` are given, each of them calls this.
    """

    def look_up() -> dict[str, Values]:
        return _stored_layers(config, folder)

    layers = processes.on_main(look_up) if processes else look_up()
    if "chosen" in layers:
        return layers
    draft = with_layers(config, layers)

    def choose() -> Choice:
        with folding(draft):
            return draft.choose(config.given_values.keys() | layers["earlier"].keys())

    if processes is None:
        choice = choose()
    elif reads_in_parallel(config):  # they share the decoding and encoding through the cache
        choice = processes.each(choose)[0]
    else:
        choice = processes.on_main_with_all_cores(choose)
    notice(f"auto: {choice.reason}")
    return layers | {"chosen": choice.settings}


def _stored_layers(config: Config, folder: RunFolder | None) -> dict[str, Values]:
    """Return the layers that need no data. `chosen` is missing where `auto` has yet to choose."""
    kind = type(config)
    given = config.given_values
    if folder and folder.stored:
        chosen = {"preset": folder.stored.preset} if config.preset == "auto" else {}
        return {"chosen": chosen, "earlier": resumed_settings(folder.stored, given)}
    layers: dict[str, Values] = {"earlier": inherited_settings(kind, given)}
    is_whole = kind.model_fields.keys() <= given.keys()  # as a run's config.yaml is
    return layers | {"chosen": {}} if config.preset != "auto" or is_whole else layers


def reads_in_parallel(config: Config) -> bool:
    """Whether all processes read the data at once. What must be downloaded, one fetches first."""
    is_remote = any("://" in str(value) for _, value in config)
    return config.reads_in_parallel and not (is_remote or config.stream)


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
