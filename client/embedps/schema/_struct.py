"""Fields with named children."""

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from embedps._core.errors import InvalidArgument
from embedps.schema._field import SEPARATOR, Field, Scalar, as_field, check_limits, join

# A struct being built. A child is a field until something is merged into it, then a draft itself.
_Draft = dict[str, "Field | _Draft"]


class _RepeatedName(InvalidArgument, TypeError):
    """Also a TypeError, as is any other way of landing on a field that is there."""


class Struct(Field):
    """Ordered, named children: `Struct(("user", np.int64), ("history", IdList))`.

    A bare dtype becomes a `Scalar`. A path as a name (`"user:age"`) builds nested structs, which merge
    with their siblings in order of arrival. A child is reached as an attribute, or by indexing with a
    position, a name, a path, or several of these, which gives a `Struct`. Iteration yields the children.
    """

    _kind = "struct"

    def __init__(self, *fields: tuple[str, Any]) -> None:
        check_limits(fields=len(fields))
        draft: _Draft = {}
        seen = set()
        for pair in fields:
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], str):
                raise TypeError(f"Struct takes (name, field) pairs, got {pair!r:.80}")
            name, field = pair
            if name in seen:
                raise _RepeatedName(f"{name}: this name is repeated")
            seen.add(name)
            *parents, last = split_path(name)
            level, path = draft, ""
            for parent in parents:
                path = join(path, parent)
                level = _open(level, parent, path)
            _merge(level, last, as_field(field), name)
        self._adopt(_finish(draft))

    @property
    def fields(self) -> Mapping[str, Field]:
        """The children by name, in order."""
        return MappingProxyType(self._children)

    def get(self, name: str, default: Any = None) -> Any:
        """The field at a name or path, or `default`."""
        field = self._find(name)
        return default if field is None else field

    def __getitem__(self, key: int | str | Iterable[int | str]) -> Any:
        if isinstance(key, tuple | list):
            return Struct(*((self._path_of(part), self[part]) for part in key))
        path = self._path_of(key)
        field = self._find(path)
        if field is None:
            raise KeyError(f"no field {path!r} among {list(self._children)}")
        return field

    def _path_of(self, key: Any) -> str:
        if isinstance(key, str):
            return key
        if not isinstance(key, int | np.integer):
            raise TypeError(f"expected a position, a name or a path, got {type(key).__name__}")
        if not -len(self) <= key < len(self):
            raise IndexError(f"no field at position {key} in a struct of {len(self)}")
        return list(self._children)[key]

    def __getattr__(self, name: str) -> Any:
        try:
            return self._children[name]
        except KeyError:
            raise AttributeError(f"no field {name!r} among {list(self._children)}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") or name in self._children:  # subclasses may keep private state
            raise TypeError(f"cannot assign {name!r}: build another Struct, for example with +")
        super().__setattr__(name, value)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self._find(path) is not None

    def __iter__(self) -> Iterator[Field]:
        return iter(self._children.values())

    def __len__(self) -> int:
        return len(self._children)

    def __add__(self, other: "Struct") -> "Struct":
        """The fields of both, merging structs of the same name."""
        if not isinstance(other, Struct):
            return NotImplemented
        draft: _Draft = dict(self._children)
        for name, child in other._children.items():
            _merge(draft, name, child, name)
        return Struct(*_finish(draft).items())

    def __sub__(self, other: "Struct") -> "Struct":
        """Without the leaves and lists of `other`, nor the structs that this leaves empty."""
        if not isinstance(other, Struct):
            return NotImplemented
        return _subtract(self, other, "")


def Tuple(*fields: Any) -> Struct:
    """A struct whose children are named `field_0`, `field_1`, ..."""
    check_limits(fields=len(fields))
    return Struct(*((f"field_{position}", field) for position, field in enumerate(fields)))


def RawTuple(n: int) -> Struct:
    """A `Tuple` of `n` untyped leaves."""
    if n < 0:
        raise InvalidArgument(f"RawTuple: expected a number of fields, got {n}")
    check_limits(fields=n)
    return Tuple(*(Scalar() for _ in range(n)))


def split_path(path: str) -> list[str]:
    check_limits(depth=path.count(SEPARATOR) + 1)
    names = path.split(SEPARATOR)
    if "" in names:
        raise InvalidArgument(f"field names cannot be empty, got {path!r}")
    return names


def _open(draft: _Draft, name: str, path: str) -> _Draft:
    child = draft.setdefault(name, {})
    if isinstance(child, dict):
        return child
    if not isinstance(child, Struct):
        raise TypeError(f"{path}: cannot add fields to a {type(child).__name__}")
    opened: _Draft = dict(child._children)
    draft[name] = opened
    return opened


def _merge(draft: _Draft, name: str, field: Field, path: str) -> None:
    if name not in draft:
        draft[name] = field
    elif isinstance(field, Struct):
        level = _open(draft, name, path)
        for child_name, child in field._children.items():
            _merge(level, child_name, child, join(path, child_name))
    else:
        raise TypeError(f"{path}: there already is such a field, and only structs merge")


def _finish(draft: _Draft) -> dict[str, Field]:
    return {
        name: Struct(*_finish(child).items()) if isinstance(child, dict) else child
        for name, child in draft.items()
    }


def _subtract(left: Struct, right: Struct, path: str) -> Struct:
    kept: list[tuple[str, Field]] = []
    for name, mine in left._children.items():
        theirs = right._children.get(name)
        if theirs is None:
            kept.append((name, mine))
        elif isinstance(mine, Struct) and isinstance(theirs, Struct):
            if rest := _subtract(mine, theirs, join(path, name)):
                kept.append((name, rest))
        elif mine._kind != theirs._kind:
            raise TypeError(f"{join(path, name)}: cannot subtract a {theirs._kind} from a {mine._kind}")
    return Struct(*kept)
