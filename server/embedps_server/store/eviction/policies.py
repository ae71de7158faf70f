"""By `TableSpec.eviction`."""

from embedps_server.store.eviction.lfu import Lfu
from embedps_server.store.eviction.lru import Lru
from embedps_server.store.eviction.policy import Policy

POLICIES: dict[str, type[Policy]] = {"lru": Lru, "lfu": Lfu}
