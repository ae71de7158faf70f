"""Keeping a Lightning run's checkpoints and its tables in step."""

import importlib.util as _util

if _util.find_spec("lightning") is None:
    raise ModuleNotFoundError(
        "embedps.lightning needs Lightning: pip install 'embedps[lightning]'", name="lightning"
    )

from embedps._lightning import TableCheckpoints

__all__ = ["TableCheckpoints"]
