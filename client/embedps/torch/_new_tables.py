"""Making a model's tables appear all at once with their first rows, though every rank tries to.

A rank fills drafts of its own, and one clone gives them their names. So no table is ever seen half filled,
and none is filled twice. A rank that sees an earlier one at work waits for it, for as long as that goes on.
"""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import xxhash

from embedps._api.client import Client
from embedps._api.table import Table, clone_tables
from embedps._core.errors import AlreadyExists, NotFound, Unavailable
from embedps._core.spec import TableSpec

_PATIENCE_SECONDS, _POLL_SECONDS = 10.0, 0.1


class NewTable(NamedTuple):
    spec: TableSpec
    fill: Callable[[Table], None]


def ensure_tables(client: Client, wanted: Mapping[str, NewTable]) -> dict[str, Table]:
    """By name. Those that exist are left alone."""
    while True:
        present = {table.name: table for table in client.tables()}
        if not (missing := [wanted[name] for name in sorted(wanted.keys() - present.keys())]):
            return {name: present[name] for name in wanted}
        stem = f"draft-{xxhash.xxh64_hexdigest(repr([each.spec.name for each in missing]).encode())}-"
        own = f"{stem}{secrets.token_hex(4)}-"
        try:
            _create(client, missing, stem, own)
        except (AlreadyExists, NotFound):
            # Another rank was first, and may have dropped our drafts.
            _drop(client, own)
            if not _any_exists(client, missing):
                raise
        except BaseException as error:
            if not isinstance(error, Unavailable):
                _drop(client, own)
            raise


def _create(client: Client, missing: list[NewTable], stem: str, own: str) -> None:
    drafts = {}
    for number, (spec, fill) in enumerate(missing):
        options: Any = {each.name: getattr(spec, each.name) for each in dataclasses.fields(spec)[2:]}
        draft = client.create_table(f"{own}{number}", spec.value_shape, **options)
        if number == 0 and _another_finishes(client, missing, stem, draft):
            return _drop(client, own)
        fill(draft)
        drafts[spec.name] = draft._key
    clone_tables(client._connection, drafts, "same", dict)
    # Also those of a rank that died.
    _drop(client, stem)


def _another_finishes(client: Client, missing: list[NewTable], stem: str, first_draft: Table) -> bool:
    progress, since = None, time.monotonic()
    while not _any_exists(client, missing):
        drafts = [table for table in client.tables() if table.name.startswith(stem)]
        if all(table._key >= first_draft._key for table in drafts):
            return _any_exists(client, missing)
        shards = client.status().shards
        now = [
            stats.rows for shard in shards for name, stats in shard.tables.items() if name.startswith(stem)
        ]
        if now != progress:
            progress, since = now, time.monotonic()
        elif time.monotonic() - since > _PATIENCE_SECONDS:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _any_exists(client: Client, missing: list[NewTable]) -> bool:
    return not {each.spec.name for each in missing}.isdisjoint(table.name for table in client.tables())


def _drop(client: Client, prefix: str) -> None:
    for table in client.tables():
        if table.name.startswith(prefix):
            with contextlib.suppress(NotFound):
                client.drop_table(table.name)
