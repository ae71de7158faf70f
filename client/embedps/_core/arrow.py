"""Arrow's encodings and type tags, undone or refused. Import it only once there is Arrow data."""

import contextlib
import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedps._core.errors import InvalidArgument

# Extension types whose storage means what it says: text, or a tensor's numbers in row-major order.
_HARMLESS_TAGS = re.compile(
    r"arrow\.(json|uuid)|ray\.data\.arrow_tensor(_v2)?|datasets\.features\.features\.Array\dDExtensionType"
)
# Where the tag of an extension type is, in a process that has not registered the type.
_TAG_KEY = b"ARROW:extension:name"
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def is_whole_decimal(kind: pa.DataType) -> bool:
    return bool(pa.types.is_decimal(kind) and kind.scale <= 0)


def check_field(field: pa.Field, path: str) -> None:
    """Refuse a column that passes for its storage, since its extension type is unknown here."""
    if tag := (field.metadata or {}).get(_TAG_KEY):
        _check_tag(tag.decode(errors="replace"), path)


def _check_tag(tag: str, path: str) -> None:
    if not _HARMLESS_TAGS.fullmatch(tag):
        raise InvalidArgument(
            f"{path}: cannot tell what values of the type {tag!r:.80} mean; cast them first"
        )


def decoded(array: Any, path: str) -> Any:
    """The same items as one plain array, whose `null_count` is true. Its children stay as they are."""
    if isinstance(array, pa.ChunkedArray):
        if array.num_chunks > 1 and pa.types.is_dictionary(array.type):
            # Merged, the dictionaries might outgrow the type of their indices.
            array = pa.chunked_array([_looked_up(chunk) for chunk in array.chunks])
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if pa.types.is_dictionary(kind):
        return decoded(_looked_up(array), path)
    if pa.types.is_run_end_encoded(kind):
        return decoded(pc.run_end_decode(array), path)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _as_nested_lists(array)
    if isinstance(kind, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    if isinstance(kind, pa.BaseExtensionType):
        _check_tag(kind.extension_name, path)
        return decoded(array.storage, path)
    if is_whole_decimal(kind):
        return _as_integers(array, path)
    for child in range(kind.num_fields):
        check_field(kind.field(child), path)
    return array


def _looked_up(array: pa.DictionaryArray) -> Any:
    # Arrow cannot take from views, which is how Polars keeps the words of a Categorical.
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    words = array.dictionary
    if pa.types.is_string_view(words.type) or pa.types.is_binary_view(words.type):
        words = words.cast(plain[words.type])
    return words.take(array.indices)


def _as_integers(decimals: Any, path: str) -> Any:
    # Straight from 32 bits, Arrow finds nulls out of bounds.
    if decimals.type.bit_width < 128:
        decimals = decimals.cast(pa.decimal128(38))
    for kind in pa.int64(), pa.uint64():
        with contextlib.suppress(pa.ArrowInvalid):
            return decimals.cast(kind)
    least, most = (extreme.as_py() for extreme in pc.min_max(decimals).values())
    raise InvalidArgument(f"{path}: expected integers that fit in 64 bits, got {least} to {most}")


def _as_nested_lists(tensors: Any) -> Any:
    """The type's `shape` is that of the storage, whose axes its `permutation` puts in order."""
    count, shape, order = len(tensors), tensors.type.shape, tensors.type.permutation
    width = math.prod(shape)
    # Unlike flatten(), this keeps the places of null tensors.
    items = tensors.storage.values.slice(tensors.storage.offset * width, count * width)
    if order:
        places = np.arange(count * width).reshape(count, *shape).transpose(0, *(1 + axis for axis in order))
        items, shape = items.take(places.ravel()), places.shape[1:]
    for size in reversed(shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.FixedSizeListArray.from_arrays(items, shape[0] if shape else 1, mask=tensors.is_null())


def refuse_nulls(array: Any, path: str) -> None:
    """`array` is decoded."""
    if array.null_count:
        first = array.is_null().index(True).as_py()
        raise InvalidArgument(f"{path}: item {first} is null; fill or drop nulls first")


def to_numpy(array: Any, path: str) -> NDArray[Any]:
    """Fixed-size lists become further axes."""
    array = decoded(array, path)
    refuse_nulls(array, path)
    if is_list(array.type):
        items = to_numpy(array.flatten(), path)
        if pa.types.is_fixed_size_list(array.type):
            return items.reshape(len(array), array.type.list_size, *items.shape[1:])
    values: NDArray[Any] = array.to_numpy(zero_copy_only=False)
    return values
