"""`lockstep push`: a model and its card, on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Annotated

import safetensors.torch
from typer import Option

from common.commands.catalogue import recipe_of_run
from common.commands.recipe import Run
from common.core.console import notice
from common.core.errors import UserError
from common.run.card import CARD, without_private
from common.run.config_layers import to_yaml
from common.run.export import WEIGHTS, read_export
from common.run.hub import HUB_REFERENCE, upload_model


def push(
    run: Run,
    repo: Annotated[str, Option(help="The repository, as TEAM/NAME.")],
    public: Annotated[bool, Option("--public", help="Let anyone see it.")] = False,
) -> None:
    """Upload a run's model and its card, without local paths. It is private unless you say so."""
    reference = HUB_REFERENCE.fullmatch(repo if repo.startswith("hf:") else f"hf://{repo}")
    if not reference or reference["revision"]:
        raise UserError(f"--repo cannot be {repo}: it must be TEAM/NAME.")
    saved = read_export(Path(run), recipe_of_run(run).settings)
    files = {
        WEIGHTS: safetensors.torch.save(saved.weights),
        "model.json": json.dumps(saved.about, indent=2).encode(),
        "config.yaml": to_yaml(without_private(saved.config)).encode(),
        CARD: saved.card.encode(),
    }
    upload_model(reference["name"], files, public)
    notice(f"Pushed hf://{reference['name']}, which is {'public' if public else 'private'}.")
