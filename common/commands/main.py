"""The `lockstep` command: any recipe by name, under the user's accelerate config, and the tools."""

import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from common.commands.catalogue import load_recipe, recipe_files
from common.commands.fast_help import answer_without_torch
from common.commands.flags import invoke, with_dashes, with_reading_flags
from common.commands.recipe import exit_status
from common.core.environment import is_launched
from common.core.errors import UserError, suggest

TOOLS = (
    *("compare", "dashboard", "doctor", "configs", "new", "export", "push", "runs", "report"),
    *("pack", "cache"),
)
MODULES = {"pack": "common.packing.command"}
"""The tools that know kinds of data, and so lie above the commands."""
WITH_TRAINING_FLAGS = ("crossval", "tune")
USAGE = """\
Usage: lockstep RECIPE [FLAGS]           train, as `accelerate config` says
       lockstep RECIPE inspect [FLAGS]   show what it would train on
       lockstep RECIPE find-lr [FLAGS]   suggest a learning rate
       lockstep RECIPE COMMAND ...       use a trained model
       lockstep verify RECIPE [FLAGS]    check that processes and resuming change nothing
       lockstep crossval RECIPE [FLAGS]  train on folds and seeds, for a mean and its spread
       lockstep tune RECIPE [FLAGS]      search for good settings
       lockstep export RUN --output DIR  write a model that needs neither torch nor Lockstep
       lockstep push RUN --repo A/B      upload a model to the Hugging Face Hub
       lockstep runs [DIR]               list and rank runs
       lockstep report RUN...            write one page with results, curves, pictures and sounds
       lockstep compare RUN...           set runs' settings, results and curves side by side
       lockstep pack --data A --output B write shards for --stream
       lockstep cache                    show the cache, or prune it
       lockstep dashboard                create the team's W&B workspace
       lockstep doctor                   show what the accelerate config will really do
       lockstep configs                  copy the accelerate configs and sweep files here
       lockstep new NAME                 write a recipe of your own to start from

RECIPE is the path of a recipe's file, or one of: {recipes}
`lockstep RECIPE --help` lists its flags and commands."""


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    with exit_status():
        if name in ("--help", "-h"):
            print(USAGE.format(recipes=", ".join(recipe_files())))
        elif name == "--version":
            print(metadata.version("lockstep-recipes"))
        elif name == "verify":
            _verify(arguments)
        elif name in WITH_TRAINING_FLAGS:
            _run_many(name, arguments)
        elif name in TOOLS:
            tool = getattr(import_module(MODULES.get(name, f"common.commands.{name}")), name)
            tool = with_reading_flags(tool) if name == "pack" else tool
            invoke(tool, with_dashes(arguments), f"lockstep {name}")
        else:
            _run(name, arguments)


def _verify(arguments: Sequence[str]) -> None:
    from common.commands import verify

    if not arguments or arguments[0] in ("--help", "-h"):
        print(f"Usage: lockstep verify RECIPE [its training flags]\n\n{verify.__doc__}")
        return
    recipe, file = load_recipe(arguments[0])
    config = recipe.parse(arguments[1:], f"lockstep verify {arguments[0]}")
    sys.exit(0 if verify.verify(file, config) else 1)


def _run_many(name: str, arguments: Sequence[str]) -> None:
    module = import_module(f"common.commands.{name}")
    if not arguments or {"--help", "-h"} & set(arguments):
        print(f"Usage: lockstep {name} RECIPE [its training flags]\n\n{module.__doc__}")
        return
    getattr(module, name)(arguments[0], arguments[1:])


def _run(name: str, arguments: Sequence[str]) -> None:
    program, known = f"lockstep {name}", recipe_files()
    commands = [*known, *TOOLS, "verify", *WITH_TRAINING_FLAGS]
    if name not in known and "." not in name and (hint := suggest(name, commands)):
        raise UserError(f"There is no recipe {name}.{hint}")
    if name in known and arguments and not is_launched():
        answer_without_torch(lambda: load_recipe(name)[0].check_flags(arguments, program))
    recipe, file = load_recipe(name)
    if not (recipe.is_command(arguments) or is_launched()):
        from common.commands.launch import launch, needs_launcher

        if needs_launcher():
            recipe.parse(arguments, program)  # a wrong value need not wait for the launcher
            return launch(file, arguments)
    recipe.main(arguments, program)


if __name__ == "__main__":
    main()
