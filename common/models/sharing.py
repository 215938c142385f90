"""Shared models: on the Hugging Face Hub, or as artifacts of W&B."""

import configparser
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from common.core.console import notice
from common.core.errors import LockstepError, UserError, first_line
from common.core.storage import expand_home

# Whether W&B's service may be used, and using it outside a run. Nothing here prompts.


def has_key() -> bool:
    """Whether W&B has an API key to work with."""
    import wandb

    if wandb.run:  # while which the library does not log in
        return not (wandb.run.offline or wandb.run.disabled) or bool(wandb.run.settings.api_key)
    return bool(wandb.login(prompt=False, verify=False))


def release_service(exit_code: int | None = None) -> None:
    """End W&B's helper process, unless a run of the caller's, as in a notebook, still uses it."""
    import wandb

    if wandb.run is None:
        wandb.teardown(exit_code)


def default_project() -> dict[str, str]:
    """Return the `project` and any `entity` that `wandb init` has set, or else our own project."""
    users = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    here = Path(os.environ.get("WANDB_DIR") or ".")
    settings = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error):  # which W&B reports
        settings.read([folder / "settings" for folder in (users, here / "wandb", here / ".wandb")])
    found = {name: settings.get("default", name, fallback="") for name in ("project", "entity")}
    return {"project": "lockstep"} | {name: value for name, value in found.items() if value}


def is_online() -> bool:
    """Whether W&B's service may be used."""
    return os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled") and has_key()


@contextmanager
def asking_wandb(purpose: str) -> Iterator[Any]:
    """Yield the library, and turn its failures into one message. `purpose` follows "Cannot"."""
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    try:
        if not is_online():
            raise UserError(
                f"Cannot {purpose}: W&B is offline. Run `wandb login`, and leave WANDB_MODE unset."
            )
        yield wandb
    except LockstepError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot {purpose}: {first_line(error)}. Check the name, your access and the "
            f"connection."
        ) from None
    finally:
        with suppress(Exception):
            release_service()


# Models on the Hugging Face Hub.

# pathlib makes one slash of a scheme's two.
HUB_REFERENCE = re.compile(r"hf:/+(?P<name>[\w.-]+/[\w.-]+)(@(?P<revision>.+))?")
MODEL_FILES = ["model.json", "config.yaml", "model.safetensors", "README.md"]
"""Nothing else is fetched, and none of these can hold code."""


@contextmanager
def _asking_hub(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on those of its HTTP library
        raise UserError(
            f"Cannot {action}: {first_line(error)}. Check the name and the connection, and log in "
            "with `hf auth login`."
        ) from None


@cache
def download_model(name: str, revision: str | None) -> Path:
    """Download a model from the Hub, and return its folder."""
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, disable=True)

    with _asking_hub(f"fetch hf://{name}"):
        folder = snapshot_download(
            name, revision=revision, allow_patterns=MODEL_FILES, tqdm_class=Silent
        )
    if not Path(folder, "model.json").is_file():
        raise UserError(f"hf://{name} is not a model of Lockstep's. Name one from `lockstep push`.")
    return Path(folder)


def upload_model(name: str, files: Mapping[str, bytes], is_public: bool) -> None:
    """Put the files into a repository in one commit. It is made if it is not there."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi()
    with _asking_hub(f"push to {name}"):
        api.create_repo(name, private=not is_public, exist_ok=True)
        was_public = not api.repo_info(name).private
    if was_public and not is_public:
        raise UserError(f"{name} is public. Give --public to push there, or name another --repo.")
    with _asking_hub(f"push to {name}"):
        operations = [CommitOperationAdd(path, content) for path, content in files.items()]
        api.create_commit(name, operations, commit_message="Upload a model with Lockstep")
        if is_public and not was_public:
            api.update_repo_settings(name, private=False)


# `model/` as a W&B artifact, and references to one wherever a run may be named.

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
    path = expand_home(source)
    match = REFERENCE.fullmatch(text)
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
