"""Where the replicas of a scaling go, and what becomes of the old ones."""

from dataclasses import replace

import pytest

from embedps import DataLoss, InvalidArgument
from embedps_server.launch.nodes import draining
from embedps_server.launch.site_map import EpochPlaces, SiteMap
from embedps_server.launch.sizes import check_has_had
from embedps_server.lineup import Formation, Lineup
from tests.support.planned_nodes import CLUSTER, PORT, World

THREE = {"a": ["shard-0-epoch-2"], "b": ["shard-1-epoch-2"], "c": ["shard-2-epoch-2"]}
TWO = {"a": ["shard-0"], "b": ["shard-1"]}


def ports(world):
    return [PORT + place.offset for place in world.planner.site_map.present.places]


@pytest.fixture
def world():
    """On its way from two shards to three, with a node beyond those that it was started for."""
    world = World(2, 1, "ab")
    world.join("c")
    world.begin_scaling(3, 1)
    world.passes(2)
    return world


def test_new_shards_run_beside_the_old_and_go_on_when_those_end(world):
    assert world.running() == {name: sorted(TWO.get(name, []) + THREE[name]) for name in THREE}
    world.end_scaling()
    world.passes()
    assert world.running() == world.folders() == THREE
    assert [node.ended for node in world.up.values()] == [["shard-0"], ["shard-1"], []]
    assert ports(world) == [7783, 7784, 7785]
    world.scale(4, 1)
    assert ports(world) == [7781, 7782, 7786, 7787]


@pytest.mark.parametrize(("commit", "kept"), [(True, THREE), (False, TWO)])
@pytest.mark.parametrize("has_its_file", [True, False])
def test_a_head_that_missed_the_outcome_ends_just_what_the_catalog_has_done_with(
    world, commit, kept, has_its_file
):
    offsets = {name: post.offset for node in world.up.values() for name, post in node.posts.items()}
    world.end_scaling(commit)
    world.new_head(None if has_its_file else False)
    world.passes(5)
    assert world.running() == world.folders() == kept
    ended = {name for node in world.up.values() for name in node.ended}
    assert ended == offsets.keys() - {name for names in kept.values() for name in names}
    assert all(
        offsets[name] == post.offset for node in world.up.values() for name, post in node.posts.items()
    )


def test_a_node_that_was_away_loses_its_old_folders_but_not_another_clusters(world):
    world.leave("b")
    world.passes(5)
    assert world.advice.obstacle == "b, which has shard-1-epoch-2, is away"
    world.end_scaling(commit=False)
    world.away["b"].folders["shard-7-epoch-2"] = 1, CLUSTER + 1
    world.passes(100)
    world.come_back("b")
    world.sure = False
    world.passes(5)
    assert world.folders()["b"] == ["shard-1", "shard-1-epoch-2", "shard-7-epoch-2"]
    world.sure = True
    world.passes()
    assert world.folders()["b"] == ["shard-1", "shard-7-epoch-2"]


@pytest.mark.parametrize("is_from_during", [False, True])
@pytest.mark.parametrize("with_its_site_map", [False, True])
def test_an_old_copy_of_the_catalog_deletes_no_later_rows(is_from_during, with_its_site_map):
    world = World(2, 1, "ab")
    world.join("c")
    old = world.lineup, world.planner.site_map
    world.begin_scaling(3, 1)
    world.passes(2)
    old = (world.lineup, world.planner.site_map) if is_from_during else old
    world.end_scaling()
    world.passes(2)
    world.lineup, world.whole = old[0], False
    world.new_head(old[1] if with_its_site_map else None)
    world.passes(10)
    if not (is_from_during and with_its_site_map):
        assert "catalog is" in str(world.planner.confusion or world.planner.sign_of_old_catalog())
        assert world.running() == THREE
    # A scaling that is given up, with the number of the epoch that has the rows.
    world.lineup = Lineup(Formation(1, 2, 1), is_scaled=True, last_epoch=2)
    world.passes(10)
    assert all(set(names) <= world.up[node].folders.keys() for node, names in THREE.items())


def test_a_catalog_that_never_knew_of_a_replica_does_not_delete_it():
    world = World(1, 1, "ab")
    old = world.lineup
    world.scale(1, 2)
    world.lineup = old
    world.new_head()
    world.passes(10)
    assert world.folders()["b"] == ["shard-0-replica-1"]


def test_a_grown_cluster_starts_no_shard_empty_while_one_of_its_nodes_is_away(world):
    world.end_scaling()
    world.passes()
    world.leave("c")
    world.away["c"].folders["shard-0-epoch-2"] = world.up["a"].folders.pop("shard-0-epoch-2")
    world.up["a"].restart()
    world.now += 10
    world.passes(10)
    assert world.running() == {"b": THREE["b"]}


