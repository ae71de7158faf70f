"""The head's settings as they travel to its nodes, and the copy that a node keeps of them."""

import contextlib
from dataclasses import fields
from pathlib import Path
from typing import cast

from google.protobuf import json_format

from embedps._core.errors import InvalidArgument
from embedps._core.files import drafted
from embedps.v1 import nodes_pb2
from embedps.v1.nodes_pb2 import NodeOrders, Plan
from embedps_server.config import Durability
from embedps_server.launch.posts import Post
from embedps_server.launch.settings import ClusterSettings, NodeSettings
from embedps_server.launch.site_map import SiteMap
from embedps_server.launch.sizes import check_has_had

_FILE = "orders.json"


def plan_of(cluster: ClusterSettings, node: NodeSettings) -> Plan:
    settings = NodeOrders.Settings(
        port=cluster.port,
        metrics_port=cluster.metrics_port or 0,
        socket_port=cluster.socket_port or 0,
        read_token_digest=cluster.read_token_digest,
        checkpoint_dir=cluster.checkpoint_dir,
        durability=cluster.durability,
        memory_budget=node.memory_budget or 0,
    )
    if cluster.catalog is None:
        return Plan(settings=settings)
    standby = NodeOrders.Standby(
        catalog=cluster.catalog,
        etcd_tls=node.etcd_ca_file is not None,
        etcd_login=node.etcd_user is not None,
        join_port=cluster.join_port,
        nodes=cluster.nodes,
        min_replicas=cluster.min_replicas,
        repair_after=cluster.repair_after,
        shards=cluster.shards,
        replicas=cluster.replicas,
    )
    return Plan(settings=settings, standby=standby)


def cluster_of(orders: NodeOrders | Plan) -> ClusterSettings:
    settings, standby = orders.settings, orders.standby
    return ClusterSettings(
        standby.shards,
        settings.port,
        settings.checkpoint_dir,
        cast(Durability, settings.durability),
        settings.metrics_port or None,
        nodes=standby.nodes,
        join_port=standby.join_port,
        socket_port=settings.socket_port or None,
        read_token_digest=settings.read_token_digest,
        replicas=standby.replicas,
        min_replicas=standby.min_replicas or 1,
        repair_after=standby.repair_after,
        catalog=standby.catalog or None,
    )


def post_from(message: nodes_pb2.Post) -> Post:
    return Post(**{field.name: getattr(message, field.name) for field in fields(Post)})


def check_follows(plan: Plan, former: Plan, site_map: SiteMap) -> None:
    """Raises if a cluster cannot change from the one to the other."""
    new, old, where = plan.settings, former.settings, f"the cluster in {former.standby.catalog}"
    asked, had = plan.standby, former.standby
    if site_map.sizes:
        check_has_had(site_map.sizes, site_map.present.size, asked.shards, asked.replicas)
    elif asked.shards != had.shards or asked.replicas < had.replicas:
        raise InvalidArgument(f"{where} needs --shards {had.shards} and --replicas {had.replicas} or more")
    if (new.durability == "none") != (old.durability == "none"):
        raise InvalidArgument(f'{where} has durability "{old.durability}", not "{new.durability}"')


def kept_orders(data_dir: str | Path) -> NodeOrders:
    """Empty if there are none, or they are damaged: the next coordinator to answer gives them again."""
    with contextlib.suppress(OSError, ValueError, json_format.ParseError):
        return json_format.Parse(Path(data_dir, _FILE).read_text(), NodeOrders(), ignore_unknown_fields=True)
    return NodeOrders()


def keep_orders(data_dir: str, orders: NodeOrders) -> None:
    """Only a node that runs a standby can do anything without the head."""
    file = Path(data_dir, _FILE)
    if not orders.HasField("standby"):
        return file.unlink(missing_ok=True)
    with drafted(file) as draft:
        draft.write_text(json_format.MessageToJson(orders))
