"""`lockstep push`: a model and its card, on the Hugging Face Hub."""

import json
from typing import Annotated

import safetensors.torch
from typer import Option

from common.cli.catalogue import RecipeFile, recipe_of_run
from common.cli.commands import Run
from common.core.console import notice
from common.core.errors import UserError
from common.models.exported import WEIGHTS
from common.models.sharing import HUB_REFERENCE, upload_model
from common.run.export.card import CARD
from common.run.export.model_folder import card_of, public_config
from common.settings.files import to_yaml


def push(
    run: Run,
    repo: Annotated[str, Option(help="The repository, as TEAM/NAME.")],
    public: Annotated[bool, Option("--public", help="Let anyone see it.")] = False,
    script: RecipeFile = None,
) -> None:
    """Upload a run's model and its card, without local paths. It is private unless you say so."""
    reference = HUB_REFERENCE.fullmatch(repo if repo.startswith("hf:") else f"hf://{repo}")
    if not reference or reference["revision"]:
        raise UserError(f"--repo cannot be {repo}: it must be TEAM/NAME.")
    saved = recipe_of_run(run, script).open(run)
    files = {
        WEIGHTS: safetensors.torch.save(saved.weights),
        "model.json": json.dumps(saved.about, indent=2).encode(),
        "config.yaml": to_yaml(public_config(saved)).encode(),
        CARD: card_of(saved).encode(),
    }
    upload_model(reference["name"], files, public)
    notice(f"Pushed hf://{reference['name']}, which is {'public' if public else 'private'}.")
