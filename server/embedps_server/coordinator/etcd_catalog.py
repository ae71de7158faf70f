"""The catalog in etcd, and the key whose holder is the coordinator in charge."""

import base64
import contextlib
import copy
import zlib
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from embedps._core.errors import CapacityExceeded, DataLoss, InvalidArgument, Unavailable
from embedps.v1.storage_pb2 import Catalog
from embedps_server.config import EtcdAccess
from embedps_server.coordinator.etcd import Etcd
from embedps_server.log.frames import VERSION
from embedps_server.rpc.hosting import unanswered_on_failure

# A standby takes over once the one in charge has been silent for this long.
_LEASE_SECONDS = 3
# etcd takes 1.5 MiB by default. The rest is room for failovers and drops.
_MOST_BYTES, _MOST_RESERVED_BYTES = 1400 << 10, 1 << 20
_LEAST_ANSWERS = 8


class Holder(NamedTuple):
    """Who is in charge."""

    address: str
    # If it is this coordinator: a number that is new each time. Otherwise 0.
    charge: int


def _text(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _packed(catalog: Catalog, most_bytes: int) -> bytes:
    """The answers to the oldest changes make room, if they must."""
    while len(raw := bytes([VERSION]) + zlib.compress(catalog.SerializeToString(), 1)) > most_bytes:
        if len(catalog.finished) <= _LEAST_ANSWERS:
            raise CapacityExceeded(f"the catalog would take {len(raw):,} bytes of etcd, over {most_bytes:,}")
        catalog = copy.deepcopy(catalog)
        del catalog.finished[: len(catalog.finished) // 2]
    return raw


class EtcdCatalog:
    def __init__(self, access: EtcdAccess) -> None:
        self.name, self._etcd = access.url, Etcd(access)
        self._keys = {
            key: _text(f"/embedps/{access.name}/{key}".encode()) for key in ("catalog", "holder", "placement")
        }
        # The lease of the holder's key, if that is ours, and the catalog's last revision in etcd.
        self._lease = self._revision = 0

    def _get(self, key: str) -> tuple[bytes, dict[str, Any]]:
        (entry,) = self._etcd.call("kv/range", {"key": self._keys[key]}).get("kvs") or [{}]
        return base64.b64decode(entry.get("value", "")), entry

    def _put_if(self, key: str, value: bytes, conditions: list[dict[str, Any]], lease: int = 0) -> int:
        """etcd's revision after it; 0 if a condition does not hold."""
        put = {"key": self._keys[key], "value": _text(value), "lease": str(lease)}
        reply = self._etcd.call("kv/txn", {"compare": conditions, "success": [{"request_put": put}]})
        return int(reply["header"]["revision"]) if reply.get("succeeded") else 0

    def _is_at(self, key: str, revision: int) -> dict[str, Any]:
        return {"key": self._keys[key], "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}

    def _put_in_charge(self, key: str, value: bytes, *conditions: dict[str, Any]) -> int:
        # With no lease, one that is never given out: a key that is missing has the lease 0.
        ours = {
            "key": self._keys["holder"],
            "target": "LEASE",
            "result": "EQUAL",
            "lease": str(self._lease or -1),
        }
        if not (revision := self._put_if(key, value, [ours, *conditions])):
            raise Unavailable(f"another coordinator has written to {self.name}")
        return revision

    def campaign(self, address: str) -> Holder:
        """Stay in charge, or take charge if nobody is. Call it several times a second."""
        if self._lease:
            self._etcd.call("lease/keepalive", {"ID": str(self._lease)})
        while True:
            holder, entry = self._get("holder")
            if entry:
                self._lease = self._lease if int(entry.get("lease", 0)) == self._lease else 0
                return Holder(holder.decode(), self._lease)
            self._lease = int(self._etcd.call("lease/grant", {"TTL": _LEASE_SECONDS})["ID"])
            self._put_if("holder", address.encode(), [self._is_at("holder", 0)], self._lease)

    def for_this_charge(self) -> "EtcdCatalog":
        """One that never writes under a later lease, or over what a later coordinator has written."""
        return copy.copy(self)

    def resign(self) -> None:
        if lease := self._lease:
            self._lease = 0
            with contextlib.suppress(Unavailable):
                self._etcd.call("lease/revoke", {"ID": str(lease)})

    def check_in_charge(self) -> None:
        if not self._lease or int(self._get("holder")[1].get("lease", 0)) != self._lease:
            raise Unavailable("this coordinator is no longer in charge")

    def load(self) -> Catalog | None:
        raw, entry = self._get("catalog")
        self._revision = int(entry.get("mod_revision", 0))
        if not entry:
            return None
        if raw[:1] > bytes([VERSION]):
            raise InvalidArgument(
                f"{self.name} has format version {raw[0]}; this release reads up to {VERSION}"
            )
        try:
            return Catalog.FromString(zlib.decompress(raw[1:]))
        except (zlib.error, DecodeError) as error:
            raise DataLoss(f"the catalog in {self.name} is damaged: {error}") from None

    def reserve(self, catalog: Catalog) -> None:
        _packed(catalog, _MOST_RESERVED_BYTES)

    def write(self, catalog: Catalog) -> None:
        raw = _packed(catalog, _MOST_BYTES)
        with unanswered_on_failure("the catalog may have been written"):
            self._revision = self._put_in_charge("catalog", raw, self._is_at("catalog", self._revision))

    def read_placement(self) -> bytes:
        return self._get("placement")[0]

    def write_placement(self, placement: bytes) -> None:
        self._put_in_charge("placement", placement)
