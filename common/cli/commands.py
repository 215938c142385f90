"""A function as a command: RUN for its `Exported`, and the readers' flags for its `Reading`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from common.core.console import flag
from common.core.errors import UserError
from common.core.storage import expand_home
from common.data.reading import Reading, ReadOptions, reading_like_run
from common.models.exported import Exported
from common.settings.config import Config
from common.settings.sections import PATH

METAVARS = {"cache_gb": "X", "pixel_bits": "N"}

Run = Annotated[Path, typer.Argument(help="A run folder, its model/ folder, or a W&B artifact.")]


def as_command(
    function: Callable[..., None], open_run: Callable[[Path], Exported[Any]] | None = None
) -> Callable[..., None]:
    """Return the function with a signature that typer can read."""
    signature = inspect.signature(function, eval_str=True)
    kinds = {name: _kind(own.annotation) for name, own in signature.parameters.items()}
    run = next((name for name, kind in kinds.items() if kind is Exported), None)
    reading = next((name for name, kind in kinds.items() if kind is Reading), None)
    parameters = [
        parameter.replace(name="run", annotation=Run) if name == run else parameter
        for name, parameter in signature.parameters.items()
        if name != reading
    ]
    flags = [flag for flag in _reading_flags() if reading and flag.name not in kinds]

    def command(**arguments: Any) -> None:
        options = ReadOptions(**{flag.name: arguments.pop(flag.name) for flag in flags})
        data = Reading(options)
        if run and (path := arguments.pop("run")) and open_run:
            saved = arguments[run] = open_run(path)
            _protect_training_data(saved, arguments)
            data = reading_like_run(options, saved.config, saved.assets)
        function(**arguments, **{reading: data} if reading else {})

    command.__signature__ = inspect.Signature([*parameters, *flags])  # type: ignore[attr-defined]
    command.__annotations__, command.__doc__ = {}, function.__doc__
    return command


def _kind(annotation: Any) -> Any:
    """Return the class of `Class`, `Class[T]` or `Class[T] | None`."""
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    return get_origin(annotation) or annotation


def takes_settings(function: Callable[..., None]) -> bool:
    """Whether a command's only parameter is a `Config`, so that it takes training's flags."""
    kinds = [
        own.annotation for own in inspect.signature(function, eval_str=True).parameters.values()
    ]
    return len(kinds) == 1 and isinstance(kinds[0], type) and issubclass(kinds[0], Config)


def _protect_training_data(saved: Exported[Any], arguments: Mapping[str, Any]) -> None:
    """Refuse to write over what the run trained on: a named file, or an older one in a folder."""
    named = (saved.config.paths(name) for name in saved.config.marked(PATH) if name != "output")
    sources = [expand_home(source).resolve() for paths in named for source in paths]
    trained_at = (saved.folder / "model.json").stat().st_mtime
    for name in ("output", "sheet"):
        if not isinstance(path := arguments.get(name), Path) or not expand_home(path).is_file():
            continue
        file = expand_home(path).resolve()
        is_inside = file.stat().st_mtime <= trained_at and set(file.parents) & set(sources)
        if file in sources or is_inside:
            raise UserError(
                f"{flag(name)} {path} would replace the run's training data. Choose another name."
            )


def _reading_flags() -> Iterator[inspect.Parameter]:
    for option in fields(ReadOptions):
        if option.name == "group_column":  # only training holds anything out
            continue
        about = typer.Option(
            flag(option.name),
            help=Config.model_fields[option.name].description,
            metavar=" " if option.type is bool else METAVARS.get(option.name, "TEXT"),
            rich_help_panel="Reading data",
        )
        yield inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=Annotated[option.type, about],
        )
