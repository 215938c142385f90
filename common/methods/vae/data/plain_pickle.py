"""Reading a pickle of plain containers and arrays of numbers, without running anything in it.

NumPy's own unpickling trusts what a file says of a dtype and its memory. So its classes are never
called: stand-ins note what the file says, and an array is made from that after it is checked.
"""

import io
import math
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from common.core.errors import UserError, first_line


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, content = state[-4:]
        self.value = _array(content, dtype, shape, "F" if is_fortran else "C")


def _array(content: Any, dtype: _Dtype, shape: Any = (), order: str = "C") -> np.ndarray:
    if not re.fullmatch(r"[<>|=][fiub][1248]", code := dtype.order + dtype.code):
        raise ValueError(f"it has an array of {dtype.code}, not of numbers")
    values = np.frombuffer(_bytes(content) if isinstance(content, str) else content, code)
    if values.size != math.prod(shape):
        raise ValueError("an array's shape does not fit its values")
    return values.reshape(shape[::-1]).T if order == "F" else values.reshape(shape)


def _bytes(text: str = "", _: str = "") -> bytes:
    """Return the bytes that protocol 2 stores as Latin-1 text."""
    return text.encode("latin-1")


ALLOWED = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, content: _array(content, dtype),
    ("numpy.core.numeric", "_frombuffer"): _array,
    ("collections", "OrderedDict"): dict,
    ("_codecs", "encode"): _bytes,
    ("__builtin__", "bytes"): _bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not (found := ALLOWED.get((module.replace("._core.", ".core."), name))):
            raise ValueError(f"it would call {module}.{name}")
        return found


def load_arrays(content: bytes, where: str) -> dict[str, np.ndarray]:
    """Read a pickled dict of name -> array."""
    try:
        # This pass refuses lengths and numbers that would make the next one reserve memory.
        for count, (code, argument, _) in enumerate(pickletools.genops(content)):
            if "PUT" in code.name and int(argument or 0) > count:
                raise ValueError("it is damaged")
        loaded = _Unpickler(io.BytesIO(content), encoding="latin-1").load()
        if not isinstance(loaded, dict):
            raise ValueError("it holds no dict")
        arrays: dict[str, Any] = {
            name: a.value if isinstance(a, _Array) else a for name, a in loaded.items()
        }
        if not all(isinstance(n, str) and isinstance(a, np.ndarray) for n, a in arrays.items()):
            raise ValueError("it holds other things")
    except Exception as error:  # a damaged pickle raises errors of every kind
        raise UserError(
            f"{where} is not a pickle of names and NumPy arrays: {first_line(error)}. Nothing in "
            f"it was run. Save it again as a plain dict."
        ) from None
    return arrays
