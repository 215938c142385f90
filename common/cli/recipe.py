"""A recipe's command line: training, its other commands, and exit statuses."""

import atexit
import gc
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from common.cli.commands import (
    as_command,
    evaluator_of_launch,
    own_options,
    takes_evaluator,
    takes_settings,
)
from common.cli.exit_status import bypass_launchers_pipe, exit_status
from common.cli.flags import (
    invoke,
    normalise_flags,
    parse_settings,
    short_help,
    signature_of,
    with_dashes,
)
from common.core.console import is_first_process, never_silent, notice
from common.core.errors import UserError, suggest
from common.core.outputs import Outputs
from common.data.reading import with_reading
from common.models.own_network import FilePredictor, portable_network
from common.run.script import Script
from common.settings.config import Config

if TYPE_CHECKING:
    from torch import nn

    from common.data.reading import Reading
    from common.models.exported import Exported
    from common.models.portable import Portable
    from common.training.task import Task

C = TypeVar("C", bound=Config)
Command = TypeVar("Command", bound=Callable[..., None])


INSPECT = "Show what training would read. It takes training's flags; --output may name a .png."
FIND_LR = "Suggest a learning rate. It takes training's flags; --output may name a .png."
BUILT_IN = {"inspect": INSPECT, "find-lr": FIND_LR}


