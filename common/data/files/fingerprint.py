"""A digest of the files that `--data` names, for a recipe that reads them by itself."""

from hashlib import sha256
from math import ceil
from pathlib import Path

from common.core.cache_folder import digest_of
from common.core.storage import expand_home
from common.data.files.listing import list_files
from common.data.reading import Reading

BYTES_READ, BYTES_IN_A_BLOCK = 1 << 28, 1 << 16
"""Of more data, evenly spaced blocks are read, and each file's name and size count."""
NO_DATA = (".py", ".pyc", ".ipynb", ".sh", ".log", ".out", ".err", ".md", ".yaml", ".yml", ".lock")
"""Scripts and logs may lie among the data, and change while it stays the same."""


def digest_of_source(source: str) -> str:
    """Digest a file's or a folder's content, wherever it lies. Any other name is taken as it is."""
    path = expand_home(source)
    if not path.exists():
        return digest_of(source)
    files = {"": path}
    if path.is_dir():
        listed = list_files(path, Reading())
        files = {f.name: Path(f.where) for f in listed if f.is_on_disk and f.suffix not in NO_DATA}
    sizes = {name: file.stat().st_size for name, file in files.items() if file.is_file()}
    digest = sha256(repr(sizes).encode(errors="replace"))
    blocks = sum(ceil(size / BYTES_IN_A_BLOCK) for size in sizes.values())
    stride = BYTES_IN_A_BLOCK * (1 + blocks * BYTES_IN_A_BLOCK // BYTES_READ)
    start = 0
    for name, size in sizes.items():
        if start < size:
            with files[name].open("rb") as file:
                for offset in range(start, size, stride):
                    file.seek(offset)
                    digest.update(file.read(BYTES_IN_A_BLOCK))
        start = (start - ceil(size / BYTES_IN_A_BLOCK) * BYTES_IN_A_BLOCK) % stride
    return digest.hexdigest()[:16]