def test_without_a_catalog_an_earlier_epoch_has_the_numbers_that_were_given():
    site_map = SiteMap(EpochPlaces(Formation(2, 3, 1)), sizes=((2, 1), (3, 1)))
    assert site_map.without_catalog({1}, (2, 1)).present.formation == (1, 2, 1)


@pytest.mark.parametrize("has_its_file", [True, False])
def test_without_a_catalog_the_operator_chooses_among_the_epochs(world, has_its_file):
    world.lineup, before = None, world.folders()
    world.cluster = world.cluster if has_its_file else replace(world.cluster, shards=3, nodes=3)
    world.new_head(None if has_its_file else False)
    world.passes(10)
    assert isinstance(world.planner.confusion, DataLoss)
    assert "epochs 1, 2" in str(world.planner.confusion)
    assert world.folders() == before
    for name in TWO:
        world.up[name].restart()
        del world.up[name].folders[TWO[name][0]]
    world.now += 10
    world.new_head(None if has_its_file else False)
    world.passes(10)
    assert (world.planner.confusion, world.running()) == (None, THREE)


def test_replicas_come_and_go_with_no_restart_and_the_budgets_follow():
    world = World(2, 1, "ab")
    assert world.scale(2, 2) == "abba"
    assert [post.neighbours for post in world.up["a"].posts.values()] == [2, 2]
    world.note_lives()
    assert world.scale(2, 1) == "ab"
    assert [(post.neighbours, post.replicas) for post in world.up["a"].posts.values()] == [(1, 1)]
    assert [node.ended for node in world.up.values()] == [["shard-1-replica-1"], ["shard-0-replica-1"]]
    assert world.folders() == TWO


@pytest.mark.parametrize("shards", [2, 3])
def test_a_scaling_is_refused_if_too_few_nodes_are_open(shards):
    world = World(2, 1, "ab")
    world.join("c")
    draining.drain(world.planner, "c", undo=False, can_move=True)
    world.begin_scaling(shards, 3)
    world.passes()
    assert isinstance(world.advice.refusal, InvalidArgument)
    assert "too few (a, b)" in str(world.advice.refusal)
    assert world.running() == TWO


def test_a_node_that_has_only_just_died_gets_no_new_shard():
    world = World(1, 1, "ab")
    world.leave("b")
    world.begin_scaling(2, 1)
    world.passes(4)
    assert world.running() == {"a": ["shard-0", "shard-0-epoch-2", "shard-1-epoch-2"]}


def test_a_new_head_waits_for_a_node_that_has_no_seat_yet():
    world = World(1, 1, "a")
    world.join("b")
    world.leave("b")
    world.new_head()
    world.begin_scaling(1, 2)
    assert (world.passes(2), world.advice.refusal) == ("a", None)
    world.come_back("b")
    assert world.passes() == "ab"


@pytest.mark.parametrize("size", [(2, 1), (1, 2)])
def test_a_replica_that_cannot_start_is_shown_and_then_ends_the_scaling(size):
    world = World(1, 1, "ab")
    world.up["b"].problem = "no port"
    world.begin_scaling(*size)
    world.passes(5)
    assert (world.advice.obstacle, world.advice.refusal) == ("on b, no port", None)
    world.passes(10)
    assert "on b, no port" in str(world.advice.refusal)


def test_ports_keep_to_a_nodes_own_and_clear_of_the_clusters_others():
    world = World(1, 1, "a", join_port=7782, metrics_port=7785)
    world.up["a"].report.http_port = 7783
    world.join("b", ports=[7801, 7802])
    world.scale(4, 1)
    assert ports(world) == [7784, 7801, 7787, 7802]
    world.begin_scaling(2, 1)
    world.passes()
    assert "b has no port left" in str(world.advice.refusal)


def test_a_head_may_be_given_any_numbers_that_the_cluster_has_had(world):
    world.end_scaling()
    world.passes()
    world.scale(4, 2)
    world.new_head()
    site_map = world.planner.site_map
    assert site_map.formation_for(replicas=1) == (3, 4, 2)
    for numbers in [(2, 1), (3, 1), (4, 2), (2, 2)]:
        check_has_had(site_map.sizes, site_map.present.size, *numbers)
    with pytest.raises(InvalidArgument, match="scaled to 4 shards of 2 replicas"):
        check_has_had(site_map.sizes, site_map.present.size, 5, 2)
