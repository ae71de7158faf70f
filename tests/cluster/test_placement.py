import pytest

from embedps_server.cluster.errors import ClusterError
from embedps_server.cluster.placement import Site, place, recall, remember, shard_folders

A, B, C = (Site(host, f"pin-{host}", on_loopback=False) for host in "abc")


def test_new_shards_go_round_the_nodes_by_name():
    assert place(5, {C: [], A: [], B: []}) == [A, B, C, A, B]


def test_a_shard_follows_its_folder():
    assert place(2, {A: [], B: [1], C: [0]}, before=[A, B]) == [C, B]


def test_a_shard_waits_for_its_node_and_never_starts_empty_on_another():
    assert place(2, {A: [0], C: []}, before=[A, B]) == [A, B]


def test_a_node_that_returns_with_other_settings_keeps_its_shard():
    published = Site(A.host, A.pin, on_loopback=True)
    assert place(1, {published: [0]}, before=[A]) == [published]


def test_a_copy_of_a_folder_does_not_move_the_shard():
    assert place(1, {A: [0], B: [0]}, before=[B]) == [B]


def test_two_copies_with_nothing_to_choose_by_are_refused():
    with pytest.raises(ClusterError, match="a and b each have a folder shard-0"):
        place(1, {A: [0], B: [0]})


def test_only_shard_folders_count(tmp_path):
    for name in ("shard-0", "shard-12", "shard-1.bak", "logs"):
        (tmp_path / name).mkdir()
    assert shard_folders(tmp_path) == [0, 12]


def test_the_placement_is_remembered_and_damage_is_named(tmp_path):
    assert recall(tmp_path) == []
    remember(tmp_path, [B, A])
    assert recall(tmp_path) == [B, A]
    (tmp_path / "placement.json").write_text("[{")
    with pytest.raises(ClusterError, match=r"placement\.json is damaged"):
        recall(tmp_path)
