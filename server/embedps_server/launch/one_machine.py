"""The placement of a cluster whose head runs every replica."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from embedps._core.errors import DataLoss, InvalidArgument
from embedps_server.launch.placement import Epoch, Place, Placement, placement_at_start
from embedps_server.launch.placement_file import recall_placement
from embedps_server.launch.ports import ANY_OFFSET, Ports
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import epochs_with_rows, folder_reports
from embedps_server.launch.sites import Site


def placed_here(
    placement: Placement, cluster: ClusterSettings, node: NodeSettings, is_free: Callable[[int], bool]
) -> Placement:
    """With a place for every seat. `is_free` is asked about the offsets of new ones."""
    site, ports = Site(node.advertise, "head", node.on_loopback), Ports(cluster, placement.offsets())
    free = filter(is_free, ANY_OFFSET)

    def placed(epoch: Epoch) -> Epoch:
        offsets = [place.offset for place in epoch.places]
        offsets += [ports.take(site.host, free) for _ in range(len(offsets), epoch.formation.seats)]
        return Epoch(epoch.formation, tuple(Place(site, offset) for offset in offsets))

    present, coming = placed(placement.present), placement.coming and placed(placement.coming)
    return replace(placement, present=present, coming=coming, arrival=None, nodes=())


def first_placement(cluster: ClusterSettings, node: NodeSettings) -> Placement:
    """What to start, before there is a coordinator to ask."""
    stored, folders = recall_placement(node.data_dir), folder_reports(node.data_dir)
    sites = stored.present.sites if stored else []
    if len({site.identity for site in sites}) > 1 and not folders:
        hosts = ", ".join(sorted({site.host for site in sites}))
        raise InvalidArgument(f"this cluster's shards are on other nodes ({hosts}); start it with --nodes")
    placement, epochs = (
        placement_at_start(stored, cluster.shards, cluster.replicas),
        epochs_with_rows(folders),
    )
    may_have_catalog = cluster.catalog or any(Path(node.data_dir, COORDINATOR).glob("catalog*"))
    if not may_have_catalog or (stored is None and len(epochs) == 1):
        placement = placement.without_catalog(epochs, (cluster.shards, cluster.replicas))
    return placed_here(placement, cluster, node, lambda _: True)


def present_names(data_dir: str, first: Placement) -> list[str]:
    """For a process other than the coordinator's. On a full disk there may be no file, and no scaling."""
    with contextlib.suppress(DataLoss):
        return (recall_placement(data_dir) or first).present.names()
    return first.present.names()
