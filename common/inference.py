"""`load_model`: a trained network in one call."""

from pathlib import Path
from typing import Any

from common.commands.catalogue import load_recipe, recipe_files
from common.commands.recipe import Recipe
from common.core.errors import UserError
from common.core.storage import read_json
from common.run.artifacts import local_path
from common.run.export import model_folder, read_export


def load_model(run: str | Path, recipe: Recipe[Any] | str | Path | None = None) -> Any:
    """Return the network of a run folder, `model/` folder or W&B artifact, in eval mode.

    Its attribute `exported` has the run's `config`, and `assets` such as the classes. For a recipe
    of your own, give `recipe` or its file, unless that is NAME.py in the current folder.
    """
    if not isinstance(recipe, Recipe):
        recipe, _ = load_recipe(str(recipe or _recipe_of(run)))
    saved = read_export(Path(run), recipe.settings)
    restore = recipe.restore or (lambda saved: saved.load_into(recipe.build(saved.config).model))
    model: Any = restore(saved)
    model.exported = saved
    return model


def _recipe_of(run: str | Path) -> str | Path:
    about = read_json(model_folder(local_path(run)) / "model.json")
    name = str(about.get("recipe") if isinstance(about, dict) else None)
    if name in recipe_files():
        return name
    file = Path(f"{name}.py")
    # A run may come from anyone, and must not be able to name any script to be run.
    if name.isidentifier() and file.is_file() and b"recipe = Recipe(" in file.read_bytes():
        return file
    raise UserError(f"{run} is a run of the {name} recipe. Give load_model that recipe's file too.")
