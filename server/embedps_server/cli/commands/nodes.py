"""psctl node."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from embedps._core.errors import DataLoss, Error, Unavailable
from embedps_server.cli.groups import command_group
from embedps_server.cli.options import AsJson, Yes
from embedps_server.cli.output import display, printer
from embedps_server.cli.target import Target, with_target

if TYPE_CHECKING:
    from embedps.v1.admin_pb2 import NodeList

app = command_group("List, drain and remove the cluster's nodes.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The node's name, as psctl node list shows it.")]
Wait = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for each move.")]

_POLL_SECONDS = 0.2


def _state(node: "NodeList.Node") -> str:
    if not node.is_up:
        return "away"
    return ("draining" if node.replicas else "drained") if node.is_drained else "up"


def roles_of(target: Target) -> list[list[str]]:
    """By shard and replica."""
    shards = target.get_cluster().shards
    return [[replica.role for replica in shard.replicas] or ["primary"] for shard in shards]


def _primaries(roles: Sequence[Sequence[str]]) -> set[str]:
    from embedps_server.launch.posts import shard_name

    return {shard_name(index, each.index("primary")) for index, each in enumerate(roles) if "primary" in each}


@app.command("list")
@with_target
def list_nodes(target: Target, as_json: AsJson = False) -> None:
    """Show each node, whether it is up, and its replicas."""
    from embedps.v1.admin_pb2 import ListNodesRequest

    listed = target.call("ListNodes", ListNodesRequest())
    try:
        primaries = _primaries(roles_of(target))
    except Error as error:
        printer.note(f"which replicas are primaries is not known: {error}")
        primaries = set()
    entries = [
        {
            "name": node.name,
            "state": _state(node),
            "drained": node.is_drained,
            "host": node.host,
            "identity": node.identity,
            "zone": node.zone,
            "replicas": list(node.replicas),
            "primaries": [name for name in node.replicas if name in primaries and node.is_up],
        }
        for node in listed.nodes
    ]
    if as_json:
        return printer.print_json(entries)
    rows = [
        (
            each["name"],
            each["state"],
            each["zone"] or "-",
            len(each["primaries"]),
            ", ".join(each["replicas"]) or "-",
        )
        for each in entries
    ]
    display.print_table(["NAME", "STATE", "ZONE", "PRIMARIES", "REPLICAS"], rows)
    for line in _news(listed):
        printer.note(line)


def _news(listed: "NodeList") -> list[str]:
    move, lines = listed.move, [f"waiting: {listed.problem}"] * bool(listed.problem)
    return [f"moving {move.replica} from {move.source} to {move.target}", *lines] if move.replica else lines


def watch(target: Target, method: str, request: object, wait: float) -> Iterator["NodeList"]:
    """Says what moves, until the caller has seen enough. A coordinator may restart meanwhile."""
    said: list[str] = []
    places, deadline, has_answered = None, time.monotonic() + wait, False
    while True:
        try:
            listed = target.call(method, request)
        except Unavailable as error:
            if not has_answered:
                raise
            news = [f"waiting: {error}"]
        else:
            has_answered, news = True, _news(listed)
            yield listed
            if places != (places := [list(node.replicas) for node in listed.nodes]):
                deadline = time.monotonic() + wait
        for line in news:
            if line not in said:
                printer.note(line)
        said = news
        if time.monotonic() >= deadline:
            raise Unavailable(f"no replica has moved in {wait:g} s; psctl node list shows how it goes on")
        time.sleep(_POLL_SECONDS)


@app.command()
@with_target
def drain(target: Target, name: Name, wait: Wait = 3600) -> None:
    """Move a node's replicas to the others, and give it no more."""
    from embedps.v1.admin_pb2 import DrainNodeRequest, ListNodesRequest

    identity = target.call("DrainNode", DrainNodeRequest(name=name)).drained
    left = None
    for listed in watch(target, "ListNodes", ListNodesRequest(), wait):
        node = next((node for node in listed.nodes if node.identity == identity), None)
        if node is None or not node.is_drained:
            raise Error(f"{name} is no longer being drained")
        if not node.replicas and node.name not in (listed.move.source, listed.move.target):
            break
        if left != (left := len(node.replicas)) and left:
            printer.note(f"{name} has {display.counted(left, 'replica')} left")
    printer.result(f"{name} is drained: it has no replicas, and gets none")


@app.command()
@with_target
def undrain(target: Target, name: Name) -> None:
    """Let a node have replicas again. psctl rebalance gives it some."""
    from embedps.v1.admin_pb2 import DrainNodeRequest

    target.call("DrainNode", DrainNodeRequest(name=name, undo=True))
    printer.result(f"{name} may have replicas again")


@app.command()
@with_target
def remove(target: Target, name: Name, yes: Yes = False) -> None:
    """Give up a node that is drained or lost. It asks before losing rows."""
    from embedps.v1.admin_pb2 import RemoveNodeRequest

    request = RemoveNodeRequest(name=name)
    with target.calls() as call:
        try:
            call("RemoveNode", request)
        except DataLoss as refusal:
            printer.note(str(refusal))
            printer.confirm("Remove it all the same?", yes)
            request.accept_loss = True
            call("RemoveNode", request)
            printer.note("psctl status says what those shards need now")
    printer.result(f"removed {name}; if it still runs, stop it")
