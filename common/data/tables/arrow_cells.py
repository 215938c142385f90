"""The cells of an Arrow table, such as a Parquet file's, as text."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from common.data.cells import Header, as_text

LONGEST_LIST = 1000
"""A column of longer lists holds features, not labels or captions, and is not read."""


def text_columns(table: pa.Table, features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the columns that hold text, numbers or short lists, with classes by their names."""
    cells: dict[str, list[str]] = {}
    for name in table.column_names:
        of, feature = table.schema.field(name).type, features[name]
        if pa.types.is_list(of) or pa.types.is_large_list(of) or pa.types.is_fixed_size_list(of):
            of, feature = of.value_type, getattr(feature, "feature", feature)
            if len(table) and len(table[name][0].as_py() or ()) > LONGEST_LIST:
                continue
        if is_text(of) or pa.types.is_primitive(of) or pa.types.is_dictionary(of):
            classes = getattr(feature, "names", None)
            cells[Header(name)] = [_text(value, classes) for value in table[name].to_pylist()]
    return cells


def is_text(of: pa.DataType) -> bool:
    return pa.types.is_string(of) or pa.types.is_large_string(of)


def _text(value: Any, classes: Sequence[str] | None) -> str:
    if isinstance(value, list):
        return as_text([_text(item, classes) if classes else item for item in value])
    if value is None or (classes and value < 0):
        return ""
    return classes[value] if classes and value < len(classes) else str(value)
