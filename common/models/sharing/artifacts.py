"""`model/` as a W&B artifact, and references to one wherever a run may be named."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from common.core.console import notice
from common.core.storage import expand_home
from common.models.sharing.hub import HUB_REFERENCE, download_model
from common.models.sharing.wandb_account import asking_wandb

# pathlib makes one slash of a scheme's two.
REFERENCE = re.compile(
    r"(?P<scheme>wandb(-artifact)?:/+)?(?P<name>([^/:]+/){1,2}[\w.-]+(:[\w.-]+)?)"
)


def log_model(run: Any, folder: Path, step: int) -> str:
    """Store `model/` as a new version of the run's artifact, and return its reference."""
    import wandb

    name = re.sub(r"[^\w.-]", "-", f"model-{run.id}", flags=re.ASCII)
    artifact = wandb.Artifact(name, "model", metadata={"recipe": run.job_type, "step": step})
    artifact.add_dir(str(folder))
    run.log_artifact(artifact, aliases=["latest", f"step-{step}"])
    if not run.offline:
        artifact.wait()  # which raises if the upload failed
    return f"wandb://{run.entity or 'ENTITY'}/{run.project}/{name}:latest"


def local_path(source: str | Path) -> Path:
    """Return `source` as a path. `hf://TEAM/NAME` and `wandb://...` are downloaded first.

    Where no file has the name of a W&B artifact, either its scheme or its alias may be left out.
    """
    text = str(source).replace("\\", "/")  # as it was typed, before it became a path on Windows
    if on_hub := HUB_REFERENCE.fullmatch(text):
        return download_model(on_hub["name"], on_hub["revision"])
    path, match = expand_home(source), REFERENCE.fullmatch(text)
    if path.exists() or not match or not (match["scheme"] or ":" in match["name"]):
        return path
    name = match["name"]
    return _download(name if ":" in name else f"{name}:latest")


@cache
def _download(name: str) -> Path:
    from common.core.cache_folder import cache_folder, digest_of, locked

    with asking_wandb(f"fetch the W&B artifact {name}") as wandb:
        artifact = wandb.Api(timeout=30).artifact(name, type="model")
        folder = cache_folder() / f"model-{digest_of(artifact.digest)}"
        with locked(folder):
            artifact.download(str(folder))  # which checks, and keeps, the files that are there
        notice(f"Using {name}, which is version {artifact.version}.")
    return folder
