"""A recipe's command line: training, its other commands, and exit statuses."""

import atexit
import gc
import inspect
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

import typer

from common.commands.flags import (
    invoke,
    normalise_flags,
    signature_of,
    with_dashes,
    with_reading_flags,
)
from common.commands.help import help_row
from common.commands.launcher_output import bypass_launchers_pipe, end_launcher_quietly
from common.core.config import Config
from common.core.console import say
from common.core.environment import is_first_on_its_machine, is_first_process
from common.core.errors import LocalError, LockstepError, Stopped, UserError, suggest
from common.core.streams import surviving_lost_output
from common.run.config_layers import resolve

if TYPE_CHECKING:
    from torch import nn

    from common.core.portable import Portable
    from common.data.reading import Reading
    from common.run.export import Exported
    from common.training.task import Task

C = TypeVar("C", bound=Config)
Command = TypeVar("Command", bound=Callable[..., None])
Call = tuple[Callable[..., Any], list[str], str]
"""A function, the arguments that typer reads for it, and what the user typed before those."""

Run = Annotated[Path, typer.Argument(help="A run folder, its model/ folder, or a W&B artifact.")]
"""The first argument of a recipe's commands."""

SECONDS_FOR_FIRST_PROCESS = 60
INSPECT = "Show what training would read. It takes training's flags; --output may name a .png."
FIND_LR = "Suggest a learning rate. It takes training's flags; --output may name a .png."
BUILT_IN = {"inspect": INSPECT, "find-lr": FIND_LR}


class Recipe(Generic[C]):
    """A recipe's command line, made from its settings and its `build` function.

    With no command it trains. `restore` makes the trained network from an export, without the
    data, for `load_model`. `predictor` makes what `load_predictor` returns, and `portable` what
    `lockstep export` writes.
    """

    def __init__(
        self,
        settings: type[C],
        build: Callable[[C], "Task"],
        restore: "Callable[[Exported[C]], nn.Module] | None" = None,
        predictor: "Callable[[Exported[C]], Any] | None" = None,
        portable: "Callable[[Exported[C], Reading], Portable] | None" = None,
    ) -> None:
        self.predictor, self.portable = predictor, portable
        self.settings, self.build, self.restore = settings, build, restore
        self.commands: dict[str, Callable[..., None]] = {}

    def command(self, function: Command) -> Command:
        """Add a command, whose arguments typer reads from the function's signature."""
        self.commands[function.__name__] = function
        return function

    def main(self, arguments: Sequence[str] | None = None, program: str | None = None) -> None:
        """Train, or run the command that the first argument names."""
        arguments = sys.argv[1:] if arguments is None else arguments
        program = program or sys.argv[0]
        atexit.register(gc.freeze)  # or the exit spends a second sweeping torch's objects
        bypass_launchers_pipe()
        with exit_status():
            if not self.is_command(arguments):
                config = self.parse(arguments, program)
                from common.training.fit import fit

                fit(config, self.build, owns_process=True)
            elif arguments[0] == "find-lr":  # which all processes run, as they would train
                config = invoke(*self._read(arguments, program))
                from common.commands.find_lr import find_lr

                find_lr(config, self.build)
            elif is_first_process():
                config = invoke(*self._read(arguments, program))
                if arguments[0] not in self.commands:
                    from common.commands.inspection import inspect_data

                    inspect_data(config, self.build)

    def check_flags(self, arguments: Sequence[str], program: str) -> None:
        """Exit at `--help`, or at a flag or command that does not exist. Nothing is run."""
        with exit_status():
            invoke(*self._read(arguments, program), only_check=True)

    def is_command(self, arguments: Sequence[str]) -> bool:
        """Whether the arguments start with a command. An unknown one is refused."""
        if not arguments or arguments[0].startswith("-"):
            return False
        if arguments[0] not in (known := [*self.commands, *BUILT_IN]):
            hint = suggest(arguments[0], known) or " To train on data, give it as --data."
            raise UserError(f"{self.settings.recipe} has no command {arguments[0]}.{hint}")
        return True

    def parse(self, arguments: Sequence[str], program: str = "lockstep") -> C:
        """Return the settings that training flags ask for. `--help` prints and exits."""
        return invoke(*self._settings_call(arguments, program, self._help(program)))

    def _read(self, arguments: Sequence[str], program: str) -> Call:
        if not self.is_command(arguments):
            return self._settings_call(arguments, program, self._help(program))
        name, *rest = arguments
        if name in self.commands:
            return with_reading_flags(self.commands[name]), with_dashes(rest), f"{program} {name}"
        return self._settings_call(rest, f"{program} {name}", BUILT_IN[name])

    def _help(self, program: str) -> str:
        about = BUILT_IN | {name: f.__doc__ or "" for name, f in self.commands.items()}
        rows = [help_row(name, text.partition("\n")[0]) for name, text in about.items()]
        blocks = [
            inspect.cleandoc(self.settings.__doc__ or ""),
            f"Example:\n  {program} {self.settings.help_example}",
            "\n".join([f"Other commands, as `{program} COMMAND`:", *rows]),
        ]
        return "\n\n".join(blocks).strip()

    def _settings_call(self, arguments: Sequence[str], program: str, help_text: str) -> Call:
        def train(config: Path | None, **flags: Any) -> C:
            given = {name: value for name, value in flags.items() if value is not None}
            return resolve(self.settings, given, config)

        train.__signature__ = signature_of(self.settings)  # type: ignore[attr-defined]
        train.__annotations__, train.__doc__ = {}, help_text
        return train, normalise_flags(self.settings, arguments), program


@contextmanager
def exit_status() -> Iterator[None]:
    """Turn our own errors into one message and their exit status."""
    try:
        with surviving_lost_output():
            yield
    except LockstepError as error:
        where = ""
        if not is_first_on_its_machine() and not isinstance(error, LocalError):
            # The first process usually has the same error. Its exit makes the launcher end this
            # one in its sleep, so the message appears once; an error of this one's own still shows.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(SECONDS_FOR_FIRST_PROCESS)
            where = f" in process {os.environ['RANK']}"
        with surviving_lost_output():
            say(f"Error{where}: {error}")
        if isinstance(error, UserError):
            end_launcher_quietly()
        sys.exit(error.status)
    except Stopped as stop:
        if not stop.reached_launcher:
            end_launcher_quietly()
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
