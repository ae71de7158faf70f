"""The head's decisions about its nodes, on a clock that the test turns."""

import pytest

from embedps import AlreadyExists
from embedps.v1.nodes_pb2 import NodeReport, Post
from embedps_server.launch.nodes.attendance import SILENT_SECONDS
from embedps_server.launch.nodes.roster import Roster
from embedps_server.launch.sites import Site
from embedps_server.lineup import Formation

BEFORE = [Site("host-a", "a", False), Site("host-b", "b", False)]


class TurnedClock:
    now = 0.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock():
    return TurnedClock()


def new_roster(shards, before, clock):
    return Roster(Formation(1, shards, 1), 2, before, clock)


def hear(roster, identity, held=(), host=None, start=1, **more):
    folders = [NodeReport.Folder(shard=index, epoch=1) for index in held]
    roster.hear(
        NodeReport(identity=identity, host=host or f"host-{identity}", start=start, folders=folders, **more)
    )
    return roster.seats_of(identity)


def process(seat, **more):
    return [NodeReport.Process(post=Post(epoch=1, shards=2, seat=seat), **more)]


def test_a_new_cluster_places_nothing_until_all_nodes_are_up_at_once(clock):
    roster = new_roster(3, [], clock)
    assert hear(roster, "b") == []
    clock.now += SILENT_SECONDS
    assert (hear(roster, "a"), roster.sites) == ([], [])
    assert (hear(roster, "b"), hear(roster, "a")) == ([1], [0, 2])


def test_a_node_with_its_folder_need_not_wait_for_the_others(clock):
    roster = new_roster(2, BEFORE, clock)
    assert hear(roster, "a", [0]) == [0]
    assert roster.obstacles() == {0: "", 1: "shard-1 is waiting for the node that has its folder"}
    hear(roster, "a", [0], processes=process(0, has_started=True))
    hear(roster, "b", [1], processes=process(1, problem="no port"))
    assert roster.obstacles() == {1: "no port"}


def test_a_shard_does_not_start_empty_while_its_folder_may_be_on_a_node_that_is_away(clock):
    roster = new_roster(2, BEFORE, clock)
    clock.now += 3600
    assert hear(roster, "a") == []
    assert (hear(roster, "b", [0, 1]), hear(roster, "a")) == ([0, 1], [])


def test_an_old_copy_of_a_folder_never_stands_in_for_a_node_that_is_away(clock):
    roster = new_roster(2, BEFORE, clock)
    clock.now += 3600
    assert hear(roster, "a", [0, 1]) == [0]
    assert hear(roster, "b", [1]) == [1]
    clock.now += 3600
    assert (hear(roster, "spare"), hear(roster, "a", [0, 1])) == ([], [0])
    assert roster.outdated_on("a") == [1]
    hear(roster, "a", [0])
    assert roster.outdated_on("a") == []


def running(clock):
    roster = new_roster(2, BEFORE, clock)
    assert (hear(roster, "a", [0]), hear(roster, "b", [1])) == ([0], [1])
    clock.now += 1
    return roster


def test_a_node_that_returns_first_does_not_start_a_moved_shard_empty(clock):
    roster = running(clock)
    clock.now += 3600
    assert hear(roster, "b", start=2) == []
    assert hear(roster, "a", [0, 1], start=2) == [0, 1]


def test_a_folder_that_is_moved_just_after_its_node_stops_is_not_outdated(clock):
    roster = running(clock)
    assert (hear(roster, "a", [0, 1]), roster.outdated_on("a")) == ([0], [])
    clock.now += SILENT_SECONDS
    assert (hear(roster, "b", start=2), hear(roster, "a", [0, 1])) == ([], [0, 1])


def test_a_shard_that_started_empty_goes_to_its_rows_when_they_turn_up(clock):
    roster = running(clock)
    clock.now += 3600
    hear(roster, "a", [0])
    assert hear(roster, "wrong-folder", host="host-b") == [1]
    assert hear(roster, "wrong-folder", [1], host="host-b", empty=["shard-1"]) == [1]
    assert (hear(roster, "b", [1], host="elsewhere", start=2), roster.outdated_on("b")) == ([1], [])
    assert hear(roster, "wrong-folder", [1], host="host-b", empty=["shard-1"]) == []
    assert roster.outdated_on("wrong-folder") == [1]


def test_a_spare_node_on_the_same_machine_takes_no_shard_from_a_slow_or_silent_one(clock):
    roster = new_roster(2, BEFORE, clock)
    assert (hear(roster, "a", [0]), hear(roster, "spare", host="host-b")) == ([0], [])
    clock.now += 1
    assert hear(roster, "b", [1]) == [1]
    clock.now += 3600
    assert (hear(roster, "a", [0]), hear(roster, "spare", host="host-b")) == ([0], [])


def test_two_folders_with_nothing_to_choose_by_stop_only_that_shard(clock):
    roster = new_roster(2, BEFORE, clock)
    clock.now += SILENT_SECONDS
    assert (hear(roster, "a", [0, 1]), hear(roster, "c", [1])) == ([0], [])
    assert "host-a and host-c each have a folder shard-1" in roster.obstacles()[1]


def test_nodes_may_swap_addresses_without_becoming_neighbours(clock):
    roster = new_roster(2, BEFORE, clock)
    clock.now += SILENT_SECONDS
    assert (hear(roster, "a", [0], host="host-b"), roster.neighbours_of("a")) == ([0], 1)
    assert hear(roster, "b", [1], host="host-a") == [1]
    assert [site.host for site in roster.sites] == ["host-b", "host-a"]


def test_nodes_on_one_machine_share_its_memory(clock):
    roster = new_roster(3, [], clock)
    hear(roster, "a", host="one")
    hear(roster, "b", host="one")
    assert roster.neighbours_of("a") == roster.neighbours_of("b") == 3


def test_a_copy_of_a_data_folder_is_kept_out_while_the_first_is_up_even_by_a_new_head(clock):
    roster = new_roster(2, BEFORE, clock)
    for _ in range(3):
        with pytest.raises(AlreadyExists, match="host-a"):
            hear(roster, "a", [0], host="twin", start=2)
        assert hear(roster, "a", [0]) == [0]
        clock.now += SILENT_SECONDS / 2
    clock.now += SILENT_SECONDS
    assert roster.is_copy(NodeReport(identity="a", start=2))
    assert not roster.is_copy(NodeReport(identity="a", start=1))


def test_a_node_that_restarts_waits_for_its_former_self_to_fall_silent(clock):
    roster = running(clock)
    with pytest.raises(AlreadyExists, match="host-a"):
        hear(roster, "a", [0], host="new", start=2)
    clock.now += SILENT_SECONDS
    assert not roster.is_copy(NodeReport(identity="a", start=2))
    assert hear(roster, "a", [0], host="new", start=2) == [0]
    with pytest.raises(AlreadyExists, match="new"):
        hear(roster, "a", [0])
