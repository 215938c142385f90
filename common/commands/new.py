"""`lockstep new`: a recipe of one's own to start from."""

import keyword
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated

from typer import Argument

from common.commands.catalogue import recipe_files, shipped
from common.core.console import notice
from common.core.errors import UserError
from common.core.storage import write_file


def new(name: Annotated[str, Argument(help="The recipe's name, such as house_prices.")]) -> None:
    """Write NAME.py here: a small recipe that trains, resumes and logs as it is."""
    name = name.removesuffix(".py")
    file = Path(f"{name}.py")
    if not re.fullmatch(r"[A-Za-z][\w-]{0,39}", name, re.ASCII) or keyword.iskeyword(name):
        raise UserError(f"NAME cannot be {name}: it must be a word such as house_prices.")
    if file.exists() or file.is_symlink():
        raise UserError(f"{file} exists already. Choose another name.")
    if name in recipe_files():
        raise UserError(f"{name} is the name of a shipped recipe. Try my_{name}.")
    if hides_a_module(name):
        raise UserError(f"{file} would hide Python's module {name} from the recipe. Try my_{name}.")
    template = (shipped("templates") / "my_recipe.py").read_text(encoding="utf-8")
    write_file(file, template.replace("my_recipe", name))
    notice(f"Wrote {file}. Try:\n  accelerate launch {file}\n  lockstep verify ./{file}")


def hides_a_module(name: str) -> bool:
    """Whether a script of this name would hide a module, as its folder comes first on the path."""
    elsewhere = [folder for folder in sys.path if Path(folder).absolute() != Path.cwd()]
    spec = PathFinder.find_spec(name, elsewhere)
    return name in (*sys.stdlib_module_names, "common", "recipes") or bool(spec and spec.origin)
