"""Writing files so that a kill or a full disk leaves the old version or the new, never a part."""

import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from common.core.errors import LockstepError, UserError

PARTIAL = ".partial"
REMEDY = "Make room there, or choose a place that can be written to."


@contextmanager
def writing(
    path: Path, kind: type[LockstepError] = LockstepError, remedy: str = REMEDY
) -> Iterator[None]:
    """Turn the system's refusal to write into a message."""
    try:
        yield
    except OSError as error:
        raise kind(
            f"Cannot write {path}: {error.strerror or error}. Nothing saved before is harmed. "
            f"{remedy}"
        ) from None


def expand_home(path: str | Path) -> Path:
    """Expand `~` to the home folder. A name such as `~old.csv`, at which pathlib raises, stays."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def partial_name(path: Path) -> Path:
    """Return a name to write `path` under, which no other writer of it has."""
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}{PARTIAL}")


def remove_partials(folder: Path, name: str = "") -> None:
    """Remove what killed writers left of files named so. No other writer may be at work there."""
    for leftover in folder.glob(f".{name}*{PARTIAL}"):
        with suppress(OSError):
            leftover.unlink()


def write_synced(path: Path, content: bytes) -> None:
    """Write a file, and wait until it is on the disk."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(
    path: Path, kind: type[LockstepError] = LockstepError, remedy: str = REMEDY
) -> Iterator[Path]:
    """Yield a name to write to, which becomes `path` only if all goes well."""
    partial = partial_name(path)
    with writing(path, kind, remedy):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    """Write a file whole or not at all."""
    with replacing(path) as partial:
        write_synced(partial, content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    """Write a value as JSON, whole or not at all."""
    write_file(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file, or raise an error that names it."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Restore it from a copy.") from None


def json_numbers(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity, which JSON lacks, by null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
