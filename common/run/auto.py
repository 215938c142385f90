"""The `auto` preset's choice: made once from the data, and kept for every resume."""

from collections.abc import Mapping
from typing import Any, TypeVar

from common.core.config import Config
from common.core.console import notice, quietly
from common.data.intake import intake_of, taking_in
from common.run.config_layers import open_choice, with_choice

C = TypeVar("C", bound=Config)


def choose_defaults(config: Config, record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the defaults that `auto` chooses. `record` is the run.json of a run that exists."""
    given = open_choice(config)
    if given is None:
        return {}
    if record:
        return record.get("auto", {"preset": "small"})
    with taking_in(intake_of(config)), quietly():  # `build` will say what the data holds
        choice = config.model_copy().choose(given)
    notice(f"auto: {choice.reason}")
    return choice.settings


def settled(config: C, chosen: Mapping[str, Any] | None = None) -> C:
    """Return the settings with the choice of `auto` in them, which is made now unless given."""
    if open_choice(config) is None:
        return config
    return with_choice(config, choose_defaults(config, {}) if chosen is None else chosen)
