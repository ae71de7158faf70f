"""Fill Numba's cache once per node, so that actors only read it, and check the coordinator's folder.

It runs as a process of its own, beside Ray's start, and takes its memory with it when it ends.
"""

import gc
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from .errors import error_kind
from .settings import COORDINATOR, Plan


def _announce_compiling() -> None:
    from numba.core import event

    class Announcer(event.Listener):
        announced = False

        def on_start(self, _: Any) -> None:
            if not self.announced:
                self.announced = True
                text = "compiling the kernels; later starts read them from a cache"
                print(json.dumps({"progress": text}), flush=True)

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())


def load_kernels() -> None:
    # Numba's modules are a great many objects that last for good. Collecting among them would slow
    # the start, and later stall calls.
    gc.disable()
    try:
        importlib.import_module("embedps_server.service.shard_server")
        gc.freeze()
    finally:
        gc.enable()


def main() -> None:
    plan = Plan.from_json(sys.stdin.readline())
    _announce_compiling()
    if plan.cluster:
        from ..service.catalog import check_folder

        try:
            check_folder(Path(plan.node.data_dir, COORDINATOR), plan.cluster.shards, plan.cluster.durability)
        except Exception as error:
            print(json.dumps({"error": str(error), "kind": error_kind(error) or "Error"}), flush=True)
            return
    load_kernels()


if __name__ == "__main__":
    main()
