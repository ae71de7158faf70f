import errno
from pathlib import Path
from unittest import mock

import pytest

from embedps._core.errors import DataLoss, InvalidArgument
from embedps_server.launch.left_overs import discard, empty_the_bin
from embedps_server.launch.shard_folders import is_empty, mark_outdated, refuse_outdated, shard_folders
from embedps_server.launch.site_map import Arrival, EpochPlaces, KnownNode, Place, SiteMap
from embedps_server.launch.site_map_file import SiteMapFile, recall_site_map
from embedps_server.launch.sites import Site, assign_sites
from embedps_server.lineup import Formation

A, B, C = (Site(host, f"pin-{host}", on_loopback=False) for host in "abc")


def test_new_shards_go_round_the_nodes_by_name():
    assert assign_sites(5, {C: [], A: [], B: []}) == {0: A, 1: B, 2: C, 3: A, 4: B}


def test_a_shard_follows_its_folder():
    assert assign_sites(2, {A: [], B: [1], C: [0]}, before=[A, B]) == {0: C, 1: B}


def test_a_shard_waits_for_its_node_and_never_starts_empty_on_another():
    assert assign_sites(2, {A: [0], C: []}, before=[A, B]) == {0: A}


def test_a_node_that_returns_with_other_settings_keeps_its_shard():
    published = Site(A.host, A.identity, on_loopback=True)
    assert assign_sites(1, {published: [0]}, before=[A]) == {0: published}


def test_a_node_that_lost_its_disk_starts_its_shard_empty():
    emptied = Site(B.host, "new", on_loopback=False)
    assert assign_sites(2, {A: [0], emptied: []}, before=[A, B]) == {0: A, 1: emptied}


def test_a_node_that_took_the_address_of_an_absent_one_does_not_take_its_shard():
    moved = Site(B.host, A.identity, on_loopback=False)
    assert assign_sites(2, {moved: [0], C: []}, before=[A, B]) == {0: moved}


def test_the_releases_nodes_are_known_by_their_address_and_folders(tmp_path):
    (tmp_path / "placement.json").write_text(
        '[{"host": "a", "pin": "embedps-1", "on_loopback": false},'
        ' {"host": "a", "pin": "embedps-2", "on_loopback": false}]'
    )
    present = recall_site_map(tmp_path).present
    assert assign_sites(2, {A: [1]}, present.sites) == {1: A}
    assert [each.address for each in present.addresses(7780)] == ["a:7781", "a:7782"]


def test_a_copy_of_a_folder_does_not_move_the_shard():
    assert assign_sites(1, {A: [0], B: [0]}, before=[B]) == {0: B}


def test_two_copies_with_nothing_to_choose_by_are_refused():
    with pytest.raises(InvalidArgument, match="a and b each have a folder shard-0"):
        assign_sites(1, {A: [0], B: [0]})


def test_only_shard_folders_count(tmp_path):
    for name in ("shard-0", "shard-12", "shard-1.bak", "shard-2.discarded", "shard-03", "logs"):
        (tmp_path / name).mkdir()
    assert shard_folders(tmp_path) == [0, 12]


def test_an_outdated_folder_counts_for_nothing_and_is_refused(tmp_path):
    for name in ("shard-0", "shard-1"):
        (tmp_path / name).mkdir()
    (tmp_path / "shard-0" / "journal-00000001").touch()
    assert [is_empty(tmp_path / f"shard-{index}") for index in range(3)] == [False, True, True]
    refuse_outdated(tmp_path / "shard-0")
    mark_outdated(tmp_path / "shard-0")
    assert (shard_folders(tmp_path), is_empty(tmp_path / "shard-0")) == ([1], True)
    with pytest.raises(DataLoss, match="old copy"):
        refuse_outdated(tmp_path / "shard-0")


def test_the_site_map_is_remembered_and_damage_is_named(tmp_path):
    zoned = Site("d", "pin-d", True, zone="north")
    site_map = SiteMap(
        present=EpochPlaces(Formation(2, 1, 2), (Place(B, 3), Place(zoned, 4))),
        coming=EpochPlaces(Formation(4, 2, 1), (Place(A, 1),)),
        arrival=Arrival(1, Place(C, 2)),
        has_had_replicas=True,
        sizes=((1, 2), (2, 1)),
        nodes=(KnownNode(A, is_drained=True), KnownNode(zoned, removed_start=2**63)),
        has_shrunk=True,
    )
    assert recall_site_map(tmp_path) is None
    (tmp_path / "placement.json").write_text("[{")
    with pytest.raises(DataLoss, match=r"placement\.json is damaged"):
        recall_site_map(tmp_path)
    assert SiteMapFile(tmp_path).remember(site_map) == ""
    assert recall_site_map(tmp_path) == site_map


def test_a_mistyped_number_of_shards_does_not_replace_the_site_map(tmp_path):
    two, three = (SiteMap(EpochPlaces(Formation(1, shards, 1))) for shards in (2, 3))
    SiteMapFile(tmp_path).remember(two, has_catalog=False)
    SiteMapFile(tmp_path).remember(three, has_catalog=False)
    assert recall_site_map(tmp_path) == two
    SiteMapFile(tmp_path).remember(three, has_catalog=True)
    assert recall_site_map(tmp_path) == three


@pytest.mark.parametrize("kind", ["link", "mount point"])
def test_on_another_disk_only_the_replicas_own_files_are_deleted(kind, tmp_path, monkeypatch):
    folder = tmp_path / "shard-0"
    disk = tmp_path / "disk" if kind == "link" else folder
    disk.mkdir()
    for name in ("snapshot-00000001", "journal-00000001", "life", "cluster", "thesis.tex"):
        (disk / name).touch()
    if kind == "link":
        folder.symlink_to(disk)
    else:
        monkeypatch.setattr(Path, "rename", mock.Mock(side_effect=OSError(errno.EBUSY, "busy")))
    assert discard(folder)
    empty_the_bin(tmp_path)
    assert (list(tmp_path.iterdir()), list(disk.iterdir())) == ([disk], [disk / "thesis.tex"])
