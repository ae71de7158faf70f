"""The server side of embedps. Its one public name is `LocalCluster`."""

from typing import TYPE_CHECKING, Any

import embedps
from embedps_server.installation import refuse_replaced_client

if TYPE_CHECKING:
    from embedps_server.launch.local import LocalCluster

__all__ = ["LocalCluster"]

refuse_replaced_client(embedps.__file__)


def __getattr__(name: str) -> Any:
    # Imported on first use: every process of a cluster, and `psctl --help`, pass through this file.
    if name == "LocalCluster":
        from embedps_server.launch.local import LocalCluster

        return LocalCluster
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
