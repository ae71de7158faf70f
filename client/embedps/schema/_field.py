"""What all fields share, and the leaf."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from embedps._core.errors import InvalidArgument
from embedps.schema._types import parse_type, to_blob, type_name, with_shape

MAX_DEPTH = 32
MAX_FIELDS = 16_384
SEPARATOR = ":"


def join(path: str, name: str) -> str:
    return f"{path}{SEPARATOR}{name}" if path else name


def check_limits(depth: int = 0, fields: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"a record may nest {MAX_DEPTH} levels deep, this one goes deeper")
    if fields > MAX_FIELDS:
        raise InvalidArgument(f"a record may have {MAX_FIELDS} fields, this one has {fields} or more")


class Field:
    """A node of a record. Its structure is fixed once built; `==` compares structure and types, not data."""

    _kind = "field"  # fields of different kinds are never equal; subclasses share their parent's
    _children: Mapping[str, "Field"] = MappingProxyType({})
    _depth = 0  # steps down to the deepest leaf
    _width = 1  # leaves, with an empty struct as one
    _constant = False  # part of IdList or IdScoreList, which everyone shares

    def _adopt(self, children: dict[str, "Field"]) -> None:
        depth = 1 + max((child._depth for child in children.values()), default=-1)
        width = sum(child._width for child in children.values()) or 1
        check_limits(depth, width)
        self.__dict__.update(_children=children, _depth=depth, _width=width)

    def _leaves(self, path: str = "") -> Iterator[tuple[str, "Scalar"]]:
        for name, child in self._children.items():
            yield from child._leaves(join(path, name))

    def _find(self, path: str) -> "Field | None":
        name, more, rest = path.partition(SEPARATOR)
        child = self._children.get(name)
        return child._find(rest) if more and child is not None else child

    def field_names(self) -> list[str]:
        """The path of each leaf, in order."""
        return [path for path, _ in self._leaves()]

    def field_types(self) -> list[np.dtype[Any]]:
        """The dtype of each leaf, in order."""
        return [leaf.field_type() for _, leaf in self._leaves()]

    def field_metadata(self) -> list["Metadata | None"]:
        """The metadata of each leaf, in order."""
        return [leaf.metadata for _, leaf in self._leaves()]

    def field_blobs(self) -> list[NDArray[Any]]:
        """The array of each leaf, in order. All must have one."""
        return [leaf._require_blob(path) for path, leaf in self._leaves()]

    def has_blobs(self) -> bool:
        """Whether every leaf holds an array."""
        return all(leaf._blob is not None for _, leaf in self._leaves())

    def clone(self, keep_blobs: bool = True) -> Self:
        """A separate tree of the same classes, holding the same arrays or none."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _constant=False)
        if self._children:
            twin.__dict__["_children"] = {k: child.clone(keep_blobs) for k, child in self._children.items()}
        return twin

    def clone_schema(self) -> Self:
        """This record's type: a clone without blobs."""
        return self.clone(keep_blobs=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Field):
            return NotImplemented
        return self._kind == other._kind and list(self._children.items()) == list(other._children.items())

    def __repr__(self) -> str:
        lines = [f"{name}={child!r},".replace("\n", "\n  ") for name, child in self._children.items()]
        body = "".join(f"\n  {line}" for line in lines) + "\n" if lines else ""
        return f"{type(self).__name__}({body})"


@dataclass(frozen=True)
class Metadata:
    """Facts about a leaf. With `categorical_limit`, a lookup refuses ids outside `[0, limit)`."""

    categorical_limit: int | None = None

    def __post_init__(self) -> None:
        limit = self.categorical_limit
        if limit is not None and (not isinstance(limit, int | np.integer) or limit < 0):
            raise InvalidArgument(f"categorical_limit: expected a non-negative integer, got {limit!r}")


