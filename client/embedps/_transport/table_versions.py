"""The specs that a client has seen."""

from dataclasses import dataclass

from embedps._core.spec import TableSpec, spec_from_message
from embedps.v1.table_pb2 import TableInfo


@dataclass(frozen=True, eq=False)
class TableVersion:
    """A table at one revision. Compared by identity, which makes a quick cache key."""

    incarnation: int
    revision: int
    spec: TableSpec
    restores: int = 0
    imported: str = ""


class TableVersions(dict[int, TableVersion]):
    """The latest of each table, by incarnation."""

    def learn(self, info: TableInfo) -> TableVersion:
        version = self.get(info.incarnation)
        if version is None or version.revision < info.revision:
            version = TableVersion(
                info.incarnation, info.revision, spec_from_message(info.spec), info.restores, info.imported
            )
            self[info.incarnation] = version
        return version
