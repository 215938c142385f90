"""Finding a recipe: by its name, by its file, or by a run that it made."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from typer import Option

from common.cli.recipe import Recipe
from common.core.errors import UserError, suggest
from common.core.shipped import recipe_files
from common.models.sharing import local_path
from common.run.migrations import read_record

RecipeFile = Annotated[
    Path | None, Option("--recipe", help="The script that made the run, if it is not found here.")
]


def load_recipe(name: str) -> tuple[Recipe[Any], Path]:
    """Import a shipped recipe by its name, or any recipe by the path of its file."""
    known = recipe_files()
    file = known.get(name, Path(name))
    if file.suffix != ".py" or not file.is_file():
        hint = suggest(name, known) or f" Choose from {', '.join(known)}, or give a file."
        raise UserError(f"There is no recipe {name}.{hint}")
    if name not in known:
        sys.path.insert(0, str(file.absolute().parent))  # as when Python runs it as a script
    if file.stem in known and file.samefile(known[file.stem]):
        # Under a second module name, pydantic would not find the settings' docstrings.
        module = importlib.import_module(f"recipes.{file.stem}")
    else:
        module = _run_file(file)
    recipe = getattr(module, "recipe", None)
    if not isinstance(recipe, Recipe):
        raise UserError(f"{file} is not a recipe. It needs `recipe = Recipe(Settings, build)`.")
    return recipe, file


def _run_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_recipe_{file.stem}", file.absolute())
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def recipe_of_run(run: str | Path, recipe: Recipe[Any] | str | Path | None = None) -> Recipe[Any]:
    """Return the recipe that is given, or else the one that trained a run."""
    return recipe if isinstance(recipe, Recipe) else load_recipe(str(recipe or _recipe_of(run)))[0]


def _recipe_of(run: str | Path) -> str | Path:
    """Return a shipped recipe's name, or the user's script, in the current folder or recipes/."""
    from common.run.export.model_folder import model_folder

    folder = model_folder(local_path(run))
    about = read_record(folder / "model.json", Path(run))
    name = str(about.get("recipe"))
    script = about["script"] or {"is_shipped": name in recipe_files()}
    if script["is_shipped"] and name in recipe_files():
        return name
    file_name = Path(str(script.get("file") or f"{name}.py")).name
    # A run may come from anyone. It must not bring code along, or name any script to be run.
    own_folder = folder.parent if (folder.parent / "run.json").is_file() else folder
    for file in (Path(file_name), Path("recipes", file_name)):
        is_ours = file.is_file() and not file.resolve().is_relative_to(own_folder.resolve())
        if is_ours and b"recipe = Recipe(" in file.read_bytes():
            return file.absolute()
    raise UserError(
        f"{run} was made by the script {file_name}, which is not in this folder. Give that "
        "recipe's file too: as --recipe, or as the second argument in Python."
    )
