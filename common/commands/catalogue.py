"""Finding the recipes, and the other files that Lockstep ships."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from common.commands.recipe import Recipe
from common.core.errors import UserError, suggest
from common.core.storage import read_json
from common.run.artifacts import local_path

PACKAGE = Path(__file__).parent.parent


def shipped(folder: str) -> Path:
    """Return a folder at the top of the checkout, or its copy inside an installed wheel."""
    return (
        PACKAGE / "shipped" / folder if (PACKAGE / "shipped").is_dir() else PACKAGE.parent / folder
    )


def recipe_files() -> dict[str, Path]:
    """Return the shipped recipes' files by name, without importing them."""
    spec = importlib.util.find_spec("recipes")
    folders = list(spec.submodule_search_locations or []) if spec else []
    return {m.name: Path(folders[0], f"{m.name}.py") for m in pkgutil.iter_modules(folders[:1])}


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
    from common.run.export import model_folder

    about = read_json(model_folder(local_path(run)) / "model.json")
    name = str(about.get("recipe") if isinstance(about, dict) else None)
    if name in recipe_files():
        return name
    file = Path(f"{name}.py")
    # A run may come from anyone, and must not be able to name any script to be run.
    if name.isidentifier() and file.is_file() and b"recipe = Recipe(" in file.read_bytes():
        return file
    raise UserError(f"{run} is a run of the {name} recipe. Give that recipe's file too.")
