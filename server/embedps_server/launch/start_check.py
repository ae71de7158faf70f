"""Whether a head's options fit its data folder. This is known before any server starts."""

from pathlib import Path

from embedps._core.errors import InvalidArgument
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import FIRST_EPOCH
from embedps_server.coordinator.catalog import read_catalog
from embedps_server.coordinator.ledger import check_fits
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, check_replicas
from embedps_server.launch.site_map_file import recall_site_map
from embedps_server.launch.sizes import Size, check_has_had
from embedps_server.lineup import describe_size, lineup_of, present_formation
from embedps_server.machine.disk import Disk


def _size_to_start_with(cluster: ClusterSettings, data_dir: Path, catalog: Catalog | None) -> Size:
    """The one asked for or, once the cluster has been scaled, its present one."""
    stored, asked = recall_site_map(data_dir), (cluster.shards, cluster.replicas)
    had = list(stored.sizes) if stored else []
    size = stored.present.size if stored and had else asked
    if catalog and catalog.HasField("unscaled"):
        present = present_formation(catalog)
        size = present.shards, present.replicas
        had += [size, (catalog.unscaled.shards, catalog.unscaled.replicas)]
    # Another node may have been in charge, and have scaled it since. That one checks the numbers.
    if had and not (cluster.catalog and cluster.nodes):
        check_has_had(had, size, *asked)
    return size


def check_start(cluster: ClusterSettings, data_dir: Path) -> str | None:
    """Returns a warning, if there is one."""
    catalog = None if cluster.catalog else read_catalog(Disk(), data_dir / COORDINATOR)
    shards, replicas = size = _size_to_start_with(cluster, data_dir, catalog)
    check_replicas(replicas, cluster.min_replicas, cluster.durability)
    check_fits(catalog, str(data_dir), shards, replicas, cluster.durability)
    if cluster.ray_address and catalog and lineup_of(catalog).present != (FIRST_EPOCH, shards, 1):
        raise InvalidArgument(
            "a cluster that has been scaled, or has replicas, cannot run with --ray-address: use psctl join"
        )
    if size == (asked := (cluster.shards, cluster.replicas)):
        return None
    return f"this cluster has been scaled: it has {describe_size(*size)}, not {describe_size(*asked)}"
