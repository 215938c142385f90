"""The one rule by which commands write files, so that a user's file is never replaced by surprise.

An existing file is replaced only if

- a flag names that very file, and it is neither an input nor a list of labels; or
- Lockstep wrote it, and its content is still what Lockstep wrote.

Anything else is refused before the work starts, unless `--overwrite` is given. An export ships this
module, so it needs only the standard library.
"""

import errno
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.core.csv_output import Cells, write_rows
from common.core.errors import UserError
from common.core.storage import expand_home, replacing, writing

OVERWRITE_HELP = "Replace files that would otherwise be refused."
LABEL_COLUMN = re.compile(r"labels?|class|category|captions?(_?\d+)?")


class Outputs:
    """The files that one command writes. Claim each before the work, and write it afterwards."""

    def __init__(self, overwrite: bool = False) -> None:
        self.overwrite = overwrite
        self.named: dict[Path, str] = {}
        """A file that a flag names -> that flag. The readers refuse to take such a file as data."""
        self._inputs: dict[Path, str] = {}
        """A file or folder that is read -> how a message names it."""
        self._claims: dict[str, str] = {}
        """A claimed file -> what it is made from."""

    def protect(self, inputs: Iterable[str | Path | None], name: str = "the data") -> None:
        """Note files and folders that the command reads, or that its run was trained on."""
        for source in filter(None, inputs):
            self._inputs.setdefault(expand_home(source).resolve(), name)

    def file(
        self, path: Path, suffix: str, flag: str = "--output", is_editable: bool = False
    ) -> Path:
        """Claim the file that a flag names. `is_editable` says that people fill it in."""
        path = expand_home(path)
        self.refuse_input(path, flag, is_editable)
        if path.suffix.lower() != suffix or path.is_dir():
            raise UserError(f"{flag} cannot be {path}: it must name a {suffix} file.")
        if is_editable or _is_list_of_labels(path):
            self._refuse_foreign(path, f"{flag} {path} may hold your own labels or captions")
        _check_writable(path)
        self._reserve(path, flag)
        if not self.overwrite:
            self.named[path.resolve()] = flag
        return path

    def folder(
        self,
        path: Path,
        flag: str = "--output",
        names: Iterable[str] = (),
        data: Iterable[str] = (),
    ) -> Path:
        """Check the folder that a flag names, and claim the files of these `names` in it.

        It must not lie in `data`, where those files would become data.
        """
        path = expand_home(path)
        lies_in_data = any(path.resolve().is_relative_to(expand_home(d).resolve()) for d in data)
        if lies_in_data and not self.overwrite:
            raise UserError(
                f"{flag} {path} lies in the data, and would become data. Choose another."
            )
        if path.is_file():
            raise UserError(f"{flag} cannot be {path}: it must name a folder.")
        _check_writable(path / "file")
        for name in names:
            self.claim(path / name)
        return path

    def claim(self, path: Path, source: str = "", is_editable: bool = False) -> Path:
        """Claim a file that no flag names. `source` is the input that it is made from."""
        if path.is_dir():
            raise UserError(f"{path} is a folder, where a file is to be written. Rename it.")
        self.refuse_input(path, "Writing", is_editable)
        self._refuse_foreign(path, f"{path} is not as Lockstep wrote it, so it may be your own")
        self._reserve(path, source)
        return path

    def refuse_input(self, path: Path, flag: str, is_editable: bool = False) -> None:
        """Refuse to replace an input. Our own earlier result may lie in an input's folder."""
        if self.overwrite:
            return
        real = path.resolve()
        name = self._inputs.get(real)
        is_their_table = path.name.lower() == "metadata.csv"
        if not name and (path.is_file() or is_their_table):
            name = next((self._inputs[p] for p in real.parents if p in self._inputs), None)
            if name and not (is_editable or is_their_table) and is_unchanged_output(path):
                return
        if name:
            raise UserError(f"{flag} {path} would replace {name}. Choose another name.")

    def _refuse_foreign(self, path: Path, problem: str) -> None:
        if os.path.lexists(path) and not (self.overwrite or is_unchanged_output(path)):
            raise UserError(f"{problem}. Choose another place, or give --overwrite to replace it.")

    def _reserve(self, path: Path, source: str) -> None:
        other = self._claims.setdefault(_claim_key(path), source or str(path))
        if other != (source or str(path)):
            raise UserError(f"{other} and {source} would both be {path}. Rename one.")

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """Yield a name to write to, which becomes `path` whole or not at all."""
        if _claim_key(path) not in self._claims:
            self.claim(path)
        with replacing(path, UserError) as partial:
            yield partial
            _remember(path.name, partial)

    def write(self, path: Path, content: bytes | str) -> None:
        """Write bytes, or text as UTF-8."""
        with self.writing(path) as partial:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)

    def write_csv(self, path: Path, header: Cells, rows: Iterable[Cells]) -> None:
        """Write a table row by row. Users' text stays text in a spreadsheet."""
        with (
            self.writing(path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            write_rows(file, header, rows)


def is_unchanged_output(path: Path) -> bool:
    """Whether Lockstep wrote a file of this name with exactly this content."""
    try:
        return path.is_file() and _receipt(path.name, path).exists()
    except OSError:
        return False


def _receipt(name: str, file: Path) -> Path:
    """Return the empty file in the cache whose existence says that we wrote this content.

    Times would not do, since copying changes them. If the cache is lost, more is refused.
    """
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, lambda: hashlib.sha256(os.fsencode(name) + b"/"))
    cache = expand_home(os.environ.get("LOCKSTEP_CACHE") or "~/.cache/lockstep")
    return cache / "written" / digest.hexdigest()[:2] / digest.hexdigest()[2:32]


def _remember(name: str, file: Path) -> None:
    """Leave the receipt before the file takes its place, so that no failure comes between."""
    receipt = _receipt(name, file)
    try:
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a read-only cache must stop no command
            raise


def _claim_key(path: Path) -> str:
    """Spell a path as a file system that ignores case would."""
    return str(path.absolute()).casefold()


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    with writing(path, UserError):
        tempfile.TemporaryFile(dir=folder).close()


def _is_list_of_labels(path: Path) -> bool:
    """Whether a table's header is that of labels or captions, and not that of predictions."""
    columns: set[str] = set()
    if path.suffix.lower() == ".csv":
        with suppress(OSError), path.open("rb") as file:
            header = file.readline(1 << 20).replace(b"\0", b"").decode(errors="ignore").lower()
            columns = set(re.findall(r"\w+", header))
    has_labels = any(map(LABEL_COLUMN.fullmatch, columns))
    return has_labels and not {"confidence", "unknown"} & columns
