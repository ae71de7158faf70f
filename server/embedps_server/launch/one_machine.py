"""The site map of a cluster whose head runs every replica."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from embedps._core.errors import DataLoss, InvalidArgument
from embedps_server.launch.ports import ANY_OFFSET, Ports
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, NodeSettings
from embedps_server.launch.shard_folders import epochs_with_rows, folder_reports
from embedps_server.launch.site_map import EpochPlaces, Place, SiteMap, site_map_at_start
from embedps_server.launch.site_map_file import recall_site_map
from embedps_server.launch.sites import Site


def placed_here(
    site_map: SiteMap, cluster: ClusterSettings, node: NodeSettings, is_free: Callable[[int], bool]
) -> SiteMap:
    """With a place for every seat. `is_free` is asked about the offsets of new ones."""
    site, ports = Site(node.advertise, "head", node.on_loopback), Ports(cluster, site_map.offsets())
    free = filter(is_free, ANY_OFFSET)

    def placed(epoch: EpochPlaces) -> EpochPlaces:
        offsets = [place.offset for place in epoch.places]
        offsets += [ports.take(site.host, free) for _ in range(len(offsets), epoch.formation.seats)]
        return EpochPlaces(epoch.formation, tuple(Place(site, offset) for offset in offsets))

    present, coming = placed(site_map.present), site_map.coming and placed(site_map.coming)
    return replace(site_map, present=present, coming=coming, arrival=None, nodes=())


def first_site_map(cluster: ClusterSettings, node: NodeSettings) -> SiteMap:
    """What to start, before there is a coordinator to ask."""
    stored, folders = recall_site_map(node.data_dir), folder_reports(node.data_dir)
    sites = stored.present.sites if stored else []
    if len({site.identity for site in sites}) > 1 and not folders:
        hosts = ", ".join(sorted({site.host for site in sites}))
        raise InvalidArgument(f"this cluster's shards are on other nodes ({hosts}); start it with --nodes")
    site_map, epochs = (
        site_map_at_start(stored, cluster.shards, cluster.replicas),
        epochs_with_rows(folders),
    )
    may_have_catalog = cluster.catalog or any(Path(node.data_dir, COORDINATOR).glob("catalog*"))
    if not may_have_catalog or (stored is None and len(epochs) == 1):
        site_map = site_map.without_catalog(epochs, (cluster.shards, cluster.replicas))
    return placed_here(site_map, cluster, node, lambda _: True)


def present_names(data_dir: str, first: SiteMap) -> list[str]:
    """For a process other than the coordinator's. On a full disk there may be no file, and no scaling."""
    with contextlib.suppress(DataLoss):
        return (recall_site_map(data_dir) or first).present.names()
    return first.present.names()
