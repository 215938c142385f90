"""The cells of an Arrow table, such as a Parquet file's, as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from common.data.cells import Header, as_text

LONGEST_LIST = 1000
"""A column of longer lists holds features, not labels or captions, and is not read."""


def class_names(schema: pa.Schema) -> dict[str, Sequence[str]]:
    """Return the names behind the numbers of each column that `datasets` wrote as classes."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    found = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature
        feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            found[column] = feature["names"]
    return found


def text_columns(table: pa.Table, classes_of: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return the columns that hold text, numbers or short lists, with classes by their names."""
    cells: dict[str, list[str]] = {}
    for name in table.column_names:
        of = table.schema.field(name).type
        if pa.types.is_list(of) or pa.types.is_large_list(of) or pa.types.is_fixed_size_list(of):
            of = of.value_type
            if len(table) and len(table[name][0].as_py() or ()) > LONGEST_LIST:
                continue
        if is_text(of) or pa.types.is_primitive(of) or pa.types.is_dictionary(of):
            classes = classes_of.get(name)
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
