"""Fill Numba's cache once per node, so that actors only read it, and check the head's storage.

It runs as a process of its own, beside Ray's start, and takes its memory with it when it ends.
"""

import gc
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from embedps._core.errors import InvalidArgument
from embedps_server.config import FIRST_EPOCH
from embedps_server.launch import events
from embedps_server.launch.settings import COORDINATOR, ClusterSettings, LaunchSettings, check_replicas


def _announce_compiling() -> None:
    from numba.core import event

    class Announcer(event.Listener):
        announced = False

        def on_start(self, _: Any) -> None:
            if not self.announced:
                self.announced = True
                text = "compiling the kernels; later starts read them from a cache"
                events.tell(sys.stdout.fileno(), progress=text)

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


def load_kernels() -> None:
    # Numba's modules are a great many objects that last for good. Collecting among them would slow
    # the start, and later stall calls.
    gc.disable()
    try:
        importlib.import_module("embedps_server.shard.server")
        gc.freeze()
    finally:
        gc.enable()


def _check_numbers(cluster: ClusterSettings, data_dir: Path) -> None:
    from embedps_server.coordinator.catalog import read_catalog
    from embedps_server.coordinator.ledger import check_fits
    from embedps_server.launch.placement import check_has_had, describe_size
    from embedps_server.launch.placement_file import recall_placement
    from embedps_server.layout import layout_of, present_formation
    from embedps_server.machine.disk import Disk

    stored = recall_placement(data_dir)
    catalog = None if cluster.catalog else read_catalog(Disk(), data_dir / COORDINATOR)
    asked = cluster.shards, cluster.replicas
    sizes = list(stored.sizes) if stored else []
    size = stored.present.size if stored and sizes else asked
    if catalog and catalog.HasField("unscaled"):
        _, *numbers = present_formation(catalog)
        size = numbers[0], numbers[1]
        sizes += [size, (catalog.unscaled.shards, catalog.unscaled.replicas)]
    # Another node may have been in charge, and have scaled it since. That one checks the numbers.
    if sizes and not (cluster.catalog and cluster.nodes):
        check_has_had(sizes, size, *asked)
    check_replicas(size[1], cluster.min_replicas, cluster.durability)
    check_fits(catalog, str(data_dir), *size, cluster.durability)
    if cluster.ray_address and catalog and layout_of(catalog).present != (FIRST_EPOCH, size[0], 1):
        raise InvalidArgument(
            "a cluster that has been scaled, or has replicas, cannot run with --ray-address: use psctl join"
        )
    if size != asked:
        text = f"this cluster has been scaled: it has {describe_size(*size)}, not {describe_size(*asked)}"
        events.tell(sys.stdout.fileno(), warning=text)


def main() -> None:
    launch = LaunchSettings.from_json(sys.stdin.readline())
    _announce_compiling()
    if launch.cluster is None:
        load_kernels()
        return
    from embedps_server.launch.checkpoint_probe import CheckpointProbe

    cluster, data_dir = launch.cluster, Path(launch.node.data_dir)
    try:
        _check_numbers(cluster, data_dir)
    except Exception as error:
        events.tell_failure(sys.stdout.fileno(), error)
        return
    probe = CheckpointProbe(cluster.checkpoint_dir, data_dir)
    load_kernels()
    if warning := probe.warning():
        events.tell(sys.stdout.fileno(), warning=warning)
    # pyarrow's exit handlers would wait for a probe that is still under way.
    os._exit(0)


if __name__ == "__main__":
    main()
