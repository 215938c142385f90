"""Archives: their names and limits, a tar's members, and gzipped files."""

import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from common.core.errors import UserError, first_line
from common.core.storage import remove_partials, replacing

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
OTHER_ARCHIVES = {".7z": "7-Zip", ".rar": "RAR", ".zst": "Zstandard", ".z01": "split zip"}
ALWAYS_UNPACKED_BYTES = 10**9
MAX_EXPANSION = 100
LARGEST_MEMBER_BYTES = 4 * 10**9
ZIP_ERRORS = (EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
TAR_ERRORS = (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError)


def is_archive_name(name: str) -> bool:
    """Whether a name is that of a zip or a tar."""
    return name.lower().endswith((".zip", *TAR_SUFFIXES))


def archive_stem(name: str) -> str:
    """Return an archive's name without its suffix."""
    return re.sub(r"\.(zip|tgz|tar(\.\w+)?)$", "", name, flags=re.IGNORECASE)


def refuse_other_archive(name: str) -> None:
    """Refuse an archive of a format that cannot be read, such as RAR."""
    for suffix, kind in OTHER_ARCHIVES.items():
        if re.search(rf"{re.escape(suffix)}(\.\d+)?$", name.lower()):
            raise UserError(
                f"{name} is a {kind} archive, which Lockstep does not open. Unpack it, or pack it "
                "again as a zip or a tar."
            )


def tar_members(path: Path, stamp: str) -> Iterator[tuple[str, str, Callable[[], bytes]]]:
    """Yield the name, a stamp and a reader of each plain file in a tar."""
    try:
        plain = (
            path.absolute()
            if path.suffix.lower() == ".tar" and _is_plain(path)
            else _unpacked(path, stamp)
        )
        with tarfile.open(plain, "r:") as archive:
            members = [member for member in archive if member.isreg()]
    except TAR_ERRORS as error:
        raise UserError(
            f"{path} is not a whole tar file ({first_line(error)}). Copy it again."
        ) from None
    for member in members:
        read = partial(_read_range, plain, member.offset_data, member.size)
        yield member.name.removeprefix("./"), f"{stamp}:{member.offset}", read


def _is_plain(path: Path) -> bool:
    with suppress(tarfile.ReadError), tarfile.open(path, "r:"):
        return True
    return False


def _unpacked(path: Path, stamp: str) -> Path:
    """Decompress a tar into the cache, since a compressed one can only be read from its start."""
    # An export ships this module without the cache, and its script takes no tar.
    from common.core.cache_folder import CACHE_REMEDY, cache_folder, digest_of, locked

    plain = cache_folder() / f"{digest_of(stamp)}.tar"
    with locked(plain):
        if plain.exists():
            return plain
        remove_partials(plain.parent, plain.name)
        limit = max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * path.stat().st_size)
        with (
            tarfile.open(path, "r|*") as source,
            replacing(plain, UserError, CACHE_REMEDY) as unfinished,
            tarfile.open(unfinished, "w") as copy,
        ):
            for member in (member for member in source if member.isreg()):
                if copy.offset + member.size > limit:
                    raise _too_dense(str(path))
                copy.addfile(member, source.extractfile(member))
    return plain


def _read_range(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def gunzipped(read: Callable[[], bytes], where: str) -> bytes:
    """Unpack a gzipped file, up to a limit on its size."""
    packed = read()
    limit = max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * len(packed))
    blocks = []
    size = 0
    with gzip.open(io.BytesIO(packed)) as stream:
        while block := stream.read(1 << 24):
            if (size := size + len(block)) > limit:
                raise _too_dense(where)
            blocks.append(block)
    return b"".join(blocks)


def _too_dense(where: str) -> UserError:
    return UserError(
        f"{where} unpacks to more than {MAX_EXPANSION} times its own size, which is the limit. If "
        "you trust it, unpack it."
    )


def check_unpacked_size(archive: zipfile.ZipFile, packed_bytes: int, where: str) -> None:
    """Refuse an archive that unpacks to too much, from its directory alone."""
    sizes = [member.file_size for member in archive.infolist()]
    is_too_dense = sum(sizes) > max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * packed_bytes)
    if is_too_dense or max(sizes, default=0) > LARGEST_MEMBER_BYTES:
        raise UserError(
            f"{where} unpacks to {sum(sizes) / 1e9:,.1f} GB. The limits are {MAX_EXPANSION} times "
            f"its own size, and {LARGEST_MEMBER_BYTES / 1e9:g} GB for one file in it. If you trust "
            "it, unpack it or save it in parts."
        )
