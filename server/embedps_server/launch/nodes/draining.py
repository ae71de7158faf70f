"""What psctl node and psctl rebalance do to a planner. It does no I/O."""

import logging
from dataclasses import replace

from embedps._core.errors import DataLoss, InvalidArgument, Unavailable
from embedps.v1.admin_pb2 import NodeList
from embedps_server.launch.nodes.membership import (
    find_node,
    list_nodes,
    members,
    names_of,
    open_sites,
    with_node,
)
from embedps_server.launch.nodes.planner import Planner
from embedps_server.launch.nodes.spreading import Seating
from embedps_server.launch.posts import plain_name
from embedps_server.launch.sites import Site

log = logging.getLogger("embedps")

_NO_MOVES = 'with durability "none" no replica can move, since it catches up from the journal'


def node_list(planner: Planner) -> NodeList:
    site_map, roster, lineup = planner.site_map, planner.roster, planner.lineup
    listed = list_nodes(site_map, [heard.report.identity for heard in roster.up()])
    listed.problem = "a scaling is under way" if lineup and lineup.is_scaling else planner.moves.problem
    if lineup and lineup.move and (move := planner.moves.under_way):
        names = names_of(members(site_map))
        listed.move.replica, listed.move.source, listed.move.target = (
            move[0],
            names.get(move[1], ""),
            names.get(move[2], ""),
        )
    seating = Seating(site_map.present.formation, site_map.present.sites)
    evening_move = seating.evening_move(open_sites(site_map, roster), planner.moves.refusals)
    listed.is_even = not (lineup and lineup.move) and not evening_move
    return listed


def _sites_without(planner: Planner, site: Site) -> list[Site]:
    """By seat, where the replicas would be if that node had none."""
    present = planner.site_map.present
    seating = Seating(present.formation, present.sites)
    takers = [each for each in open_sites(planner.site_map, planner.roster) if each.identity != site.identity]
    for seat in present.seats_on(site.identity):
        if (target := seating.best_for(seat, takers)) is None:
            or_scale = ", or have fewer replicas with psctl scale" if present.formation.replicas > 1 else ""
            raise InvalidArgument(
                f"{plain_name(present.name_of(seat))} has nowhere to go: every other node is away, "
                f"is drained or has a replica of that shard. Add a node with psctl join{or_scale}"
            )
        seating.give(seat, target)
    return list(seating.sites.values())


def drain(planner: Planner, name: str, undo: bool, can_move: bool) -> None:
    planner.check_is_settled()
    node = find_node(planner.site_map, name)
    if not undo and planner.lineup and planner.lineup.is_scaling:
        raise Unavailable("the cluster is being scaled: drain the node once that is over")
    if not undo and not node.is_drained and planner.site_map.present.seats_on(node.site.identity):
        if not can_move:
            raise InvalidArgument(_NO_MOVES)
        _sites_without(planner, node.site)
    if node.is_drained == undo:
        log.info("%s %s: an operator asked for it", "no longer draining" if undo else "draining", name)
    planner.change_to(with_node(planner.site_map, node.site.identity, replace(node, is_drained=not undo)))


def rebalance(planner: Planner, can_move: bool) -> None:
    planner.check_is_settled()
    if not can_move and not node_list(planner).is_even:
        raise InvalidArgument(_NO_MOVES)
    planner.moves.rebalance()


def remove(planner: Planner, name: str, accept_loss: bool) -> None:
    planner.check_is_settled()
    site_map, node = planner.site_map, find_node(planner.site_map, name)
    site, present = node.site, planner.site_map.present
    seats = present.seats_on(site.identity)
    heard = next((each for each in planner.roster.up() if each.site == site), None)
    if heard and seats:
        raise InvalidArgument(f"{name} is up and has replicas: first run psctl node drain {name}")
    if site_map.coming and any(each.identity == site.identity for each in site_map.coming.sites):
        raise Unavailable(f"a scaling needs {name}: wait for it, or run psctl scale --cancel")
    # One that has been given up stays in the catalog for as long as its shard has no primary.
    arrival = None if planner.roster.abandoned_for else site_map.arrival
    if arrival and (arrival.seat in seats or arrival.place.site.identity == site.identity):
        raise Unavailable(f"a replica is moving from or to {name}: wait for it")
    sites = _sites_without(planner, site)
    needed = [
        seat % present.formation.shards for seat in seats if not planner.replication.can_do_without(seat)
    ]
    if needed and not accept_loss:
        shards = f"shard{'s' * (len(needed) > 1)} {', '.join(map(str, sorted(needed)))}"
        raise DataLoss(f"{name} has the last copy in step of {shards}, whose rows would be lost")
    present = planner.ports().placed(present, sites)
    if (arrival := site_map.arrival) and sites[arrival.seat].identity == arrival.place.site.identity:
        site_map = replace(site_map, arrival=None)
    log.warning("removing the node %s: an operator asked for it", name)
    kept = replace(node, removed_start=heard.report.start) if heard else None
    planner.change_to(with_node(replace(site_map, present=present, has_shrunk=True), site.identity, kept))
