"""Replicas that move because an operator drains, removes or adds a node."""

import itertools
import random
from collections import Counter

import pytest

from embedps import DataLoss, InvalidArgument, NotFound, Unavailable
from embedps.v1.shard_pb2 import ShardStatus
from embedps.v1.storage_pb2 import Move
from embedps_server.cli.commands.rebalance import promotions
from embedps_server.launch.nodes import draining
from embedps_server.launch.nodes.arrival_room import lack_of_room
from tests.support.planned_nodes import World


def drain(world, name, undo=False):
    draining.drain(world.planner, name, undo, can_move=True)


def states(world):
    return {node.name: (node.is_up, node.is_drained) for node in draining.node_list(world.planner).nodes}


def rebalanced(world):
    while not draining.node_list(world.planner).is_even:
        draining.rebalance(world.planner, can_move=True)
        world.passes()
    return world.passes(2)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_drained_node_is_emptied_under_any_head_and_no_arrival_restarts(replicas):
    world = World(4, replicas, "ab")
    world.join("c")
    had = sorted(world.up["a"].posts)
    drain(world, "a")
    for _ in range(20):
        world.new_head()
        world.passes()
    placed = world.passes(2)
    assert "a" not in placed
    assert all(len(set(placed[shard::4])) == replicas for shard in range(4))
    assert (world.folders(), len(world.moves)) == (world.running(), len(had))
    assert [sorted(node.ended) for node in world.up.values()] == [had, [], []]
    assert "a" not in world.scale(3, replicas)
    drain(world, "a", undo=True)
    assert sorted(Counter(rebalanced(world)).items()) == [(name, replicas) for name in "abc"]


def test_a_seat_stays_with_its_arrival_though_the_last_report_showed_an_older_life():
    world = World(1, 1, "ab")
    drain(world, "a")
    world.passes(2, copying=False)
    world.up["b"].folders["shard-0"] = 999, world.cluster_id()
    assert world.passes(5) == "b"
    assert (world.up["a"].ended, world.up["b"].ended) == (["shard-0"], [])


def test_the_folder_that_a_single_replica_moved_from_never_displaces_the_new_one():
    world = World(1, 1, "a")
    world.join("b")
    drain(world, "a")
    world.passes(1, copying=False)
    world.leave("a")
    assert world.passes(2) == "b"
    world.leave("b")
    world.come_back("a")
    world.new_head()
    world.passes(1000)
    world.come_back("b")
    assert (world.passes(5), world.folders()) == ("b", {"b": ["shard-0"]})
    assert world.up["b"].folders["shard-0"][0] == world.lives[0]


@pytest.mark.parametrize("fault", ["away", "cannot start", "no room"])
def test_a_move_that_fails_is_given_up_and_tried_on_another_node(fault):
    world = World(1, 1, "abc")
    world.up["b"].problem = "the port is taken" if fault == "cannot start" else ""
    world.up["b"].seats_too_large = {0} if fault == "no room" else set()
    drain(world, "a")
    world.passes(2, copying=False)
    if fault == "away":
        world.leave("b")
    assert (world.passes(15), world.moves) == ("c", [("a", "b"), ("a", "c")])
    if fault == "away":
        world.come_back("b")
    world.passes(2)
    assert world.folders() == world.running() == {"c": ["shard-0"]}


@pytest.mark.parametrize(
    ("sizes", "target", "lack"),
    [
        ((50, 100), {}, ""),
        ((101, 0), {}, "shard 0 would hold about 101 bytes"),
        ((50, 101), {}, "shard 1 holds about 101 bytes"),
        ((50, 0), {"free_memory": 49}, "50 bytes of memory"),
        ((50, 0), {"free_disk": 99}, "100 bytes of disk"),
        ((50, None), {}, ""),
        ((None, 0), {}, None),
        ((50, 0), None, None),
        ((None, 101), {"revision": 1}, ""),
    ],
)
def test_a_node_needs_room_for_the_replica_that_comes_and_for_those_that_it_has(sizes, target, lack):
    """`sizes` are by shard, and None is a process that does not answer."""
    world = World(2, 1, "ab")
    drain(world, "a")
    world.passes(2, copying=False)
    arrival, present = world.planner.site_map.arrival, world.planner.site_map.present

    def ask(place, _request):
        if place == arrival.place:
            room = {"memory_budget": 100, "free_memory": 100, "free_disk": 200}
            return None if target is None else ShardStatus(**room | target)
        size = sizes[present.places.index(place)]
        return None if size is None else ShardStatus(tables=[{"bytes": size}])

    found = lack_of_room(arrival, present, ask)
    assert lack in found if lack else found == lack


def test_a_replica_that_fits_nowhere_holds_up_no_other_and_moves_once_there_is_room():
    world = World(4, 1, "ab")
    large, _ = (seat for seat, node in enumerate(world.passes()) if node == "a")
    world.up["b"].seats_too_large = {large}
    drain(world, "a")
    assert [seat for seat, node in enumerate(world.passes(20)) if node == "a"] == [large]
    assert draining.node_list(world.planner).problem == "too little memory"
    world.up["b"].seats_too_large = set()
    assert "a" not in world.passes(40)


