"""How a cluster is doing. A member that is down is reported, and the rest still shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import grpc

from embedps._api.schedule import CheckpointSchedule, schedule_from
from embedps._calls.stats import ShardStats, stats_from
from embedps._core.errors import Error, Unavailable
from embedps._transport.connection import Connection
from embedps._transport.link import Link
from embedps._wire.grpc_errors import error_from
from embedps.v1 import coordinator_pb2

_PATIENCE = 2.0


@dataclass(frozen=True)
class CallTotals:
    """What a shard's process has served of one method."""

    calls: int
    seconds: float
    ids: int


@dataclass(frozen=True)
class ReplicaStatus:
    """`role` is "primary", "backup", "catching up" or "down". `lag` is in records, and 0 while in step."""

    index: int
    role: str
    address: str
    node: str = ""
    pid: int | None = None
    folder: str = ""
    lag: int = 0
    problem: str = ""


@dataclass(frozen=True)
class ShardStatus:
    """If it is not `healthy`, `problem` says why; if it did not answer, `pid` is None and its counts 0.

    All but `replicas` is the primary's. `healthy` needs every replica in step.

    `transport` is how this client's rows reach it: "shared memory", "socket" or "grpc". `longest_stall`
    is the longest that a snapshot, a checkpoint or a clone held up its process's calls, in seconds.
    """

    index: int
    address: str
    healthy: bool
    problem: str = ""
    node: str = ""
    pid: int | None = None
    transport: str = "grpc"
    rows: int = 0
    bytes: int = 0
    memory_budget: int = 0
    snapshots: int = 0
    longest_stall: float = 0.0
    tables: Mapping[str, ShardStats] = field(default_factory=dict)
    methods: Mapping[str, CallTotals] = field(default_factory=dict)
    replicas: tuple[ReplicaStatus, ...] = ()


@dataclass(frozen=True)
class CoordinatorStatus:
    address: str
    healthy: bool
    problem: str = ""
    pid: int | None = None
    durability: str = ""
    standbys: tuple[str, ...] = ()


@dataclass(frozen=True)
class ClusterStatus:
    """`healthy` is about serving. A scheduled checkpoint that failed shows in `checkpoint_schedule`."""

    coordinator: CoordinatorStatus
    shards: tuple[ShardStatus, ...]
    checkpoint_schedule: CheckpointSchedule | None = None

    @property
    def healthy(self) -> bool:
        return self.coordinator.healthy and all(shard.healthy for shard in self.shards)


def cluster_status(connection: Connection) -> ClusterStatus:
    links, address = connection.links, connection.settings.address
    patience = min(_PATIENCE, connection.settings.timeout)
    has_tables, reports, schedule = bool(connection.tables), None, None
    try:
        deadline = connection.deadline(patience)
        cluster = connection.ask("GetCluster", coordinator_pb2.GetClusterRequest(), deadline)
        has_tables = bool(connection.ask("ListTables", coordinator_pb2.ListTablesRequest(), deadline).tables)
        address, *standbys = cluster.coordinators or [address]
        problem, schedule = cluster.catalog_problem, schedule_from(cluster)
        coordinator = CoordinatorStatus(
            address, not problem, problem, cluster.pid, cluster.durability, tuple(standbys)
        )
        connection.open().follow(cluster)
        reports = cluster.shards if cluster.id == connection.cluster else None
    except Unavailable as error:
        coordinator = CoordinatorStatus(address, False, str(error))
    shards = []
    for answer in connection.at_once(
        lambda link: _shard_status(connection, link, patience, has_tables), links
    ):
        if isinstance(answer, Error):
            raise answer
        shards.append(_with_replicas(connection, answer, reports[answer.index]) if reports else answer)
    return ClusterStatus(coordinator, tuple(shards), schedule)


def _with_replicas(
    connection: Connection, shard: ShardStatus, report: coordinator_pb2.Cluster.Shard
) -> ShardStatus:
    if not report.replicas:
        return shard
    address_of = connection.open().address_of
    replicas = tuple(
        ReplicaStatus(
            number,
            each.role,
            address_of(each),
            each.node,
            each.pid or None,
            each.folder,
            each.lag,
            each.problem,
        )
        for number, each in enumerate(report.replicas)
    )
    problems = [shard.problem, report.problem] + [
        f"replica {each.index} is {each.role}" + (f": {each.problem}" if each.problem else "")
        for each in replicas
        if each.role not in ("primary", "backup") or each.problem
    ]
    problem = "; ".join(filter(None, problems))
    replicas = tuple(
        replace(each, problem=shard.problem or each.problem) if each.role == "primary" else each
        for each in replicas
    )
    return replace(shard, healthy=not problem, problem=problem, replicas=replicas)


def _transport(connection: Connection, link: Link, patience: float) -> str:
    if link.segments is not None and link.segments.works(connection.deadline(4 * patience)):
        return "shared memory"
    return "socket" if link.sockets is not None and link.sockets.works(patience) else "grpc"


def _shard_status(connection: Connection, link: Link, patience: float, has_tables: bool) -> ShardStatus:
    try:
        status = link.status(patience)
    except grpc.RpcError as failure:
        problem = str(error_from(failure, link.where()))
        return ShardStatus(
            link.index,
            link.address,
            False,
            problem,
            replicas=(ReplicaStatus(0, "down", link.address, problem=problem),),
        )
    problems = [
        f"table {table.info.spec.name!r} is lost: {table.lost}" for table in status.tables if table.lost
    ]
    if status.lost and has_tables:
        problems.append(f"its rows are lost: {status.lost}")
    if status.write_error:
        problems.append(status.write_error)
    return ShardStatus(
        index=link.index,
        address=link.address,
        healthy=not problems,
        problem="; ".join(problems[:3]),
        node=status.node,
        pid=status.pid,
        transport=_transport(connection, link, patience),
        rows=sum(table.rows for table in status.tables),
        bytes=sum(table.bytes for table in status.tables),
        memory_budget=status.memory_budget,
        snapshots=status.snapshots,
        longest_stall=status.longest_stall,
        tables={table.info.spec.name: stats_from(table) for table in status.tables},
        methods={
            name: CallTotals(each.calls, each.seconds, each.ids) for name, each in status.methods.items()
        },
        replicas=(
            ReplicaStatus(status.replica, "primary", link.address, status.node, status.pid, status.folder),
        ),
    )
