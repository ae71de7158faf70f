"""What psctl says about a table: its spec, its counters, and the memory that it needs when full."""

import dataclasses
from typing import Any

import embedps
from embedps._core.spec import ROW_OVERHEAD_BYTES, rule_fields
from embedps_server.cli.output import display, printer

_COUNTERS = [field.name for field in dataclasses.fields(embedps.ShardStats)]


def room_of(spec: embedps.TableSpec) -> int:
    return spec.capacity or spec.index_num or 0


def bytes_on_shard(spec: embedps.TableSpec, shard: int, shards: int, rows: int | None = None) -> int:
    """About the most that a shard spends on `rows` rows of a table, by default on all that fit."""
    capacity = spec._shard_capacity(shard, shards)
    erasures = capacity if spec.export_history is None else spec.export_history // shards
    waiting = capacity if spec.admit_after > 1 else 0
    return (capacity if rows is None else rows) * spec.row_bytes + 8 * erasures + ROW_OVERHEAD_BYTES * waiting


def room_on_shard(name: str, shard: embedps.ShardStatus) -> int:
    """What the other tables leave of a shard's memory budget at present."""
    others = sum(stats.bytes for other, stats in shard.tables.items() if other != name)
    return max(shard.memory_budget - others, 0)


def skew(counts: list[Any]) -> float | None:
    """The largest shard's count over the mean: 1 is even."""
    return None if None in counts else display.ratio(max(counts) * len(counts), sum(counts))


def report(spec: embedps.TableSpec, cluster: embedps.ClusterStatus) -> dict[str, Any]:
    """What --json prints. A count is None if a shard that it depends on did not answer."""
    shards: list[dict[str, Any]] = []
    for shard in cluster.shards:
        stats = shard.tables.get(spec.name)
        shards.append(
            {
                "index": shard.index,
                **{name: getattr(stats, name, None) for name in _COUNTERS},
                "capacity": spec._shard_capacity(shard.index, len(cluster.shards)),
                "full_bytes": bytes_on_shard(spec, shard.index, len(cluster.shards)),
                "memory_budget": shard.memory_budget if shard.pid else None,
                "available_bytes": room_on_shard(spec.name, shard) if shard.pid else None,
            }
        )
    columns = {name: [shard[name] for shard in shards] for name in (*_COUNTERS, "full_bytes")}
    answered = [shard for shard in shards if shard["available_bytes"] is not None]
    return {
        **dataclasses.asdict(spec),
        "dim": spec.dim,
        "optimizer": _rule(spec.optimizer),
        "initializer": _rule(spec.initializer),
        **{name: None if None in column else sum(column) for name, column in columns.items()},
        "row_bytes": spec.row_bytes,
        "fits": all(shard["full_bytes"] <= shard["available_bytes"] for shard in answered),
        "shards": shards,
    }


def _rule(rule: Any) -> dict[str, Any]:
    ((kind, settings),) = rule_fields(rule).items()
    return {"kind": kind, **settings}


def shape_text(spec: embedps.TableSpec) -> str:
    return "x".join(map(str, spec.value_shape))


def describe(spec: embedps.TableSpec, cluster: embedps.ClusterStatus, as_json: bool) -> None:
    facts = report(spec, cluster)
    if as_json:
        printer.print_json(facts)
    else:
        _print_description(spec, facts)
    if not facts["fits"]:
        printer.note(
            f"warning: when full, table {spec.name!r} needs more memory than a shard's budget has left. "
            "New rows would be refused before any is evicted: lower the capacity, or raise --memory-budget."
        )


def _print_description(spec: embedps.TableSpec, facts: dict[str, Any]) -> None:
    number, size, room = display.number, display.size, room_of(spec)
    fill = display.percent(display.ratio(facts["rows"], room))
    looked_up = None if facts["hits"] is None else facts["hits"] + facts["misses"]
    read = None if facts["read_hits"] is None else facts["read_hits"] + facts["read_misses"]
    ids = "any" if spec.index_num is None else f"0 to {spec.index_num - 1:,}"
    history = room if spec.export_history is None else spec.export_history
    display.print_fields(
        {
            "Table": spec.name,
            "Dim": f"{shape_text(spec)} ({spec.value_dtype})",
            "Ids": f"{ids} ({spec.key_dtype})",
            "Optimizer": f"{spec.optimizer}{'' if spec.trainable else ', frozen'}",
            "Initializer": f"{spec.initializer}, seed {spec.seed}",
            "Admit after": display.counted(spec.admit_after, "lookup"),
            "Eviction": spec.eviction,
            "Ttl": display.duration(spec.ttl) if spec.ttl else "none",
            "Export history": display.counted(history, "erasure"),
            "Rows": f"{number(facts['rows'])} of {room:,} ({fill})",
            "Hit ratio": display.percent(display.ratio(facts["hits"], looked_up)),
            "Read hit ratio": display.percent(display.ratio(facts["read_hits"], read)),
            "Evictions": number(facts["evictions"]),
            "Expired": number(facts["expired"]),
            "Stale gradients": number(facts["stale_gradients"]),
            "Overflows": number(facts["overflows"]),
            "Memory": f"{size(facts['bytes'])} now, about {size(facts['full_bytes'])} when full",
        }
    )
    printer.result("")
    display.print_table(
        ["SHARD", "ROWS", "CAPACITY", "MEMORY", "WHEN FULL", "AVAILABLE", "BUDGET"],
        (
            [
                *(number(shard[name]) for name in ("index", "rows", "capacity")),
                *(size(shard[name]) for name in ("bytes", "full_bytes", "available_bytes", "memory_budget")),
            ]
            for shard in facts["shards"]
        ),
    )