class Scalar(Field):
    """A leaf: one array, whose first axis counts the items.

    `dtype` is a NumPy type, `str`, or `(type, shape)` for items that are arrays; None is untyped.
    A blob of the right dtype is kept, not copied. Another is converted if that loses nothing but
    a float's last digits, and refused otherwise. uint64 into int64 keeps the bits.
    """

    _kind = "scalar"
    _blob: NDArray[Any] | None = None
    _metadata: Metadata | None = None

    def __init__(self, dtype: Any = None, blob: Any = None, metadata: Metadata | None = None) -> None:
        self._declared = parse_type(dtype)
        if metadata is not None:
            self.set_metadata(metadata)
        self._fill(blob, "blob")

    def field_type(self) -> np.dtype[Any]:
        """The dtype of one item, with its shape. A typed leaf takes further axes from its blob."""
        declared, blob = self._declared, self._blob
        if blob is None or blob.ndim <= declared.ndim + 1 or declared.base.kind == "V":
            return declared
        return with_shape(declared.base, blob.shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        """The same as `field_type()`."""
        return self.field_type()

    @property
    def metadata(self) -> Metadata | None:
        return self._metadata

    def get(self) -> NDArray[Any]:
        """The blob. There must be one."""
        return self._require_blob("")

    __call__ = get

    def set(self, dtype: Any = None, blob: Any = None, metadata: Metadata | None = None) -> None:
        """Replace whichever of type, blob and metadata are given; on an error, none of them."""
        self._check_changeable()
        changed = Scalar(
            self._declared if dtype is None else dtype,
            self._blob if blob is None else blob,
            self._metadata if metadata is None else metadata,
        )
        self.__dict__.update(changed.__dict__)

    def set_value(self, blob: Any) -> None:
        """Replace the blob."""
        self._check_changeable()
        self._fill(blob, "blob")

    def set_metadata(self, metadata: Metadata | None) -> None:
        """Replace the metadata, which cloning and filling then keep."""
        self._check_changeable()
        if not isinstance(metadata, Metadata | None):
            raise TypeError(f"expected Metadata, got {type(metadata).__name__}")
        if metadata and metadata.categorical_limit is not None and self._declared.base.kind not in "iuVO":
            raise InvalidArgument(f"categorical_limit needs integers, not {type_name(self._declared)}")
        self._metadata = metadata

    def clone(self, keep_blobs: bool = True) -> Self:
        twin = super().clone()
        if not keep_blobs:
            twin._declared, twin._blob = self.field_type(), None
        return twin

    def _fill(self, data: Any, path: str) -> None:
        self._blob = None if data is None else to_blob(data, self._declared, path)

    def _require_blob(self, path: str) -> NDArray[Any]:
        if self._blob is None:
            raise InvalidArgument(f"{path or 'record'}: expected data, but this field has no blob")
        return self._blob

    def _check_changeable(self) -> None:
        if self._constant:
            raise TypeError("IdList and IdScoreList are shared; change a clone() of them")

    def _leaves(self, path: str = "") -> Iterator[tuple[str, "Scalar"]]:
        yield path, self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Field):
            return NotImplemented
        return isinstance(other, Scalar) and self.field_type() == other.field_type()

    def __repr__(self) -> str:
        dtype = self.field_type()
        parts = [type_name(dtype) + (str(list(dtype.shape)) if dtype.shape else "")]
        parts.append("unfilled" if self._blob is None else f"shape={self._blob.shape}")
        if self._metadata is not None:
            parts.append(repr(self._metadata))
        return f"{type(self).__name__}({', '.join(parts)})"


def as_field(field_or_dtype: Any) -> Field:
    """What goes into a parent: a bare dtype becomes a leaf, and a shared constant a clone."""
    if not isinstance(field_or_dtype, Field):
        return Scalar(field_or_dtype)
    return field_or_dtype.clone() if field_or_dtype._constant else field_or_dtype


def filled(dtype: Any, data: Any, path: str) -> Scalar:
    """`Scalar(dtype, data)`, with errors that name `path`."""
    leaf = Scalar(dtype)
    leaf._fill(data, path)
    return leaf
