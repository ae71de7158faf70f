"""One call on several shards at once."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from embedps._errors import DataLoss, Error, NotFound, SpecChanged, Unavailable
from embedps._transport.connection import Connection
from embedps._transport.forks import traffic
from embedps._transport.link import Link
from embedps._transport.part import Part
from embedps._transport.retry import until
from embedps.v1 import shard_pb2

T = TypeVar("T")


def exchange(
    connection: Connection,
    what: str,
    parts: Sequence[Part],
    deadline: float,
    finish: Callable[[], T],
    start_over: Callable[[], T] | None,
) -> T:
    """Send the parts, and return `finish()` while their replies can be read.

    If a table's spec has changed and no shard has been touched, `start_over` plans the call again.
    """
    _try_streams(parts, deadline)
    while waiting := [part for part in parts if part.reply is None]:
        results = connection.at_once(lambda part: part.send(deadline, connection.relocate), waiting)
        failed = [
            (part.link, error) for part, error in zip(waiting, results, strict=True) if error is not None
        ]
        if not failed:
            break
        for link in [link for link, error in failed if isinstance(error, NotFound)][:1]:
            # The shard knows a dropped table only by its number; this raises with its name.
            with suppress(Unavailable):
                refresh_specs(connection, link, parts[0].request.call.tables, deadline)
        outdated = [link for link, error in failed if isinstance(error, SpecChanged)]
        resume = partial(_resume, connection, what, parts, finish)
        raise_failures(what, [each for each in failed if each[0] not in outdated], resume)
        try:
            refresh_specs(connection, outdated[0], parts[0].request.call.tables, deadline)
            if time.monotonic() > deadline:
                raise Unavailable(f"{outdated[0].where()}: the tables keep changing")
        except Unavailable as error:
            raise_failures(what, [(link, error) for link in outdated], resume)
        if start_over is not None and not any(part.maybe_applied for part in parts):
            _release(parts)
            return start_over()
        for part in waiting:
            call = part.request.call
            call.revisions[:] = [connection.tables[key].revision for key in call.tables]
    try:
        return finish()
    finally:
        _release(parts)


def _try_streams(parts: Sequence[Part], deadline: float) -> None:
    """The usual way, all from this thread."""
    with traffic:
        for part in parts:
            if part.reply is None:
                part.begin(deadline)
        for part in parts:
            part.collect()


def _resume(connection: Connection, what: str, parts: Sequence[Part], finish: Callable[[], T]) -> T:
    _ = connection.links
    if any(part.released for part in parts):
        raise Error(f"{what}: this call has been finished already")
    return exchange(connection, what, parts, connection.deadline(), finish, None)


def _release(parts: Iterable[Part]) -> None:
    for part in parts:
        part.release()


def raise_failures(what: str, failed: Sequence[tuple[Link, Any]], resume: Callable[[], Any]) -> None:
    """A refusal comes first; otherwise one `Unavailable` names every shard that did not confirm."""
    for _, error in failed:
        if not isinstance(error, Unavailable):
            raise type(error)(f"{what}: {error}")
    if failed:
        causes = "; ".join(dict.fromkeys(str(error) for _, error in failed))
        raise Unavailable(
            f"{what}: not confirmed by {causes}", tuple(link.index for link, _ in failed), resume
        )


def refresh_specs(
    connection: Connection, link: Link, incarnations: Iterable[int], deadline: float
) -> list[shard_pb2.TableStatus]:
    """Read tables from a shard, not the coordinator, which training must be able to do without."""
    wanted = sorted(set(incarnations))

    def attempt(timeout: float) -> list[shard_pb2.TableStatus]:
        status = link.status(timeout, wanted)
        if lost := status.lost or next((table.lost for table in status.tables if table.lost), ""):
            raise DataLoss(f"{link.where()}: the rows are lost: {lost}; restore the table or drop it")
        if status.cluster != connection.cluster:
            raise NotFound(f"{link.where()} now belongs to another cluster; connect again")
        if status.revision < max(connection.tables[key].revision for key in wanted):
            raise Unavailable(f"{link.where()}: the table has not arrived there yet")
        for key in set(wanted) - {table.info.incarnation for table in status.tables}:
            raise NotFound(f"table {connection.tables[key].spec.name!r} was dropped")
        for table in status.tables:
            connection.learn(table.info)
        return list(status.tables)

    return until(deadline, link.where, attempt, connection.relocate)
