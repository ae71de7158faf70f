"""How a cluster is doing. A member that is down is reported, and the rest still shown."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import grpc

from embedps._api.scaling import ScalingStatus, scaling_of
from embedps._api.schedule import CheckpointSchedule, schedule_from
from embedps._calls.stats import ShardStats, stats_from
from embedps._core.errors import Error, Unavailable
from embedps._transport.connection import Connection
from embedps._transport.link import Link
from embedps._transport.retry import until
from embedps._transport.topology import Topology
from embedps._wire.grpc_errors import error_from
from embedps.v1 import coordinator_pb2, shard_pb2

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
    """The one in charge, and its `standbys` by address. If it is not `healthy`, `problem` says why."""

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
    # None unless one is under way.
    scaling: ScalingStatus | None = None

    @property
    def healthy(self) -> bool:
        return self.coordinator.healthy and all(shard.healthy for shard in self.shards)


def cluster_status(connection: Connection) -> ClusterStatus:
    while True:
        topology = connection.open()
        status = _cluster_status(connection, topology)
        if topology.successor is None:
            return status


def _cluster_status(connection: Connection, topology: Topology) -> ClusterStatus:
    address, patience = connection.settings.address, min(_PATIENCE, connection.settings.timeout)
    has_tables, report, schedule = bool(connection.tables), coordinator_pb2.Cluster(), None
    try:
        deadline = connection.deadline(patience)
        cluster = connection.get_cluster(deadline)
        has_tables = bool(connection.ask("ListTables", coordinator_pb2.ListTablesRequest(), deadline).tables)
        address, *standbys = cluster.coordinators or [address]
        problem, schedule = cluster.catalog_problem, schedule_from(cluster)
        coordinator = CoordinatorStatus(
            address, not problem, problem, cluster.pid, cluster.durability, tuple(standbys)
        )
        if (cluster.id, cluster.epoch) == (topology.cluster, topology.epoch):
            report = cluster
    except Unavailable as error:
        coordinator = CoordinatorStatus(address, False, str(error))
    scaling, shards = scaling_of(report), []

    def ask(link: Link) -> ShardStatus:
        try:
            # Shards refuse for a moment as they hand their rows over.
            status = (
                until(connection.deadline(patience), link.where, link.status, topology.relocate)
                if scaling
                else link.status(patience)
            )
        except grpc.RpcError as failure:
            return _silent_shard(link, str(error_from(failure, link.where())))
        except Error as error:
            return _silent_shard(link, str(error))
        return _shard_status(connection, link, status, patience, has_tables)

    for answer in connection.at_once(ask, topology.links):
        if isinstance(answer, Error):
            raise answer
        shards.append(_with_replicas(topology, answer, report) if report.shards else answer)
    return ClusterStatus(coordinator, tuple(shards), schedule, scaling)


def _with_replicas(topology: Topology, shard: ShardStatus, cluster: coordinator_pb2.Cluster) -> ShardStatus:
    report, address_of = cluster.shards[shard.index], topology.address_of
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
    replicas = replicas or shard.replicas
    lagging = [
        f"replica {each.index} is {each.role}" + (f": {each.problem}" if each.problem else "")
        for each in (replicas if report.replicas else ())
        if each.role not in ("primary", "backup") or each.problem
    ]
    # A replica that moves has a successor, which the shard can do without.
    if len(replicas) - len(lagging) >= cluster.replicas > 0:
        lagging = []
    elif len(replicas) < cluster.replicas:
        lagging.append(f"it has {len(replicas)} of its {cluster.replicas} replicas")
    problem = "; ".join(filter(None, [shard.problem, report.problem, *lagging]))
    replicas = tuple(
        replace(each, problem=shard.problem or each.problem) if each.role == "primary" else each
        for each in replicas
    )
    return replace(shard, healthy=not problem, problem=problem, replicas=replicas)


def _transport(connection: Connection, link: Link, patience: float) -> str:
    if link.segments is not None and link.segments.works(connection.deadline(4 * patience)):
        return "shared memory"
    return "socket" if link.sockets is not None and link.sockets.works(patience) else "grpc"


def _silent_shard(link: Link, problem: str) -> ShardStatus:
    replica = ReplicaStatus(0, "down", link.address, problem=problem)
    return ShardStatus(link.index, link.address, False, problem, replicas=(replica,))


def _shard_status(
    connection: Connection, link: Link, status: shard_pb2.ShardStatus, patience: float, has_tables: bool
) -> ShardStatus:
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
