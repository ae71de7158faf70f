"""The server side of embedps. Its one public name is `LocalCluster`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cluster.local import LocalCluster

__all__ = ["LocalCluster"]


def __getattr__(name: str) -> Any:
    # Imported on first use: every process of a cluster, and `psctl --help`, pass through this file.
    if name == "LocalCluster":
        from .cluster.local import LocalCluster

        return LocalCluster
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
