"""What a cluster did between two readings of its counters. None stands for unknown."""

from collections.abc import Iterable, Mapping
from typing import Any

import embedps
from embedps_server.cli.output.display import ratio
from embedps_server.cli.output.problems import problems, state_of
from embedps_server.cli.output.table_report import room_of, skew

_NO_CALLS = embedps.CallTotals(0, 0.0, 0)
_NO_STATS = embedps.ShardStats(0, 0, 0, 0, 0, 0)

Pair = tuple[embedps.ShardStatus, embedps.ShardStatus]


def _calls(pairs: Iterable[Pair], seconds: float) -> dict[str, float | None]:
    """Over the shards that were one process at both readings: a restart resets these counters."""
    pairs = [(old, new) for old, new in pairs if new.pid and new.pid == old.pid]
    rates = {}
    for method in ("Lookup", "Push"):
        totals = [[shard.methods.get(method, _NO_CALLS) for shard in pair] for pair in pairs]
        calls, busy, ids = (
            sum(getattr(new, name) - getattr(old, name) for old, new in totals) if totals else None
            for name in ("calls", "seconds", "ids")
        )
        name = method.lower()
        rates[f"{name}_calls_per_second"] = ratio(calls, seconds)
        rates[f"{name}_ids_per_second"] = ratio(ids, seconds)
        rates[f"{name}_seconds"] = ratio(busy, calls)
    return rates


def _increase(pairs: list[Pair], tables: Iterable[str], counter: str) -> int:
    total = 0
    for table in tables:
        for old, new in pairs:
            if old.pid and table in new.tables:
                before, now = (getattr(shard.tables.get(table, _NO_STATS), counter) for shard in (old, new))
                # A restore, or a new table of the same name, counts from 0 again.
                total += now - before if now >= before else now
    return total


def _hit_ratio(pairs: list[Pair], tables: Iterable[str], prefix: str = "") -> float | None:
    hits = _increase(pairs, tables, f"{prefix}hits")
    return ratio(hits, hits + _increase(pairs, tables, f"{prefix}misses"))


def _table(pairs: list[Pair], spec: embedps.TableSpec, seconds: float) -> dict[str, Any]:
    counts: list[Any] = [getattr(new.tables.get(spec.name), "rows", None) for _, new in pairs]
    rows = None if None in counts else sum(counts)
    return {
        "name": spec.name,
        "rows": rows,
        "fill": ratio(rows, room_of(spec)),
        "skew": skew(counts),
        "hit_ratio": _hit_ratio(pairs, [spec.name]),
        "read_hit_ratio": _hit_ratio(pairs, [spec.name], "read_"),
        "expired_per_second": _increase(pairs, [spec.name], "expired") / seconds,
        "evictions_per_second": _increase(pairs, [spec.name], "evictions") / seconds,
        "stale_gradients_per_second": _increase(pairs, [spec.name], "stale_gradients") / seconds,
        "overflows_per_second": _increase(pairs, [spec.name], "overflows") / seconds,
    }


def between(
    before: embedps.ClusterStatus,
    after: embedps.ClusterStatus,
    seconds: float,
    specs: Mapping[str, embedps.TableSpec],
) -> dict[str, Any]:
    """One frame of psctl top, as --json prints it."""
    pairs = list(zip(before.shards, after.shards, strict=True))
    shards: list[dict[str, Any]] = [
        {
            "index": new.index,
            "state": state_of(new),
            "rows": new.rows if new.pid else None,
            "bytes": new.bytes if new.pid else None,
            "memory_budget": new.memory_budget if new.pid else None,
            "replicas": [
                {"index": each.index, "role": each.role, "lag": each.lag if each.pid else None}
                for each in new.replicas
            ],
            **_calls([(old, new)], seconds),
        }
        for old, new in pairs
    ]
    return {
        "seconds": seconds,
        "healthy": after.healthy,
        "problems": problems(after),
        **_calls(pairs, seconds),
        "hit_ratio": _hit_ratio(pairs, specs),
        "read_hit_ratio": _hit_ratio(pairs, specs, "read_"),
        "load_skew": skew([shard["lookup_ids_per_second"] for shard in shards]),
        "shards": shards,
        "tables": [_table(pairs, spec, seconds) for spec in specs.values()],
    }
