"""A function as a command.

Its `Exported` becomes RUN, its `Reading` the readers' flags, and its `Outputs` `--overwrite`.
One that takes an `Evaluator` runs in every process, and any other in the first alone.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer

from common.cli.flags import OVERWRITE_FLAG
from common.core.console import flag, notice
from common.core.devices import default_device
from common.core.environment import rank_and_count
from common.core.evaluation import Evaluator
from common.core.outputs import Outputs
from common.core.storage import expand_home
from common.data.reading import Reading, ReadingFlags, reading_like_run
from common.models.exported import Exported
from common.models.prediction import Inference
from common.settings.config import Config

METAVARS = {"cache_gb": "X", "pixel_bits": "N"}
INPUT_FLAGS = ("data", "val_data", "test_data", "source", "target", "gallery", "query")

Run = Annotated[Path, typer.Argument(help="A run folder, its model/ folder, or a W&B artifact.")]


def as_command(
    function: Callable[..., None], open_run: Callable[[Path], Exported[Any]] | None = None
) -> Callable[..., None]:
    """Return the function with a signature that typer can read."""
    signature = inspect.signature(function, eval_str=True)
    kinds = {name: _kind(parameter.annotation) for name, parameter in signature.parameters.items()}
    run = next((name for name, kind in kinds.items() if kind is Exported), None)
    reading = next((name for name, kind in kinds.items() if kind is Reading), None)
    writer = next((name for name, kind in kinds.items() if kind is Outputs), None)
    shared = next((name for name, kind in kinds.items() if kind is Evaluator), None)
    parameters = [
        parameter.replace(name="run", annotation=Run) if name == run else parameter
        for name, parameter in signature.parameters.items()
        if name not in (reading, writer, shared)
    ]
    flags = [flag for flag in _reading_flags() if reading and flag.name not in kinds]
    parameters += [OVERWRITE_FLAG] if writer else []

    def command(**arguments: Any) -> None:
        with evaluator_of_launch() if shared else nullcontext() as evaluator:
            run_with(arguments | ({shared: evaluator} if shared else {}))

    def run_with(arguments: dict[str, Any]) -> None:
        options = ReadingFlags(**{flag.name: arguments.pop(flag.name) for flag in flags})
        data = Reading(options)
        outputs = Outputs(arguments.pop("overwrite") if writer else False)
        outputs.protect([options.table, *_input_paths(arguments)])
        if run and (path := arguments.pop("run")) and open_run:
            notice(f"Opening {path}.")
            saved = arguments[run] = open_run(path)
            outputs.protect(saved.config.input_paths, "the run's training data")
            data = reading_like_run(options, saved.config, saved.assets)
        if writer:
            arguments[writer] = outputs
        elif isinstance(arguments.get("output"), Path):  # a user's command that writes by itself
            outputs.refuse_input(expand_home(arguments["output"]), "--output")
        if reading:
            arguments[reading] = replace(data, results=outputs.named)
        function(**arguments)

    command.__signature__ = inspect.Signature([*parameters, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {}
    command.__doc__ = function.__doc__
    return command


def takes_evaluator(function: Callable[..., None]) -> bool:
    """Whether a command shares its work out over all processes."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return any(parameter.annotation is Evaluator for parameter in parameters)


@contextmanager
def evaluator_of_launch() -> Iterator[Evaluator]:
    """Yield an evaluator on the launcher's processes, or on this one alone."""
    from common.distributed.accelerator import choose_kernels, keep_freed_memory
    from common.distributed.processes import Processes

    config = Config()
    if default_device().type == "cpu":
        keep_freed_memory()
    if rank_and_count()[1] == 1:
        choose_kernels(default_device(), config.exact, config.deterministic)
        yield Inference(default_device())
        return
    processes = Processes(config)
    notice(f"Working in {processes.count} processes.")
    with closing(processes.watchdog):
        yield Inference(processes.device, processes)
        processes.each(lambda: None)  # so that none is taken for lost


def _kind(annotation: Any) -> Any:
    """Return the class of `Class`, `Class[T]` or `Class[T] | None`."""
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    return get_origin(annotation) or annotation


def takes_settings(function: Callable[..., None]) -> bool:
    """Whether it takes training's flags: a `Config`, any `Outputs` and `Evaluator`, and options."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    options = own_options(function)
    kinds = [p.annotation for p in parameters if p not in options]
    kinds = [kind for kind in kinds if kind not in (Outputs, Evaluator)]
    return len(kinds) == 1 and isinstance(kinds[0], type) and issubclass(kinds[0], Config)


def own_options(function: Callable[..., None]) -> list[inspect.Parameter]:
    """Return the flags that such a command adds to training's: its keyword-only parameters."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def _input_paths(arguments: Mapping[str, Any]) -> Iterator[str | Path]:
    for name in INPUT_FLAGS:
        value = arguments.get(name)
        values = value if isinstance(value, list) else [value]
        yield from (path for path in values if isinstance(path, str | Path))


def _reading_flags() -> Iterator[inspect.Parameter]:
    for option in fields(ReadingFlags):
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
