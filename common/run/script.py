"""Which script made a run. Its weights mean nothing to another one, even if they fit."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from common.core.console import notice, shell_word
from common.core.errors import UserError
from common.core.shipped import PACKAGE, recipe_files
from common.settings.config import Config

RELEASED = {
    "captioning": ("3185321e76fa47bb", "121761a66c76c341", "7304010741a5d919"),
    "classifier": ("b6335793b33130d1", "8b2150cb6ae3d720", "3c5c389ee3ae3200"),
    "moco": ("140f9c27ab703d72", "3efc442c987b3ae6", "3db864abdcc9e797"),
    "retrieval": ("eaecdfaf090a22c3", "961aa4ef3bf4a0ec", "4922d1e07e830afb"),
    "vae": ("22bb8c9dc58a73dd", "fe2825bc2c062595", "ec1005af1dce6a92"),
}
"""The digests of each shipped script in every release, and today's last.

A file in recipes/ with any other digest was edited in place, and is the user's own script.
"""


def is_released(digest: str | None) -> bool:
    """Whether a digest is that of a script as some release shipped it."""
    return any(digest in digests for digests in RELEASED.values())


@dataclass(frozen=True)
class Script:
    """A recipe's file. A run stores its name and digest, and never its code or its folder."""

    path: Path | None
    """None for code without a file, as in a notebook."""
    digest: str | None
    is_shipped: bool

    @classmethod
    def of(cls, settings: type[Config], build: Callable[..., Any]) -> "Script":
        """Find the file of `build`, or of the settings where only those are the user's own."""
        while isinstance(build, partial):
            build = build.func
        modules = (sys.modules.get(part.__module__) for part in (build, settings))
        files = (Path(getattr(module, "__file__", None) or "").absolute() for module in modules)
        shipped = recipe_files().get(settings.recipe)
        scripts = []
        for file in (file for file in files if not file.is_relative_to(PACKAGE)):
            if not file.is_file():
                return cls(None, None, False)
            digest = _digest(file)
            is_shipped = bool(shipped and file.name == shipped.name and is_released(digest))
            scripts.append(cls(file, digest, is_shipped))
        return min(scripts, key=lambda script: script.is_shipped, default=cls(None, None, False))

    @property
    def entry(self) -> dict[str, Any]:
        """What run.json and model.json hold of it."""
        file = self.path and self.path.name
        return {"file": file, "digest": self.digest, "is_shipped": self.is_shipped}

    @property
    def program(self) -> str:
        """What follows `lockstep` in a command that uses this script."""
        if self.path is None:
            return "./YOUR_RECIPE.py"
        if self.is_shipped:
            return self.path.stem
        if self.path.is_relative_to(Path.cwd()):
            return f"./{self.path.relative_to(Path.cwd()).as_posix()}"
        return str(self.path)

    def check(self, run: Path, record: Mapping[str, Any], recipe: str) -> None:
        """Refuse a run that another script made. One that was edited or renamed is the same."""
        made_by = record["script"]
        is_fork = record.get("recipe") == recipe or (made_by and self.is_shipped)
        if made_by and is_fork and not self._is(made_by):
            file = made_by["file"]
            if file == self.entry["file"]:
                edited = "This one is" if made_by["is_shipped"] else "It was made by one that was"
                raise UserError(
                    f"{run} needs another version of {file}. {edited} edited, and the other is as "
                    "Lockstep ships it. Restore that version. Keep an edit in a copy, which "
                    f"`lockstep new NAME --template {recipe}` makes."
                )
            if made_by["is_shipped"]:
                maker = f"the shipped {record['recipe']} recipe"
                program = record["recipe"]
            else:
                maker = f"the script {file or 'of a notebook'}"
                program = f"./{file or 'FILE.py'}"
            this_script = f"the shipped {recipe} recipe" if self.is_shipped else self.entry["file"]
            raise UserError(
                f"{run} was made by {maker}, and this is {this_script}. Use `lockstep "
                f"{shell_word(program)}`, or start a new run from its weights with --init-from."
            )
        if record.get("recipe") != recipe:
            raise UserError(
                f"{run} is a run of the {record.get('recipe')} recipe, not of {recipe}."
            )
        if made_by and self.path and not self.is_shipped and made_by["digest"] != self.digest:
            notice(f"{self.path.name} has been edited since it trained {run}.")

    def _is(self, made_by: Mapping[str, Any]) -> bool:
        if made_by["digest"] == self.digest:
            return True
        if made_by["is_shipped"] or self.is_shipped:
            return made_by["is_shipped"] == self.is_shipped
        return None in (made_by["file"], self.path) or made_by["file"] == self.entry["file"]


def _digest(file: Path) -> str:
    return sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
