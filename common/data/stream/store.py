"""A folder behind any URL that fsspec knows, whose failures are tried again."""

import errno
import io
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_delay,
    wait_exponential,
)

from common.core.console import notice
from common.core.errors import LockstepError, UserError, first_line, missing_extra
from common.core.storage import expand_home
from common.core.urls import SECRET_IN_URL, holds_secret, is_url, without_secrets

T = TypeVar("T")

BYTES_IN_A_REQUEST = 1 << 23
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 5.0
SECONDS_BEFORE_NOTICE = 5.0
VERSION_KEYS = (
    "ETag",
    "etag",
    "md5Hash",
    "blob_id",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "mtime",
)
NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


class StoreError(LockstepError):
    """The store stays away, or no longer holds what it held."""


@dataclass(frozen=True)
class Stored:
    """A file in a store."""

    path: str
    name: str
    """Relative to the data."""
    where: str
    """How a message names it."""
    size: int
    version: str
    """Changes whenever the content may have."""


class Store:
    """A folder behind a URL, whose failures are tried again."""

    def __init__(self, url: str, patience_seconds: float) -> None:
        """`url` may be a local path. It may hold a `*`, or a range such as `{000..099}`."""
        if holds_secret(url):
            raise UserError(f"The data's URL {SECRET_IN_URL}.")
        self.url = url.rstrip("/") if is_url(url) else expand_home(url).absolute().as_posix()
        self.patience_seconds = patience_seconds
        self._opened: dict[int, tuple[Any, str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": {}}

    @property
    def root(self) -> str:
        return self._open()[1]

    def _open(self) -> tuple[Any, str]:
        """Connect once in each process: a connection does not survive a fork."""
        if os.getpid() not in self._opened:
            try:
                system, root = fsspec.url_to_fs(self.url, skip_instance_cache=True)
            except (ImportError, ValueError) as error:
                if self.url.startswith("s3"):
                    raise missing_extra("Data on S3", "s3fs", "s3") from None
                raise UserError(f"{self.url} cannot be opened: {first_line(error)}.") from None
            if "s3" in system.protocol:  # whose own retries draw from Python's global generator
                system.config_kwargs = {"retries": {"total_max_attempts": 1}} | system.config_kwargs
                system.retries = 1
            self._limit_silence(system)
            self._opened = {os.getpid(): (system, root.rstrip("/"))}
        return self._opened[os.getpid()]

    def _limit_silence(self, system: Any) -> None:
        """Give up on a request that stays silent. A slow one may take as long as it needs."""
        seconds = self.patience_seconds / 3
        if "s3" in system.protocol:
            system.connect_timeout = system.read_timeout = seconds
        elif self.is_web:
            import aiohttp

            limits = aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
            system.client_kwargs = {"timeout": limits} | system.client_kwargs

    @property
    def is_web(self) -> bool:
        """Whether this is a web server, whose paths keep their scheme and are percent-encoded."""
        return self.url.startswith(("http://", "https://"))

    def files(self) -> list[Stored]:
        """List all files in the order of their names, without hidden ones."""
        found = self._find()
        folders = [path.split("/")[:-1] for path in found]
        base = "/".join(commonprefix(folders)) if found else ""  # noqa: RUF071 (of lists)
        if all(path.startswith(f"{self.root}/") for path in found):
            base = self.root
        prefix = self.url.removesuffix(self.root)
        stored = []
        for path, about in sorted(found.items()):
            name = path.removeprefix(base).lstrip("/")
            name = unquote(name) if self.is_web else name
            if not any(part.startswith(".") for part in name.split("/")) and path[-1] != "/":
                if about.get("size") is None or about.get("islink"):
                    about = self._call("info", path if is_url(self.url) else os.path.realpath(path))
                if about["size"] is None:  # as from a web server that sends in chunks
                    about = {**about, "size": len(self._call("cat_file", path))}
                stored.append(Stored(path, name, prefix + path, about["size"], _version(about)))
        return stored

    def _find(self) -> dict[str, Mapping[str, Any]]:
        root = self.root
        try:
            if span := NUMBER_RANGE.search(root):
                numbers = range(int(span[1]), int(span[2]) + 1)
                return {root.replace(span[0], f"{n:0{len(span[1])}d}", 1): {} for n in numbers}
            if self.is_web and "*" not in root:
                return self._web_files(root)
            if "*" in root:
                found = self._call("glob", root, detail=True, is_long=True)
            elif PurePosixPath(root).suffix and self._call("isfile", root):
                found = {root: {}}
            else:
                found = self._call("find", root, detail=True, is_long=True)
        except StoreError as error:
            raise UserError(str(error)) from None
        return {path: about for path, about in found.items() if about.get("type") != "directory"}

    def _web_files(self, url: str) -> dict[str, Mapping[str, Any]]:
        """Return the file at a URL, or all that its index page and those below it link to."""
        about = self._call("info", url)
        if about.get("mimetype") != "text/html":
            return {url: about}
        found: dict[str, Mapping[str, Any]] = {}
        folder = url.rstrip("/") + "/"
        for link in self._call("ls", folder, detail=False):
            name = link.removeprefix(folder)
            is_below = link.startswith(folder) and name.strip("/") and not name.startswith(".")
            if is_below and not re.search(r"[?#:]", name) and "/" not in name.rstrip("/"):
                found |= self._web_files(link) if link.endswith("/") else {link: {}}
        return found

    def pieces(self, file: Stored) -> Iterator[bytes]:
        """Yield all of a file in order. A web server that knows no ranges sends it at once."""
        start = 0
        while start < file.size:
            end = min(file.size, start + BYTES_IN_A_REQUEST)
            yield (piece := self._piece(file, start, end, may_go_on=True))
            start += len(piece)

    def read(self, file: Stored, start: int = 0, end: int | None = None) -> bytes:
        """Read a file, or the bytes from `start` to `end`."""
        end = file.size if end is None else min(end, file.size)
        steps = range(start, end, BYTES_IN_A_REQUEST)
        return b"".join(self._piece(file, i, min(i + BYTES_IN_A_REQUEST, end)) for i in steps)

    def _piece(self, file: Stored, start: int, end: int, may_go_on: bool = False) -> bytes:
        def attempt() -> bytes:
            try:
                content = self._once("cat_file", file.path, start=start, end=end)
                if len(content) == file.size:  # as from a web server that knows no ranges
                    return content[start:] if may_go_on else content[start:end]
                if len(content) != end - start:
                    raise OSError("the download was cut short")
            except OSError:
                self.check_unchanged(file, self._once)
                raise
            return content

        return self._patiently(attempt, file.where)

    def check_unchanged(self, file: Stored, call: Callable[..., Any] | None = None) -> None:
        """Refuse a file that has changed since it was listed."""
        self._open()[0].invalidate_cache()
        is_local = not is_url(self.url)
        about = (call or self._call)("info", os.path.realpath(file.path) if is_local else file.path)
        if about["size"] not in (None, file.size) or _version(about) != file.version:
            raise changed(file)

    def write(self, name: str, content: bytes) -> None:
        """Write a whole file."""
        if not is_url(self.url):
            self._call("makedirs", self.root, exist_ok=True)
        self._call("pipe_file", f"{self.root}/{name}", content, is_long=True)

    def remove(self, name: str) -> None:
        self._call("rm_file", f"{self.root}/{name}")

    def _once(self, method: str, *values: Any, is_long: bool = False, **options: Any) -> Any:
        system = self._open()[0]
        has_own_limit = self.is_web or "s3" in system.protocol
        if system.async_impl and not (is_long or has_own_limit or method == "cat_file"):
            options["timeout"] = self.patience_seconds / 3
        return getattr(system, method)(*values, **options)

    def _call(self, method: str, path: str, *values: Any, **options: Any) -> Any:
        where = self.url.removesuffix(self.root) + path
        return self._patiently(lambda: self._once(method, path, *values, **options), where)

    def _patiently(self, attempt: Callable[[], T], where: str) -> T:
        def tell_once(state: RetryCallState) -> None:
            waited = state.seconds_since_start or 0
            if waited > SECONDS_BEFORE_NOTICE and not told and state.outcome:
                told.append(_reason(state.outcome.exception()))
                notice(f"The store fails ({told[0]}). Trying for {self.patience_seconds:g} s.")

        told: list[str] = []
        retrying = Retrying(
            retry=retry_if_exception(lambda error: is_url(self.url) and _may_pass(error)),
            wait=wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS),
            stop=stop_after_delay(self.patience_seconds),
            before_sleep=tell_once,
            reraise=True,
        )
        started = time.monotonic()
        try:
            return retrying(attempt)
        except LockstepError:
            raise
        except Exception as error:  # each store's library has errors of its own
            if _is_missing(error):
                raise StoreError(f"{where} does not exist.") from None
            if not is_url(self.url):
                is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                remedy = "Make room on that disk" if is_full else "Check it and its permissions"
                reason = getattr(error, "strerror", None) or _reason(error)
                raise StoreError(f"{where}: {reason}. {remedy}, and try again.") from None
            if _is_refusal(error):
                raise StoreError(
                    f"Access to {where} is refused ({_reason(error)}). Check the credentials in "
                    "the environment. For a public bucket, set FSSPEC_S3_ANON=true."
                ) from None
            raise StoreError(
                f"The store failed for {time.monotonic() - started:.0f} s at {where} "
                f"({_reason(error)}). Give the same command once it is back."
            ) from None


def _may_pass(error: BaseException) -> bool:
    is_final = isinstance(error, LockstepError) or _is_missing(error) or _is_refusal(error)
    return isinstance(error, Exception) and not is_final


def _is_missing(error: BaseException) -> bool:
    """Whether a file is really missing. fsspec says so for any failure of a web server too."""
    cause = error.__cause__
    is_outage = (
        type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", 500) >= 429
    )
    return isinstance(error, FileNotFoundError) and not (is_outage or _is_refusal(error))


def _is_refusal(error: BaseException) -> bool:
    """gcsfs has a 401 as an error's `code`, and a 403 in its text. aiohttp's is a `status`."""
    statuses = [getattr(e, "status", getattr(e, "code", None)) for e in (error, error.__cause__)]
    return (
        isinstance(error, PermissionError)
        or "Credential" in type(error).__name__
        or str(error).startswith("Forbidden")
        or any(status in (401, 403) for status in statuses)
    )


def _reason(error: Any) -> str:
    return without_secrets(first_line(error))


def _version(about: Mapping[str, Any]) -> str:
    value = next((about[key] for key in VERSION_KEYS if about.get(key)), "")
    return str(value).strip('"')


def changed(file: Stored) -> StoreError:
    """Return the error for a shard that is not what its index says."""
    return StoreError(
        f"{file.where} has changed since it was indexed, or is damaged. Restore it, or start a "
        "new run on the data as it is now."
    )


class RangeReader(io.RawIOBase):
    """A file for a library's reader, from a function that gives any range of its bytes."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        content = self._read(self._place, min(self._place + len(buffer), self._size))
        memoryview(buffer)[: len(content)] = content
        self._place += len(content)
        return len(content)
