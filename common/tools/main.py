"""The `lockstep` command: any recipe by name, under the user's accelerate config, and the tools.

A sub-command's module is imported only when it is used, so that the command starts without torch.
"""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module, metadata
from typing import Annotated

import typer

from common.cli.exit_status import exit_status
from common.core.console import never_silent, quietly
from common.core.environment import is_launched
from common.core.errors import UserError, suggest
from common.core.shipped import recipe_files

PURPOSES = {
    "captioning": "Describe sounds or pictures in words.",
    "classifier": "Classify pictures, sounds or series, estimate numbers, or find anomalies.",
    "moco": "Learn image features without labels, or distil a small encoder.",
    "retrieval": "Find pictures, sounds or series of the same thing, or pictures by a text.",
    "vae": "Say one recording's words in another voice.",
}
TOOLS = {
    "Before and around training": {
        "new": "Write a recipe of your own, or a copy of a shipped one to change.",
        "verify": "Check that processes and resuming change nothing.",
        "tune": "Search for good settings.",
        "crossval": "Train on folds and seeds, for a mean and its spread.",
        "doctor": "Show what the accelerate config will really do.",
        "configs": "Copy the accelerate configs and sweep files here.",
        "pack": "Write shards for --stream.",
        "cache": "Show the cache, or prune it.",
    },
    "After training": {
        "runs": "List and rank runs.",
        "compare": "Set runs' settings, results and curves side by side.",
        "report": "Write one page with results, curves, pictures and sounds.",
        "dashboard": "Create the team's W&B workspace.",
        "serve": "Open a page and an HTTP API on which to try a model.",
        "export": "Write a model that needs neither torch nor Lockstep.",
        "push": "Upload a model to the Hugging Face Hub.",
    },
}
"""A section of the help -> a tool -> what it does."""
MODULES = {
    "tune": "tuning.tune",
    "crossval": "tuning.crossval",
    "serve": "serving.serve",
    "configs": "new",
    "runs": "results",
    "compare": "results",
    "report": "results",
}
"""Where a tool's function lies, if not in a module of its name."""
TAKE_TRAINING_FLAGS = ("verify", "tune", "crossval")
SPEAK_FOR_THEMSELVES = ("serve", "tune", "crossval")
"""A server waits in silence, and the others' runs print from processes of their own."""


def main() -> None:
    """Run the recipe or the tool that the first argument names."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["--help", "-h"]})(_lockstep)
    first, *arguments = sys.argv[1:] or ["--help"]
    names = []

    def add(name: str, about: str, section: str, run: Callable[[Sequence[str]], None]) -> None:
        names.append(name)
        app.command(name, help=about, rich_help_panel=section)(lambda: run(arguments))

    for name in recipe_files():
        add(
            name,
            PURPOSES.get(name, f"Train recipes/{name}.py."),
            "Recipes",
            partial(_run_recipe, name),
        )
    for section, tools in TOOLS.items():
        for name, about in tools.items():
            add(name, about, section, partial(_run_tool, name))
    with exit_status():
        if first not in names and not first.startswith("-"):
            if "." not in first and (hint := suggest(first, names)):
                raise UserError(f"There is no recipe {first}.{hint}")
            add(first, "", "Recipes", partial(_run_recipe, first))
        try:  # a sub-command reads its own flags
            app([first], prog_name="lockstep", standalone_mode=False)
        except typer.TyperException as error:
            raise UserError(f"{error.format_message()} See `lockstep --help`.") from None


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(metadata.version("lockstep-recipes"))
        raise typer.Exit


def _lockstep(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train a recipe as `accelerate config` says, or use a tool.

    COMMAND may also be the path of a recipe's file. A recipe's own --help lists its flags, and its
    commands: `inspect`, `find-lr`, and those that use a trained model.
    """


def load_tool(name: str) -> Callable[..., None]:
    """Import a tool's function."""
    return getattr(import_module(f"common.tools.{MODULES.get(name, name)}"), name)


def _run_tool(name: str, arguments: Sequence[str]) -> None:
    from common.cli.flags import invoke, with_dashes, with_overwrite_flag

    with _without_garbage_collection():
        tool = load_tool(name)
    if name == "pack":
        from common.cli.commands import as_command

        tool = as_command(tool)
    else:
        tool = with_overwrite_flag(tool)
    program = f"lockstep {name}"
    with nullcontext() if name in SPEAK_FOR_THEMSELVES else never_silent():
        invoke(tool, with_dashes(arguments), program, passes_flags_on=name in TAKE_TRAINING_FLAGS)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Imports make many objects and no garbage, and sweeping them takes a fifth of the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run_recipe(name: str, arguments: Sequence[str]) -> None:
    with _without_garbage_collection():
        from common.cli.catalogue import load_recipe
        from common.cli.launch import flags_for_a_command, launch, needs_launcher

        recipe, file = load_recipe(name)
    program = f"lockstep {name}"
    if not (is_launched() or {"--help", "--help-all"} & set(arguments)):
        if not recipe.is_command(arguments):
            with quietly():
                recipe.parse(arguments, program)  # a wrong value need not wait for the launcher
            if needs_launcher():
                return launch(file, arguments)
        elif recipe.uses_all_processes(arguments[0]) and (flags := flags_for_a_command()):
            return launch(file, arguments, flags)
    recipe.main(arguments, program)


if __name__ == "__main__":
    main()
