"""Which search space a search has: the user's, or the one for the model that `auto` chooses."""

from argparse import ArgumentParser
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from common.cli.recipe import Recipe
from common.core.console import flag, notice, quietly
from common.core.errors import UserError
from common.core.shipped import shipped
from common.core.storage import expand_home
from common.data.reading import with_reading
from common.settings.config import Config
from common.settings.files import read_config_file
from common.tools.tuning.space import Space, read_space
from common.training.complete_settings import completed


def choose_space(
    file: Path | None, recipe: Recipe[Any], flags: Sequence[str], name: str | None
) -> tuple[Space, str]:
    """Return the space without what the flags fix, and its name. A resume gives its `name`."""
    settings, given = recipe.settings, _given(recipe.settings, flags)
    if file:
        return read_space(file, settings, given), settings.recipe
    if not (file := _usual_file(settings.recipe)):
        raise UserError(
            f"There is no sweeps/{settings.recipe}.yaml. Give --space, a file like those that "
            "`lockstep configs` copies here."
        )
    general = read_space(file, settings, given & {"data"})
    data = general.fixed.get("data", "")
    if data and not expand_home(data).exists() and "/" not in data.rstrip("/"):
        notice(f"{file} names the data {data}, which is not here, so the demo's is searched on.")
        data = ""
    own_data = {"data": data} if data else {}
    if name is None and not _is_edited(general, settings):
        config = recipe.parse([*flags, *(f"{flag(n)}={value}" for n, value in own_data.items())])
        with quietly():
            name = completed(with_reading(config, recipe.script.program)).sweep_name
    if not (name and _usual_file(name)):
        name = settings.recipe
    space = read_space(_usual_file(name) or file, settings, given | {"data"})
    space.fixed.update(own_data)
    return space, name


def _usual_file(name: str) -> Path | None:
    places = (folder / f"{name}.yaml" for folder in (Path("sweeps"), shipped("sweeps")))
    return next((path for path in places if path.is_file()), None)


def _is_edited(space: Space, settings: type[Config]) -> bool:
    """Whether the user's copy of a shipped file searches something else than that does."""
    file = shipped("sweeps") / f"{settings.recipe}.yaml"
    return file.is_file() and read_space(file, settings, ()).searched != space.searched


def _given(settings: type[Config], flags: Collection[str]) -> set[str]:

    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    config_file = parser.parse_known_args(list(flags))[0].config
    given = set(read_config_file(settings, config_file) if config_file else ())
    names = (word[2:].partition("=")[0] for word in flags if word.startswith("--"))
    given |= {name.removeprefix("no-").replace("-", "_") for name in names}
    if given & {"steps", "epochs", "fit_minutes"}:
        given |= {"steps", "epochs"}
    if "val_data" in given:
        given.add("val_fraction")
    return given
