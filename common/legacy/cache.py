"""Decoding files without `--skip-bad-files`."""

import math
from collections.abc import Sequence

from common.data.cached_files import cached_files
from common.data.decoded import Decode, Decoded
from common.data.files import File
from common.data.reading import Reading


def decode_cached(files: Sequence[File], decode: Decode, settings: str) -> Decoded:
    """`settings` must name all that the result of `decode` depends on, its version included."""
    arrays, problems = cached_files(files, decode, settings, math.inf)
    raise_for(list(problems.values()))
    assert arrays is not None
    return arrays


def raise_for(problems: Sequence[str]) -> None:
    """One error for all the files that cannot be used."""
    Reading().set_aside({problem: problem for problem in problems}, has_others=False)
