"""`lockstep cache`: what the cache holds, and pruning it."""

import time
from datetime import datetime
from typing import Annotated

from typer import Option

from common.core.cache_folder import CacheEntry, cache_folder, entries, entries_in_use
from common.core.console import notice
from common.core.errors import UserError
from common.core.progress import print_table


def cache(
    prune: Annotated[bool, Option("--prune", help="Remove all that no live command uses.")] = False,
    older_than: Annotated[
        float | None, Option(min=0, help="Prune only what has not been used for so many days.")
    ] = None,
) -> None:
    """Show what the cache holds. All of it is made again when it is needed."""
    if older_than is not None and not prune:
        raise UserError("--older-than needs --prune.")
    if not cache_folder().is_dir():
        return notice(f"There is no cache in {cache_folder()}.")
    with entries_in_use() as in_use:
        if prune:
            before = time.time() - 86_400 * (older_than or 0)
            unused = [e for e in entries() if e.name not in in_use and e.last_used <= before]
            for entry in unused:
                entry.remove()
            notice(f"Removed {_size(unused)}.")
        found = list(entries())
    kinds: dict[str, list[CacheEntry]] = {}
    for entry in found:
        if entry.size:
            kinds.setdefault(entry.kind, []).append(entry)
    rows = [
        (
            kind,
            _size(entries),
            _size([entry for entry in entries if entry.name in in_use]),
            f"{datetime.fromtimestamp(max(entry.last_used for entry in entries)):%Y-%m-%d %H:%M}",
        )
        for kind, entries in sorted(kinds.items())
    ]
    if rows:
        print_table([("what", "size", "in use", "last used"), *rows])
    notice(f"{cache_folder()} holds {_size(found)}.")


def _size(some: list[CacheEntry]) -> str:
    size = sum(entry.size for entry in some)
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
