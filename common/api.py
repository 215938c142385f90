"""A trained run in one call: its predictor, or its bare network."""

from pathlib import Path
from typing import Any

from common.cli.catalogue import recipe_of_run
from common.cli.recipe import Recipe
from common.core.console import quietly
from common.core.randomness import preserved_random_state


def load_model(run: str | Path, recipe: Recipe[Any] | str | Path | None = None) -> Any:
    """Return the network of a run folder, `model/` folder or W&B artifact, in eval mode.

    Its attribute `exported` has the run's `config`, and `assets` such as the classes. For a recipe
    of your own, give `recipe` or its file, unless that lies in the current folder.
    """
    saved = recipe_of_run(run, recipe).open(run)
    saved.model.exported = saved
    return saved.model


def load_predictor(run: str | Path, recipe: Recipe[Any] | str | Path | None = None) -> Any:
    """Return what turns files, arrays and the like into a trained run's results.

    `run` is a run folder, its `model/`, a checkpoint, `wandb://...` or `hf://TEAM/NAME`. The
    predictor's attribute `exported` has the run's `config` and `assets`.
    """
    with quietly(), preserved_random_state():  # a new network draws its first weights
        recipe = recipe_of_run(run, recipe)
        saved = recipe.open(run)
        predictor = recipe.predictor(saved)
    if hasattr(predictor, "__dict__"):
        predictor.exported = saved
    return predictor
