"""Records from flat columns, and the two shapes that id features have."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps._core.ids import as_ids
from embedps.schema._field import Field, Metadata, Scalar, check_limits, filled, join
from embedps.schema._list import EVICTED, List, ListWithEvicted, Map
from embedps.schema._struct import Struct, split_path

_F = TypeVar("_F", bound=Field)
_Tree = dict[str, "int | _Tree"]  # names down to the position of a column


def _constant(field: _F) -> _F:
    field.__dict__["_constant"] = True
    for child in field._children.values():
        _constant(child)
    return field


IdList = _constant(List(np.int64))
"""The type of a feature that is a list of ids."""

IdScoreList = _constant(Map(np.int64, np.float32))
"""The type of a feature that is a list of ids, each with a weight."""


def id_list(values: Any, lengths: Any) -> List:
    """An `IdList` holding these ids, end to end, and the length of each list."""
    return List(Scalar(np.int64, as_ids(values, "values")), lengths)


def id_score_list(ids: Any, scores: Any, lengths: Any) -> Map:
    """An `IdScoreList` holding these ids, a score for each, and the length of each list."""
    keys = Scalar(np.int64, as_ids(ids, "values:keys"))
    return Map(keys, filled(np.float32, scores, "values:values"), lengths_blob=lengths)


def from_blob_list(schema: _F, blobs: Iterable[Any]) -> _F:
    """A clone of `schema` whose leaves hold `blobs`, given in the order of `field_names()`."""
    record, blobs = schema.clone(), list(blobs)
    leaves = list(record._leaves())
    if len(blobs) != len(leaves):
        raise InvalidArgument(f"expected {len(leaves)} blobs, for {record.field_names()}, got {len(blobs)}")
    for (path, leaf), blob in zip(leaves, blobs, strict=True):
        leaf._fill(blob, path or "blob")
    return record


def from_column_list(
    col_names: Sequence[str],
    col_types: Sequence[Any] | None = None,
    col_blobs: Sequence[Any] | None = None,
    col_metadata: Sequence[Metadata | None] | None = None,
) -> Any:
    """The record that has these leaves, whose paths may come in any order.

    `lengths` beside `values` make a `List`; with `_evicted_values` too, a `ListWithEvicted`; and with
    `keys` and `values` inside, a `Map`.
    """
    check_limits(fields=len(col_names))
    types = _per_column(col_types, col_names, "col_types")
    blobs = _per_column(col_blobs, col_names, "col_blobs")
    metadata = _per_column(col_metadata, col_names, "col_metadata")

    def leaf(column: int, default_type: type | None = None) -> Scalar:
        dtype = default_type if types[column] is None else types[column]
        scalar = filled(dtype, blobs[column], col_names[column] or "blob")
        scalar.set_metadata(metadata[column])
        return scalar

    def build(node: "int | _Tree") -> Field:
        if isinstance(node, int):
            return leaf(node)
        lengths, evicted = node.get("lengths"), node.get(EVICTED)
        is_list = node.keys() - {EVICTED} == {"lengths", "values"}
        if not is_list or not isinstance(lengths, int) or isinstance(evicted, dict):
            return Struct(*((name, build(child)) for name, child in node.items()))
        items = build(node["values"])
        is_map = isinstance(items, Struct) and items.fields.keys() == {"keys", "values"}
        if isinstance(items, Struct) and is_map:
            items = items["keys", "values"]
            if evicted is None:
                return Map(*items, lengths_blob=leaf(lengths, np.int32))
        if evicted is None:
            return List(items, leaf(lengths, np.int32))
        return ListWithEvicted(items, leaf(lengths, np.int32), leaf(evicted, np.int64))

    return leaf(0) if list(col_names) == [""] else build(_tree(col_names))


def _per_column(given: Sequence[Any] | None, names: Sequence[str], argument: str) -> Sequence[Any]:
    if given is None:
        return [None] * len(names)
    if len(given) != len(names):
        raise InvalidArgument(f"{argument}: expected {len(names)} entries, one per name, got {len(given)}")
    return given


def _tree(paths: Sequence[str]) -> _Tree:
    root: _Tree = {}
    for column, path in enumerate(paths):
        *parents, last = split_path(path)
        level, walked = root, ""
        for name in parents:
            child, walked = level.setdefault(name, {}), join(walked, name)
            if isinstance(child, int):
                raise InvalidArgument(f"{path}: {walked} is a column itself, so it cannot have children")
            level = child
        if level.setdefault(last, column) != column:
            raise InvalidArgument(f"{path}: this column is repeated, or other columns lie below it")
    return root
