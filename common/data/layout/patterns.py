"""`--pattern`: what the parts of a file's path mean."""

import re
import unicodedata
from collections import defaultdict

from common.core.errors import UserError

FIELDS = ("label", "speaker", "split", "group")


class Pattern:
    """`*` stands for any part of one name, `**` for any folders, and `{label}` for a label."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._fields: list[str] = []
        expression = ""
        for piece in re.split(
            r"(\{[^{}]*\}|\*\*/?|\*)", unicodedata.normalize("NFC", text).removeprefix("./")
        ):
            if piece.startswith("{"):
                self._fields.append(piece[1:-1])
                expression += "([^/]+?)"
            else:
                expression += {"*": "[^/]*?", "**": ".*", "**/": "(?:.*/)?"}.get(
                    piece, re.escape(piece)
                )
        if not self._fields or not set(self._fields) <= set(FIELDS):
            names = ", ".join(f"{{{name}}}" for name in FIELDS)
            raise UserError(
                f"--pattern cannot be {text}: it must hold some of {names}, as in "
                "'{split}/{label}/*'."
            )
        # Folders that wrap the data, and the file's suffix, may be left out.
        self._expression = re.compile(rf"(?:.*?/)??{expression}(?:\.\w+)?", re.DOTALL)

    def gives(self, name: str) -> bool:
        return name in self._fields or (name == "label" and "speaker" in self._fields)

    def read(self, path: str) -> dict[str, str] | None:
        """Return a path's fields, a repeated one joined, or None if it does not fit."""
        if not (match := self._expression.fullmatch(path)):
            return None
        parts: dict[str, list[str]] = defaultdict(list)
        for name, value in zip(self._fields, match.groups(), strict=True):
            parts[name].append(value)
        return {name: "/".join(values) for name, values in parts.items()}