class Recipe(Generic[C]):
    """A recipe's command line, made from its settings and its `build` function.

    With no command it trains. `restore` makes the trained network from an export, without the
    data, for `load_model`. `predictor` makes what `load_predictor` returns, and `portable` what
    `lockstep export` writes; by default both take the network's own tensors. `commands` are
    functions such as `command` takes.
    """

    def __init__(
        self,
        settings: type[C],
        build: Callable[[C], "Task"],
        restore: "Callable[[Exported[C]], nn.Module] | None" = None,
        predictor: "Callable[[Exported[C]], Any] | None" = None,
        portable: "Callable[[Exported[C], Reading], Portable] | None" = None,
        commands: Sequence[Callable[..., None]] = (),
    ) -> None:
        self.predictor: Callable[[Exported[C]], Any] = predictor or FilePredictor
        self.portable = portable or portable_network
        self.settings = settings
        self.build = build
        self.restore = restore
        self.commands = {function.__name__: function for function in commands}
        self.script = Script.of(settings, build)

    def command(self, function: Command) -> Command:
        """Add a command, whose arguments typer reads from the function's signature.

        A parameter of the type `Exported` becomes RUN. One of the type `Reading` gets the flags of
        the readers, and one of the type `Outputs` gets `--overwrite`. A function of the settings,
        and then of any `Outputs`, gets training's flags. With a parameter of the type `Evaluator`,
        every process runs the function, and only the main one should write.
        """
        self.commands[function.__name__] = function
        return function

    def main(self, arguments: Sequence[str] | None = None, program: str | None = None) -> None:
        """Train, or run the command that the first argument names."""
        arguments = sys.argv[1:] if arguments is None else arguments
        program = program or sys.argv[0]
        atexit.register(gc.freeze)  # or the exit spends a second sweeping torch's objects
        bypass_launchers_pipe()
        with (
            exit_status(),
            never_silent() if self._is_busy_when_silent(arguments) else nullcontext(),
        ):
            if not self.is_command(arguments):
                config = self.parse(arguments, program)
                _announce(config)
                from common.training.fit import fit

                fit(config, self.build, owns_process=True)
            else:
                self._run_command(arguments[0], arguments[1:], f"{program} {arguments[0]}")

    def _is_busy_when_silent(self, arguments: Sequence[str]) -> bool:
        """Whether silence means work. A user's own command may be waiting for input."""
        command = self.commands.get(arguments[0]) if arguments else None
        return command is None or command.__module__.startswith("common.")

    def _run_command(self, name: str, arguments: Sequence[str], program: str) -> None:
        outputs = Outputs()
        if name == "find-lr":  # which all processes run, as they would train
            config = self.parse(arguments, program, FIND_LR, outputs)
            _announce(config)
            from common.cli.inspection import find_lr

            find_lr(config, self.build, outputs)
        elif name in self.commands:
            function = self.commands[name]
            if not (is_first_process() or takes_evaluator(function)):
                return
            if takes_settings(function):
                self._run_with_settings(function, arguments, program)
            else:
                invoke(as_command(function, self.open), with_dashes(arguments), program)
        elif is_first_process():
            config = self.parse(arguments, program, INSPECT, outputs)
            _announce(config)
            from common.cli.inspection import inspect_data

            inspect_data(config, self.build, outputs)

    def _run_with_settings(
        self, function: Callable[..., None], arguments: Sequence[str], program: str
    ) -> None:
        outputs = Outputs()
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        kinds = [p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY][1:]
        about = function.__doc__ or ""
        config, values = self._parse(
            arguments, program, about, outputs if Outputs in kinds else None, own_options(function)
        )
        _announce(config)
        config = with_reading(config, self.script.program, results=outputs.named)
        with evaluator_of_launch() if takes_evaluator(function) else nullcontext() as evaluator:
            others = [outputs if kind is Outputs else evaluator for kind in kinds]
            function(config, *others, **values)

    def uses_all_processes(self, command: str) -> bool:
        """Whether one of the recipe's commands shares its work out over a launch's processes."""
        return command in self.commands and takes_evaluator(self.commands[command])

    def is_command(self, arguments: Sequence[str]) -> bool:
        """Whether the arguments start with a command. An unknown one is refused."""
        if not arguments or arguments[0].startswith("-"):
            return False
        if arguments[0] not in (known := [*self.commands, *BUILT_IN]):
            hint = suggest(arguments[0], known) or " To train on data, give it as --data."
            raise UserError(f"{self.settings.recipe} has no command {arguments[0]}.{hint}")
        return True

    def parse(
        self,
        arguments: Sequence[str],
        program: str = "lockstep",
        about: str = "",
        outputs: Outputs | None = None,
    ) -> C:
        """Return the settings that training flags ask for. `--help` prints and exits.

        Any `outputs` are told of `--overwrite`, and of the data that they must not replace.
        """
        return self._parse(arguments, program, about, outputs, ())[0]

    def _parse(
        self,
        arguments: Sequence[str],
        program: str,
        about: str,
        outputs: Outputs | None,
        options: Sequence[inspect.Parameter],
    ) -> tuple[C, dict[str, Any]]:
        """Return the settings, and the values of a command's own `options`."""

        def train(config: Path | None, **flags: Any) -> tuple[C, dict[str, Any]]:
            values = {option.name: flags.pop(option.name) for option in options}
            if outputs and "overwrite" not in self.settings.model_fields:
                outputs.overwrite = flags.pop("overwrite")
            given = {name: value for name, value in flags.items() if value is not None}
            settings = parse_settings(self.settings, given, config)
            if outputs:
                outputs.protect(settings.input_paths)
            return settings, values

        example = f"Example: {program} {self.settings.help_example}"
        parameters = [*signature_of(self.settings, bool(outputs)).parameters.values(), *options]
        train.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        train.__annotations__ = {}
        train.__doc__ = about or f"{inspect.cleandoc(self.settings.__doc__ or '')}\n\n{example}"
        others = {name: function.__doc__ or "" for name, function in self.commands.items()}
        if "--help" in arguments and not about:
            print(short_help(self.settings, program, train.__doc__, others | BUILT_IN))
            sys.exit(0)
        arguments = ["--help" if word == "--help-all" else word for word in arguments]
        arguments = normalise_flags(self.settings, arguments)
        return invoke(train, arguments, program, {} if about else others | BUILT_IN)

    def open(self, run: str | Path) -> "Exported[C]":
        """Open a run that this script made, or its `model/`, a checkpoint or a stored copy."""
        from common.run.export.model_folder import read_export

        def rebuild(saved: "Exported[C]") -> "nn.Module":
            return saved.load_into(self.build(saved.config).model)

        return read_export(Path(run), self.settings, self.script, self.restore or rebuild)


def _announce(config: Config) -> None:
    sources = ", ".join(config.data_sources)
    notice(f"Reading {sources}." if sources else f"Starting {config.recipe}.")
