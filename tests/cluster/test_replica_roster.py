"""Where replicas run, and when they move, on a clock that the test turns."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

from embedps.v1.nodes_pb2 import NodeReport, Post
from embedps_server.launch.nodes.attendance import AWAY_SECONDS
from embedps_server.launch.nodes.replica_roster import ReplicaRoster
from embedps_server.launch.sites import Site
from embedps_server.lineup import Formation

REPAIR_AFTER, CLUSTER = 60, 77


class World:
    """A roster, the nodes that report to it, and what the coordinator says of the replicas."""

    def __init__(self, shards, replicas, nodes, before=(), zones=""):
        self.shards, self.now = shards, 0.0
        self.dispensable, self.in_step = set(), False
        # By seat, the life that the catalog has in step; None while it cannot say.
        self.lives, self.sure = None, True
        clock = SimpleNamespace(monotonic=lambda: self.now)
        self.roster = ReplicaRoster(
            Formation(1, shards, replicas), len(nodes), before, clock, self, REPAIR_AFTER
        )
        self.up = {}
        for name, zone in itertools.zip_longest(nodes, zones):
            self.start(name, zone=zone)

    def is_sure(self):
        return self.sure

    def cluster_id(self):
        return CLUSTER

    def life_in_step(self, seat):
        return None if self.lives is None else self.lives.get(seat, 0)

    def can_do_without(self, seat):
        return seat in self.dispensable

    def all_in_step(self):
        return self.in_step

    def start(self, name, folders=(), host=None, cluster=CLUSTER, given=(), **more):
        """A folder's life is the code of its node's letter."""
        kept = {"has_rows": True, "life": ord(name), "cluster": cluster, "epoch": 1}
        folders = [
            NodeReport.Folder(shard=seat % self.shards, replica=seat // self.shards, **kept)
            for seat in folders
        ]
        start = 1 + int(self.now)
        self.up[name] = NodeReport(identity=name, host=host or name, start=start, folders=folders, **more)
        self.run(name, given)

    def run(self, name, seats):
        del self.up[name].processes[:]
        for seat in seats:
            self.up[name].processes.add(post=Post(epoch=1, shards=self.shards, seat=seat), has_started=True)

    def passes(self, seconds=1):
        """Returns each seat's node."""
        for _ in range(int(seconds)):
            self.now += 1
            for name, report in self.up.items():
                self.roster.hear(report)
                self.run(name, self.roster.seats_of(name))
        return "".join(site.identity for site in self.roster.sites)


def sites(names):
    return [Site(name, name, False) for name in names]


def running(shards, replicas, nodes, **more):
    world = World(shards, replicas, nodes, **more)
    world.passes(2)
    return world


@pytest.mark.parametrize("replicas", [2, 3, 5])
def test_replicas_of_a_shard_share_no_node_and_the_load_is_even(replicas):
    for shards, count in itertools.product(range(1, 14), range(replicas, 9)):
        nodes = "abcdefgh"[:count]
        placed = World(shards, replicas, nodes).passes()
        assert all(len(set(placed[index::shards])) == replicas for index in range(shards))
        for seats in (placed, placed[:shards]):
            loads = [seats.count(node) for node in nodes]
            assert max(loads) - min(loads) <= 1, placed


@pytest.mark.parametrize(("zones", "replicas"), [("xxyy", 2), ("xxxy", 2), ("xxyyzz", 3), ("xxyy", 3)])
def test_replicas_are_in_as_many_zones_as_there_are(zones, replicas):
    nodes = "abcdef"[: len(zones)]
    placed = World(6, replicas, nodes, zones=zones).passes()
    for index in range(6):
        assert len({zones[nodes.index(node)] for node in placed[index::6]}) == min(replicas, len(set(zones)))


def test_replicas_avoid_two_nodes_of_one_machine():
    world = World(4, 2, "abcd")
    for name, host in zip("abcd", "mmnn", strict=True):
        world.start(name, host=host)
    placed = world.passes()
    assert all((placed[index] in "ab") != (placed[index + 4] in "ab") for index in range(4))
    assert world.roster.neighbours_of("a") == 6


def test_a_node_is_budgeted_for_its_share_of_a_lost_one():
    world = running(6, 2, "abcd")
    assert (len(world.roster.seats_of("a")), world.roster.neighbours_of("a")) == (3, 4)
    assert running(6, 2, "ab").roster.neighbours_of("a") == 6


def test_a_new_head_gives_each_node_its_seats_at_once_and_moves_none():
    world = World(3, 2, "abc", before=sites("abcbca"))
    del world.up["b"], world.up["c"]
    assert (world.passes(), [each.post.seat for each in world.up["a"].processes]) == ("abcbca", [0, 5])
    assert world.roster.obstacles()[3] == "shard-0-replica-1 is waiting for the node that has its folder"


def test_more_replicas_leave_the_first_where_they_are_and_wait_for_all_nodes():
    world = World(2, 2, "abc", before=sites("cb"))
    del world.up["a"]
    assert world.passes(10) == "cb"
    assert "waiting for all 3 nodes" in world.roster.obstacles()[2]
    world.start("a")
    placed = world.passes()
    assert (placed[:2], set(placed)) == ("cb", set("abc"))


def test_a_seat_is_repaired_only_after_the_wait_and_if_its_shard_can_do_without_it():
    world = running(3, 2, "abc")
    del world.up["a"]
    world.dispensable = {0}
    assert world.passes(REPAIR_AFTER - 1) == "abcbca"
    assert world.passes(1000) == "cbcbca"
    world.dispensable = {5}
    assert world.passes() == "cbcbcb"


