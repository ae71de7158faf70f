"""The nodes that a cluster knows of, by the names that operators use. It does no I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from embedps._core.errors import InvalidArgument, NotFound
from embedps.v1.admin_pb2 import NodeList
from embedps_server.launch.nodes.attendance import Attendance, Heard
from embedps_server.launch.posts import plain_name
from embedps_server.launch.site_map import KnownNode, SiteMap
from embedps_server.launch.sites import Site

_SHORT_IDENTITY = 6
_FORGET_SECONDS = 60.0


def members(site_map: SiteMap) -> list[KnownNode]:
    """With those that have a seat, though no head of this release has heard them."""
    known = {site.identity: KnownNode(site) for site in site_map.present.sites}
    known |= {node.site.identity: node for node in site_map.nodes}
    return sorted((node for node in known.values() if not node.removed_start), key=lambda node: node.site)


def closed_nodes(site_map: SiteMap) -> set[str]:
    """The identities of those that are to get no further seat."""
    return {node.site.identity for node in site_map.nodes if node.is_drained or node.removed_start}


def open_sites(site_map: SiteMap, attendance: Attendance) -> list[Site]:
    closed = closed_nodes(site_map)
    return sorted(heard.site for heard in attendance.up() if heard.site.identity not in closed)


def with_node(site_map: SiteMap, identity: str, node: KnownNode | None) -> SiteMap:
    others = [each for each in site_map.nodes if each.site.identity != identity]
    nodes = sorted([*others, node] if node else others, key=lambda each: each.site)
    return replace(site_map, nodes=tuple(nodes))


def after_hearing(site_map: SiteMap, heard: Heard, attendance: Attendance) -> SiteMap:
    site = heard.site
    node = next((each for each in site_map.nodes if each.site.identity == site.identity), KnownNode(site))
    is_new = node.removed_start not in (0, heard.report.start)
    site_map = with_node(site_map, site.identity, KnownNode(site) if is_new else replace(node, site=site))
    seated = {each.identity for epoch in site_map.epochs for each in epoch.sites}
    for node in site_map.nodes:
        # One that has lost its identity with its disk is not to be listed twice.
        is_replaced = node.site.host == site.host and node.site.identity not in seated and not node.is_drained
        if (is_replaced or node.removed_start) and attendance.silence_of(
            node.site.identity
        ) >= _FORGET_SECONDS:
            site_map = with_node(site_map, node.site.identity, None)
    return site_map


def names_of(nodes: Sequence[KnownNode]) -> dict[str, str]:
    """By identity."""
    sites = [node.site for node in nodes]
    hosts = Counter(site.host for site in sites)
    return {
        site.identity: site.host + f"/{site.identity[:_SHORT_IDENTITY]}" * (hosts[site.host] > 1)
        for site in sites
    }


def find_node(site_map: SiteMap, name: str) -> KnownNode:
    """A host's name will do up to its first dot, as a pod's does."""
    nodes = members(site_map)
    names = names_of(nodes)
    host, _, identity = name.partition("/")
    found = [node for node in nodes if node.site.host == host and node.site.identity.startswith(identity)]
    found = found or [
        node for node in nodes if name in (node.site.identity, node.site.host.partition(".")[0])
    ]
    if len(found) > 1:
        choices = ", ".join(names[node.site.identity] for node in found)
        raise InvalidArgument(f"{name} may mean several nodes; name one of {choices}")
    # The first number of an address is no name.
    if not found or (name.isdecimal() and name not in (found[0].site.host, found[0].site.identity)):
        raise NotFound(f"there is no node {name[:80]!r}; there are {', '.join(names.values())}")
    return found[0]


def list_nodes(site_map: SiteMap, up: Sequence[str]) -> NodeList:
    """`up` has identities."""
    nodes, present = members(site_map), site_map.present
    names, listed = names_of(nodes), NodeList()
    for node in nodes:
        site = node.site
        listed.nodes.add(
            name=names[site.identity],
            identity=site.identity,
            host=site.host,
            zone=site.zone,
            is_up=site.identity in up,
            is_drained=node.is_drained,
            replicas=[plain_name(present.name_of(seat)) for seat in present.seats_on(site.identity)],
        )
    return listed
