"""A function as a command: RUN for its `Exported`, and the readers' flags for its `Reading`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from common.data.reading import Reading, ReadOptions, reading_like_run
from common.models.exported import Exported
from common.settings.config import Config
from common.settings.sections import flag

Run = Annotated[Path, typer.Argument(help="A run folder, its model/ folder, or a W&B artifact.")]


def as_command(
    function: Callable[..., None], open_run: Callable[[Path], Exported[Any]] | None = None
) -> Callable[..., None]:
    """Return the function with a signature that typer can read."""
    signature = inspect.signature(function, eval_str=True)
    kinds = {n: get_origin(p.annotation) or p.annotation for n, p in signature.parameters.items()}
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
        if run and open_run:
            saved = arguments[run] = open_run(arguments.pop("run"))
            data = reading_like_run(options, saved.config, saved.assets)
        function(**arguments, **{reading: data} if reading else {})

    command.__signature__ = inspect.Signature([*parameters, *flags])  # type: ignore[attr-defined]
    command.__annotations__, command.__doc__ = {}, function.__doc__
    return command


def _reading_flags() -> Iterator[inspect.Parameter]:
    for option in fields(ReadOptions):
        if option.name == "group_column":  # only training holds anything out
            continue
        about = typer.Option(
            flag(option.name),
            help=Config.model_fields[option.name].description,
            metavar=" " if option.type is bool else "X" if option.name == "cache_gb" else "TEXT",
            rich_help_panel="Reading data",
        )
        yield inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=Annotated[option.type, about],
        )
