"""A table's spec: checked once here, for clients and servers alike."""

import dataclasses
import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import xxhash
from google.protobuf.message import Message

from embedps import init, optim
from embedps._core.checks import INT64_MAX, checked_name, dtype_name, flag, real_number, whole_number
from embedps._core.errors import Error, InvalidArgument
from embedps._core.limits import MAX_ROW_AXES, MAX_ROW_WIDTH
from embedps._core.messages import copied
from embedps.v1 import table_pb2

# Keyed by their field in table.proto.
OPTIMIZERS: dict[str, type[optim.Optimizer]] = {
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rowwise_adagrad": optim.RowwiseAdagrad,
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "ftrl": optim.FTRL,
}
INITIALIZERS: dict[str, type[init.Initializer]] = {
    "zeros": init.Zeros,
    "ones": init.Ones,
    "constant": init.Constant,
    "uniform": init.Uniform,
    "normal": init.Normal,
    "truncated_normal": init.TruncatedNormal,
}
_NAMED_INITIALIZERS = ("zeros", "ones", "uniform", "normal")
_OPTIONAL_COUNTS = {"capacity": 1, "index_num": 1, "export_history": 0}

# About the most that a shard spends on a row's hash bucket, stamps and place in the order of use.
ROW_OVERHEAD_BYTES = 60
_POLICY_BYTES, _AGE_BYTES = {"lru": 0, "lfu": 16}, 8
# By `value_dtype`.
LARGEST_VALUES = {"float32": math.inf, "bfloat16": 2.0**128 - 2.0**120, "float16": 65_504.0}
_LONGEST_TTL_SECONDS = 100 * 365 * 86_400


@dataclass(frozen=True)
class TableSpec:
    """What a table was created with, or last altered to. The fields are `create_table`'s arguments."""

    name: str
    value_shape: tuple[int, ...]
    capacity: int | None
    optimizer: optim.Optimizer
    initializer: init.Initializer
    seed: int
    index_num: int | None = None
    key_dtype: str = "int64"
    value_dtype: str = "float32"
    admit_after: int = 1
    trainable: bool = True
    export_history: int | None = None
    eviction: str = "lru"
    ttl: float | None = None

    def __post_init__(self) -> None:
        what = f"table {checked_name(self.name, 'table')!r}"
        checked = {
            "value_shape": _checked_shape(self.value_shape, f"{what}: dim"),
            "optimizer": checked_optimizer(self.optimizer, what),
            "initializer": checked_initializer(self.initializer, what),
            "seed": whole_number(self.seed, f"{what}: seed", -(2**63), 2**64 - 1) % 2**64,
            "key_dtype": _checked_dtype(self.key_dtype, ("int64", "int32"), f"{what}: key_dtype"),
            "value_dtype": _checked_dtype(self.value_dtype, tuple(LARGEST_VALUES), f"{what}: value_dtype"),
            "admit_after": whole_number(self.admit_after, f"{what}: admit_after", 1),
            "trainable": flag(self.trainable, f"{what}: trainable"),
            "ttl": _checked_ttl(self.ttl, f"{what}: ttl"),
        }
        for name, least in _OPTIONAL_COUNTS.items():
            if getattr(self, name) is not None:
                checked[name] = whole_number(getattr(self, name), f"{what}: {name}", least)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.capacity is None and self.index_num is None:
            raise InvalidArgument(f"{what}: give a capacity, or index_num if its ids lie in [0, index_num)")
        if not isinstance(self.eviction, str) or self.eviction not in _POLICY_BYTES:
            raise InvalidArgument(f'{what}: eviction: expected "lru" or "lfu", got {self.eviction!r:.80}')
        if (
            self.value_dtype != "float32"
            and _largest_value(self.initializer) > LARGEST_VALUES[self.value_dtype]
        ):
            raise InvalidArgument(
                f"{what}: {self.initializer} gives values beyond those of {self.value_dtype}"
            )
        if self.key_dtype == "int32" and self.index_num is not None:
            whole_number(self.index_num, f"{what}: index_num for int32 keys", 1, 2**31)

    @property
    def dim(self) -> int | tuple[int, ...]:
        """The width of a row, or its shape if it has several axes."""
        return self.value_shape[0] if len(self.value_shape) == 1 else self.value_shape

    @property
    def row_bytes(self) -> int:
        """About the most memory that a resident row takes, optimizer state and index included."""
        overhead = ROW_OVERHEAD_BYTES + _POLICY_BYTES[self.eviction] + (_AGE_BYTES if self.ttl else 0)
        return 4 * (self._value_words + self.optimizer._state_width(self._width)) + overhead

    @property
    def _value_words(self) -> int:
        return self._width if self.value_dtype == "float32" else (self._width + 1) // 2

    @cached_property
    def _width(self) -> int:
        return math.prod(self.value_shape)

    @cached_property
    def _id_range(self) -> tuple[int, int]:
        if self.index_num is not None:
            return 0, self.index_num - 1
        return (-(2**31), 2**31 - 1) if self.key_dtype == "int32" else (-(2**63), INT64_MAX)

    def _differences(self, other: "TableSpec") -> str:
        """In words. Empty if there are none."""
        names = ["dim", *(field.name for field in dataclasses.fields(self) if field.name != "value_shape")]
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        return "; ".join(
            f"{name} is {own!r}, not {its!r}" for name, (own, its) in pairs.items() if own != its
        )

    def _shard_capacity(self, shard: int, shards: int) -> int:
        if self.capacity is not None:
            return self.capacity // shards + (shard < self.capacity % shards)
        assert self.index_num is not None
        return self.index_num // shards + (self.index_num % shards if shard == shards - 1 else 0)


