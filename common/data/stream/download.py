"""A local copy of what a URL holds, for data that is not streamed."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from common.core.batches import chunks
from common.core.cache_folder import CACHE_REMEDY, cache_folder, digest_of, locked
from common.core.errors import UserError
from common.core.progress import progress
from common.core.storage import replacing, write_json
from common.data.reading import Reading
from common.data.stream.store import BYTES_IN_A_REQUEST, Store, Stored

FILES_AT_ONCE, FILES_BETWEEN_NOTES = 16, 4096


def download(url: str, reading: Reading) -> Path:
    """Fetch the files that are new or changed, and return their folder, or the one file."""
    store = Store(url, reading.patience_seconds)
    if not (files := store.files()):
        raise UserError(f"{url} does not exist, or holds nothing. Check the URL.")
    folder = cache_folder() / f"download-{digest_of(store.url)}"
    copies, note = folder / "files", folder / "versions.json"
    if any(not (copies / f.name).resolve().is_relative_to(copies.resolve()) for f in files):
        raise UserError(f"{url} holds a file whose name leads out of its folder. Rename it.")
    wanted = {file.name: f"{file.size} {file.version}" for file in files}
    with locked(folder):
        had = {}
        with suppress(OSError, ValueError):
            had = json.loads(note.read_bytes())
        had = {name: own for name, own in had.items() if own == wanted.get(name)}
        for file in files:
            if not file.version:  # so its size alone would have to show a change
                had.pop(file.name, None)
        for path in copies.rglob("*"):
            if path.is_file() and path.relative_to(copies).as_posix() not in had:
                path.unlink()
        missing = [file for file in files if not (copies / file.name).is_file()]
        if (size := sum(file.size for file in missing)) > shutil.disk_usage(cache_folder()).free:
            raise UserError(
                f"{url} has {size / 1e9:,.1f} GB, which the cache has no room for. Read shards "
                "with --stream, or name another folder in LOCKSTEP_CACHE."
            )
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool, progress("Fetching", len(missing)) as show:
            for run in chunks(len(missing), FILES_BETWEEN_NOTES):
                some = missing[run.start : run.stop]
                copied = pool.map(lambda file: _copy(store, file, copies / file.name), some)
                for done, name in enumerate(copied, run.start + 1):
                    had[name] = wanted[name]
                    show(done, "files")
                write_json(note, had)
    return copies / files[0].name if files[0].path == store.root else copies


def _copy(store: Store, file: Stored, path: Path) -> str:
    with replacing(path, remedy=CACHE_REMEDY) as partial, partial.open("wb") as copy:
        copy.writelines(store.pieces(file))
        if file.size > BYTES_IN_A_REQUEST:
            store.check_unchanged(file)
    return file.name
