"""What users pass as one feature's ids, and as rows, brought into the form that kernels take.

ids      4  5  6          a ragged batch of three lists,
offsets  0  2  2  3       the second of them empty
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from embedps import schema
from embedps._core.errors import InvalidArgument
from embedps._core.hashing import hash_ids
from embedps._core.ids import as_array, as_ids
from embedps._core.jit import Floats, Ints, Mask
from embedps._core.limits import check_call_size
from embedps._core.placement import check_id_range
from embedps._wire.precision import all_finite
from embedps.schema._check import check_record

POOLINGS = ("sum", "mean", "sqrtn", "max")


@dataclass(slots=True)
class IdInput:
    # Flat. Only this may share the caller's memory, and routing copies what it keeps of it.
    ids: Ints
    # The output's shape without the row's.
    shape: tuple[int, ...]
    pooling: str | None = None
    # Where each output row's ids start and end; None if that is one id each.
    offsets: Ints | None = None
    scores: Floats | None = None
    padding: Mask | None = None
    reinit: Ints | None = None
    # How the ids were given.
    record: schema.Field | None = None
    array_shape: tuple[int, ...] = ()

    def detached(self) -> "IdInput":
        """A copy that the caller's later writes cannot reach."""
        return dataclasses.replace(self, ids=self.ids.copy())


def check_pooling(pooling: Any, path: str) -> None:
    if pooling is not None and not (isinstance(pooling, str) and pooling in POOLINGS):
        raise InvalidArgument(f"{path}: expected pooling None or one of {POOLINGS}, got {pooling!r:.80}")


def read_ids(
    given: Any,
    path: str,
    pooling: str | None = None,
    padding_id: int | str | None = None,
    salt: str | None = None,
) -> IdInput:
    check_pooling(pooling, path)
    if not isinstance(given, schema.Field):
        return _read_array(given, path, pooling, padding_id, salt)
    check_record(given, path)
    leaf, lengths, scores, reinit = given, None, None, []
    while isinstance(leaf, schema.List):
        if isinstance(leaf, schema.ListWithEvicted):
            reinit.append(as_keys(leaf.evicted_values.get(), f"{path}:_evicted_values", salt).reshape(-1))
        lengths, leaf, path = leaf.lengths.get(), leaf.items, f"{path}:values"
    if lengths is not None and isinstance(leaf, schema.Struct) and leaf.field_names() == ["keys", "values"]:
        scores = as_rows(leaf["values"].get(), (len(leaf["values"].get()),), f"{path}:values").copy()
        check_finite(scores, f"{path}:values")
        leaf, path = leaf["keys"], f"{path}:keys"
    if not isinstance(leaf, schema.Scalar) or (lengths is not None and leaf.get().ndim != 1):
        raise InvalidArgument(f"{path}: expected ids, a list of ids or a scored list, got {leaf!r:.200}")
    read = _read_array(leaf.get(), path, pooling if lengths is None else None, padding_id, salt)
    if leaf.metadata is not None and leaf.metadata.categorical_limit is not None:
        literal = as_ids(leaf.get(), path).reshape(-1)
        used = literal if read.padding is None else literal[~read.padding]
        check_id_range(used, 0, leaf.metadata.categorical_limit - 1, f"{path} (categorical_limit)")
    if lengths is not None and pooling is not None:
        read.shape, read.pooling = (len(lengths),), pooling
        read.offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, dtype=np.int64, out=read.offsets[1:])
    elif scores is not None:
        read.offsets = np.arange(len(scores) + 1)
    read.scores, read.record, read.reinit = scores, given, np.concatenate(reinit) if reinit else None
    return read


def as_keys(given: Any, path: str, salt: str | None = None) -> Ints:
    """One call's ids. Too many are refused before they are spelled out."""
    if isinstance(given, np.ndarray | range):
        check_call_size(8 * (len(given) if isinstance(given, range) else given.size), path)
    if salt is None:
        return as_ids(given, path)
    try:
        return hash_ids(given, salt)
    except InvalidArgument as error:
        raise InvalidArgument(f"{path}: {error}") from None


def _read_array(
    given: Any, path: str, pooling: str | None, padding_id: int | str | None, salt: str | None
) -> IdInput:
    ids = as_keys(given, path, salt)
    read = IdInput(ids.reshape(-1), ids.shape, array_shape=ids.shape)
    if padding_id is not None:
        read.padding = read.ids == (padding_id if salt is None else hash_ids(padding_id, salt))
    if pooling is not None:
        if not ids.ndim:
            raise InvalidArgument(f"{path}: pooling needs a list of ids or an axis to pool over, got one id")
        read.shape, read.pooling = ids.shape[:-1], pooling
        read.offsets = np.arange(math.prod(read.shape) + 1) * ids.shape[-1]
    return read


def output_type(shape: tuple[int, ...], value_shape: tuple[int, ...]) -> tuple[type, tuple[int, ...]]:
    """The type of one item of the embeddings, where the first axis counts the items."""
    return np.float32, shape[1:] + value_shape


def output_record(
    given: IdInput, embeddings: Floats, evicted: Ints, value_shape: tuple[int, ...]
) -> schema.Struct:
    ids = given.record
    if isinstance(ids, schema.List):
        ids = schema.ListWithEvicted(ids.items, ids.lengths, evicted)
    elif ids is None:
        ids = schema.Scalar(np.int64, given.ids.reshape(given.array_shape))
    kind = output_type(given.shape, value_shape)
    rows = schema.Scalar(kind, embeddings.reshape((given.shape[:1] or (1,)) + kind[1]))
    return schema.Struct(("ids", ids), ("embeddings", rows))


def as_rows(given: Any, shape: tuple[int, ...], path: str) -> Floats:
    """`given` as contiguous float32 of this very shape, without a copy if it is that already."""
    if isinstance(given, schema.Scalar):
        given = given.get()
    elif hasattr(given, "detach"):
        given = given.detach().float()
    array = as_array(given, path)
    if array.dtype.kind not in "fiu":
        raise InvalidArgument(f"{path}: expected numbers, got {array.dtype}")
    # [] stands for no rows of any width.
    if array.shape != shape and not (array.shape == (0,) and not math.prod(shape)):
        raise InvalidArgument(f"{path}: expected shape {shape}, got {array.shape}")
    if array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned:
        return array.reshape(shape)
    check_call_size(4 * array.size, path)
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C").reshape(shape)


def check_finite(rows: Any, path: str) -> None:
    if not all_finite(rows):
        raise InvalidArgument(f"{path}: expected finite values, got NaN or infinity; nothing was changed")
