"""A `SiteMap` as text, and its file in a data folder. The names of its fields are the keys there."""

import contextlib
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from embedps._core.errors import DataLoss
from embedps._core.files import drafted
from embedps_server.config import FIRST_EPOCH
from embedps_server.launch.settings import ClusterSettings
from embedps_server.launch.site_map import Arrival, EpochPlaces, KnownNode, Place, SiteMap
from embedps_server.launch.sites import Site
from embedps_server.launch.sizes import Size
from embedps_server.lineup import Formation

log = logging.getLogger("embedps")

_FILE = "placement.json"


def site_map_to_json(site_map: SiteMap) -> str:
    return json.dumps(asdict(site_map), indent=2)


def _place(entry: dict[str, Any]) -> Place:
    return Place(Site(**entry["site"]), int(entry["offset"]))


def _epoch(entry: dict[str, Any]) -> EpochPlaces:
    return EpochPlaces(Formation(*map(int, entry["formation"])), tuple(map(_place, entry["places"])))


def _from_list(entries: list[dict[str, Any]]) -> SiteMap:
    """As 0.1.0 wrote it."""
    sites = (Site(each["host"], each["pin"], each["on_loopback"]) for each in entries)
    places = tuple(Place(site, offset) for offset, site in enumerate(sites, 1))
    return SiteMap(EpochPlaces(Formation(FIRST_EPOCH, len(places), 1), places))


def site_map_from_json(text: str | bytes) -> SiteMap:
    fields = json.loads(text)
    if fields and isinstance(fields, list):
        return _from_list(fields)
    arrival = fields["arrival"]
    return SiteMap(
        present=_epoch(fields["present"]),
        coming=fields["coming"] and _epoch(fields["coming"]),
        arrival=arrival and Arrival(arrival["seat"], _place(arrival["place"])),
        has_had_replicas=fields["has_had_replicas"],
        sizes=tuple((shards, replicas) for shards, replicas in fields["sizes"]),
        nodes=tuple(KnownNode(**{**each, "site": Site(**each["site"])}) for each in fields["nodes"]),
        has_shrunk=fields["has_shrunk"],
    )


def recall_site_map(data_dir: str | Path) -> SiteMap | None:
    """None for a new data folder."""
    file = Path(data_dir, _FILE)
    try:
        return site_map_from_json(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        advice = "remove it, and start with every node present to have it written again"
        raise DataLoss(f"{file} is damaged; {advice}") from None


def present_size(data_dir: str, cluster: ClusterSettings) -> Size:
    site_map = recall_site_map(data_dir)
    return site_map.present.size if site_map and site_map.sizes else (cluster.shards, cluster.replicas)


class SiteMapFile:
    def __init__(self, data_dir: str) -> None:
        self._data_dir = data_dir
        self._failure = ""
        self._stored: SiteMap | None = None
        with contextlib.suppress(DataLoss):
            self._stored = recall_site_map(data_dir)

    def remember(self, site_map: SiteMap, has_catalog: bool = True) -> str:
        """Returns why it could not, if so. The file is then as it was."""
        if self._stored and not has_catalog:
            # Nothing has accepted --shards yet, and it may have been mistyped.
            was, now = self._stored.present.formation, site_map.present.formation
            if was.epoch == now.epoch and was.shards != now.shards:
                return ""
        try:
            if site_map != self._stored:
                with drafted(Path(self._data_dir, _FILE)) as draft:
                    draft.write_text(site_map_to_json(site_map))
            self._stored, self._failure = site_map, ""
        except OSError as error:
            if (failure := f"cannot note where the shards run: {error}") != self._failure:
                log.warning("%s", failure)
            self._failure = failure
        return self._failure