def test_nothing_is_repaired_where_every_other_node_has_a_replica_of_the_shard():
    world = running(2, 2, "ab")
    del world.up["a"]
    world.dispensable = {0, 3}
    assert world.passes(1000) == "abba"


def test_a_node_is_filled_with_one_replica_at_a_time():
    world = running(2, 2, "ab")
    del world.up["a"]
    world.start("c")
    world.dispensable = {0, 3}
    assert world.passes(1000) == "cbba"
    world.dispensable = {3}
    assert world.passes() == "cbbc"


def test_a_repair_keeps_to_another_zone_and_to_the_budget():
    world = running(4, 2, "abcd", zones="xxyy")
    before = world.passes()
    del world.up["a"]
    for seat in world.roster.seats_of("a"):
        world.dispensable = {seat}
        placed = world.passes(REPAIR_AFTER)
    assert placed[before.index("a")] == "b"
    assert "a" not in placed
    assert max(Counter(placed).values()) == world.roster.neighbours_of("b") == 3


def test_a_node_that_returns_loses_its_seat_and_its_folder_once_all_are_in_step():
    world = running(1, 2, "abc")
    del world.up["a"]
    world.dispensable, world.lives = {0}, {1: ord("b")}
    assert world.passes(REPAIR_AFTER) == "cb"
    world.start("a", folders=[0])
    assert (world.passes(10), world.roster.discarded_on("a")) == ("cb", [])
    world.dispensable, world.in_step = set(), True
    assert [world.roster.discarded_on(name) for name in "abc"] == [[0], [], []]


def test_a_node_with_an_empty_volume_takes_its_seats_again():
    world = running(3, 2, "abc")
    del world.up["a"]
    world.passes()
    world.start("n", host="a")
    assert world.passes(AWAY_SECONDS) == "nbcbcn"


@pytest.mark.parametrize(("was_needed", "expected"), [(True, "ab"), (False, "nb")])
def test_a_seat_goes_back_to_the_folder_that_its_shard_cannot_do_without(was_needed, expected):
    world = running(1, 2, "ab")
    del world.up["a"]
    world.passes()
    world.start("n", host="a")
    world.dispensable, world.lives = (set(), {0: ord("a")}) if was_needed else ({0}, {1: ord("b")})
    assert world.passes(2 * AWAY_SECONDS) == "nb"
    world.start("a", folders=[0], host="elsewhere")
    assert world.passes(10) == expected


@pytest.mark.parametrize(("in_step", "expected"), [("a", "ab"), ("n", "nb")])
def test_a_new_head_gives_a_seat_to_the_folder_that_is_in_step(in_step, expected):
    world = World(1, 2, "ab", before=sites("nb"))
    world.lives = {0: ord(in_step)}
    world.start("n", folders=[0])
    world.start("a", folders=[0])
    assert world.passes(10) == expected


def test_folders_of_another_cluster_are_neither_used_nor_deleted():
    world = running(1, 2, "ab")
    world.in_step, world.lives = True, {0: ord("a"), 1: ord("b")}
    for name, cluster in (("c", CLUSTER + 1), ("d", 0)):
        world.start(name, folders=[0, 1], cluster=cluster)
        assert (world.passes(10), world.roster.discarded_on(name)) == ("ab", [])


def test_nothing_moves_while_another_coordinator_may_be_in_charge():
    world = running(1, 2, "ab")
    del world.up["a"]
    world.start("c", folders=[0])
    world.sure, world.dispensable = False, {0}
    assert world.passes(1000) == "ab"


@pytest.mark.parametrize("before", [["head", "head"], "ba"])
def test_folders_that_were_moved_get_their_seats_before_new_replicas_are_placed(before):
    world = World(2, 2, "ab", before=sites(before))
    world.start("a", folders=[0])
    world.start("b", folders=[1])
    assert world.passes(2 * AWAY_SECONDS) == "abba"


def test_a_spare_node_on_the_same_machine_is_no_successor():
    world = running(1, 2, "ab")
    world.start("s", host="a")
    world.passes(2)
    del world.up["a"]
    assert world.passes(1000) == "ab"


def test_a_seat_follows_its_folder_if_the_head_forgot_a_repair():
    world = World(1, 2, "abc", before=sites("ab"))
    del world.up["a"]
    world.start("c", folders=[0])
    assert world.passes(AWAY_SECONDS) == "cb"


def test_a_head_that_lost_its_disk_finds_the_seats_and_prefers_the_folders_in_use():
    world = World(2, 2, "abc")
    world.start("a", folders=[0, 1], given=[1])
    world.start("b", folders=[2, 3], given=[2, 3])
    world.start("c", folders=[0], given=[0])
    assert world.passes() == "cabb"


def test_such_a_head_waits_a_moment_for_a_node_beyond_the_number_that_it_was_given():
    world = World(1, 2, "ab")
    world.start("a", folders=[0])
    assert world.passes() == ""
    world.start("c", folders=[1])
    assert world.passes() == "ac"


def test_such_a_head_refuses_numbers_that_leave_a_folder_out():
    world = World(1, 2, "abc")
    world.start("c", folders=[2])
    assert world.passes(10) == ""
    assert "c has a folder shard-0-replica-2" in str(world.roster.conflict)
