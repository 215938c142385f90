"""Standard output and error that may be closed or lost without ending the command."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from common.core.errors import LockstepError

LOST = (errno.EPIPE, errno.EIO, errno.EBADF)


class ForgivingStream:
    """Passes everything on to a stream, and discards output once nobody is there to read it."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._forgiving():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._holds_results and error.errno not in LOST:
                raise LockstepError(f"Cannot write the output: {error.strerror}.") from None
            # Libraries and the interpreter's own last flush write to the descriptor too.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """Let the work inside go on when its terminal or pipe goes away, or was closed at the start."""
    before = sys.stdout, sys.stderr
    # Opening takes the lowest free descriptor, which keeps a data file off those of the streams.
    stdout, stderr = (stream or Path(os.devnull).open("w") for stream in before)  # noqa: SIM115
    sys.stdout = ForgivingStream(stdout, holds_results=True)
    sys.stderr = ForgivingStream(stderr, holds_results=False)
    try:
        yield
    finally:
        forgiving = sys.stderr, sys.stdout
        sys.stdout, sys.stderr = stdout, stderr
        for stream in forgiving:
            stream.flush()