def default_seed(name: str) -> int:
    return xxhash.xxh64_intdigest(checked_name(name, "table").encode())


def _checked_shape(dim: Any, what: str) -> tuple[int, ...]:
    sizes = dim if isinstance(dim, tuple | list) else (dim,)
    if not 1 <= len(sizes) <= MAX_ROW_AXES:
        raise InvalidArgument(f"{what}: expected 1 to {MAX_ROW_AXES} axes, got {len(sizes)}")
    shape = tuple(whole_number(size, what, 1, MAX_ROW_WIDTH) for size in sizes)
    whole_number(math.prod(shape), f"{what}: values in a row", 1, MAX_ROW_WIDTH)
    return shape


def _largest_value(initializer: init.Initializer) -> float:
    if isinstance(initializer, init.Normal | init.TruncatedNormal):
        # Draws of 24 bits reach no further than 8 deviations.
        return abs(initializer.mean) + initializer.std * (8 if isinstance(initializer, init.Normal) else 2)
    return max(map(abs, dataclasses.astuple(initializer)), default=0.0)


def _checked_ttl(ttl: Any, what: str) -> float | None:
    if ttl is None:
        return None
    seconds = real_number(ttl.total_seconds() if isinstance(ttl, timedelta) else ttl, what, 0)
    if seconds > _LONGEST_TTL_SECONDS:
        raise InvalidArgument(f"{what}: expected seconds, and at most 100 years of them, got {seconds}")
    return seconds or None


def _checked_dtype(dtype: Any, allowed: tuple[str, ...], what: str) -> str:
    name = dtype_name(dtype)
    if name not in allowed:
        raise InvalidArgument(f"{what}: expected {' or '.join(allowed)}, got {name:.80}")
    return name


def checked_optimizer(optimizer: Any, what: str) -> optim.Optimizer:
    if type(optimizer) not in OPTIMIZERS.values():
        raise InvalidArgument(f"{what}: expected an optimizer from embedps.optim, got {optimizer!r:.80}")
    return optimizer


def checked_initializer(initializer: Any, what: str) -> init.Initializer:
    if isinstance(initializer, str) and initializer in _NAMED_INITIALIZERS:
        return INITIALIZERS[initializer]()
    if type(initializer) not in INITIALIZERS.values():
        raise InvalidArgument(
            f"{what}: expected an initializer from embedps.init or one of {_NAMED_INITIALIZERS}, "
            f"got {initializer!r:.80}"
        )
    return initializer


def rule_fields(rule: optim.Optimizer | init.Initializer) -> dict[str, Any]:
    """An optimizer or initializer as the keyword arguments of its message."""
    kind = next(name for name, each in (OPTIMIZERS | INITIALIZERS).items() if each is type(rule))
    return {kind: dataclasses.asdict(rule)}


def rule_from_message(message: table_pb2.Optimizer | table_pb2.Initializer) -> Any:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise InvalidArgument(f"{message.DESCRIPTOR.name}: expected one of its kinds to be set")
    numbers = getattr(message, kind)
    arguments = {field.name: getattr(numbers, field.name) for field in numbers.DESCRIPTOR.fields}
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    return (OPTIMIZERS | INITIALIZERS)[kind](**arguments)


def spec_to_message(spec: TableSpec) -> table_pb2.TableSpec:
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    fields.update(optimizer=rule_fields(spec.optimizer), initializer=rule_fields(spec.initializer))
    # Clients of 0.1.0 take no other value_dtype, and defaults are left out, as they were then.
    fields.update(value_dtype="float32", narrow_dtype=spec.value_dtype.removeprefix("float32"))
    fields.update(eviction=spec.eviction.removeprefix("lru"))
    return table_pb2.TableSpec(**fields)


def spec_from_message(message: table_pb2.TableSpec) -> TableSpec:
    fields = {field.name: getattr(message, field.name) for field in dataclasses.fields(TableSpec)}
    fields.update(
        {name: None for name in _OPTIONAL_COUNTS if not message.HasField(name)},  # type: ignore[arg-type]
        value_shape=tuple(message.value_shape),
        value_dtype=message.narrow_dtype or message.value_dtype,
        eviction=message.eviction or "lru",
        optimizer=rule_from_message(message.optimizer),
        initializer=rule_from_message(message.initializer),
    )
    return TableSpec(**fields)


def refuse_unknown_settings(message: Message, what: str) -> None:
    """For servers. A client may use a table without knowing all about it."""
    known = copied(message)
    known.DiscardUnknownFields()
    if known.ByteSize() != message.ByteSize():
        raise InvalidArgument(f"{what} has a setting that this version of embedps does not know; upgrade it")


def check_taken(message: table_pb2.TableSpec, settings: dict[str, Any]) -> None:
    """A cluster of 0.1.0 passes over those that it does not know."""
    spec = spec_from_message(message)
    if ignored := [name for name, value in settings.items() if getattr(spec, name) != value]:
        raise Error(
            f"table {spec.name!r} is there, but without {ignored}: the cluster is too old; upgrade it"
        )
