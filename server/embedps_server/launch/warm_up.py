"""Fill Numba's cache once per node, so that actors only read it, and check the head's storage.

It runs as a process of its own, beside Ray's start, and takes its memory with it when it ends.
"""

import gc
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from embedps_server.launch import events
from embedps_server.launch.settings import LaunchSettings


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


def main() -> None:
    launch = LaunchSettings.from_json(sys.stdin.readline())
    _announce_compiling()
    if launch.cluster is None:
        load_kernels()
        return
    from embedps_server.launch.checkpoint_probe import CheckpointProbe
    from embedps_server.launch.start_check import check_start

    cluster, data_dir = launch.cluster, Path(launch.node.data_dir)
    try:
        if warning := check_start(cluster, data_dir):
            events.tell(sys.stdout.fileno(), warning=warning)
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