def test_rebalancing_ends_beside_a_node_that_is_too_small_and_tries_it_again_next_time():
    world = World(4, 1, "ab")
    world.join("c")
    world.up["c"].seats_too_large = {0, 1, 2, 3}
    while True:
        draining.rebalance(world.planner, can_move=True)
        if (listed := draining.node_list(world.planner)).is_even:
            break
        assert "c" not in world.passes()
    assert listed.problem == "too little memory"
    world.passes(5)
    world.up["c"].seats_too_large = set()
    draining.rebalance(world.planner, can_move=True)
    assert "c" in rebalanced(world)


def test_an_arrival_has_the_budget_that_it_will_keep():
    world = World(4, 2, "abc")
    world.join("d")
    drain(world, "a")
    world.passes(2, copying=False)
    (arrival,) = world.up["d"].posts.values()
    world.passes(20)
    assert {post.neighbours for post in world.up["d"].posts.values()} == {arrival.neighbours}


@pytest.mark.parametrize("way", ["removed", "replaced", "promoted"])
def test_a_move_whose_only_copy_dies_does_not_hold_its_seat_for_ever(way):
    world = World(1, 1, "ab")
    drain(world, "a")
    world.passes(2, copying=False)
    world.leave("a")
    world.lineup.move.stage = Move.ABANDONED
    assert world.passes(400) == "a"
    if way == "removed":
        draining.remove(world.planner, "a", accept_loss=True)
    elif way == "replaced":
        world.join("n", host="a")
    else:
        world.lives[0], world.lineup.move.stage = world.up["b"].folders["shard-0"][0], Move.DONE
    assert world.passes(5) == ("n" if way == "replaced" else "b")


def test_no_node_is_drained_during_a_scaling():
    world = World(1, 1, "ab")
    world.begin_scaling(2, 1)
    world.passes(2)
    with pytest.raises(Unavailable, match="being scaled"):
        drain(world, "b")


def test_a_drain_that_cannot_finish_is_refused():
    world = World(2, 2, "ab")
    with pytest.raises(InvalidArgument, match="shard-0 has nowhere to go"):
        drain(world, "a")
    with pytest.raises(NotFound, match="there are a, b"):
        drain(world, "z")
    with pytest.raises(InvalidArgument, match="psctl node drain a"):
        draining.remove(world.planner, "a", accept_loss=True)
    assert states(world) == {"a": (True, False), "b": (True, False)}


def test_a_removed_node_gets_nothing_until_it_is_started_again_and_nobody_waits_for_it():
    world = World(2, 1, "abc")
    draining.remove(world.planner, "c", accept_loss=False)
    world.new_head()
    assert (world.scale(3, 1), list(states(world))) == ("aba", ["a", "b"])
    assert world.planner.roster.nodes == 2
    world.leave("c")
    world.passes(5)
    world.come_back("c")
    world.passes()
    assert states(world)["c"] == (True, False)


def test_a_lost_node_is_removed_at_once_unless_it_has_a_last_copy():
    world = World(3, 2, "abc")
    world.note_lives()
    world.leave("a")
    world.dispensable = {0}
    world.passes(5)
    with pytest.raises(DataLoss, match="last copy in step of shard 2"):
        draining.remove(world.planner, "a", accept_loss=False)
    assert (world.passes(), states(world)["a"]) == ("abcbca", (False, False))
    world.dispensable = {0, 5}
    draining.remove(world.planner, "a", accept_loss=False)
    assert (world.passes(), list(states(world))) == ("cbcbcb", ["b", "c"])


def test_a_shard_that_is_given_up_starts_empty_elsewhere():
    world = World(2, 1, "ab")
    world.leave("b")
    world.passes(5)
    draining.remove(world.planner, "b", accept_loss=True)
    world.passes(2)
    assert world.running() == {"a": ["shard-0", "shard-1"]}


def test_nodes_of_one_machine_have_names_of_their_own():
    world = World(1, 1, "a")
    world.up["a"].report.host = "m"
    world.join("b", host="m")
    with pytest.raises(InvalidArgument, match="one of m/a, m/b"):
        drain(world, "m")
    drain(world, "m/a")
    assert world.passes(5) == "b"


def test_rebalancing_keeps_replicas_in_different_zones():
    world = World(4, 2, "ab")
    for name, zone in zip("ab", "xy", strict=True):
        world.up[name].report.zone = zone
    world.join("c", zone="x")
    placed = rebalanced(world)
    assert (placed.count("a"), placed.count("b"), placed.count("c")) == (2, 4, 2)
    draining.rebalance(world.planner, can_move=True)
    world.passes(0.5)
    world.join("d", zone="y")
    assert world.passes(5) == placed


def test_primaries_end_as_even_as_any_choice_would_leave_them():
    draw = random.Random(0)

    def spread(hosts, chosen):
        return sum(count**2 for count in Counter(map(list.__getitem__, hosts, chosen)).values())

    for _ in range(200):
        hosts = [draw.sample("abcd", 2) for _ in range(draw.randint(1, 7))]
        before = [draw.randrange(2) for _ in hosts]
        after = list(({**dict(enumerate(before)), **promotions(hosts, before)}).values())
        best = min(spread(hosts, each) for each in itertools.product(range(2), repeat=len(hosts)))
        assert spread(hosts, after) == best
        assert spread(hosts, before) > best or after == before
