"""Models on the Hugging Face Hub."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from common.core.errors import UserError, first_line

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
