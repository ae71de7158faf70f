"""Scheduled checkpoints, on a wall clock that the tests move."""

import errno
import shutil
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest

import embedps
from embedps._core.clock import Clock
from embedps_server.machine.disk import Disk
from embedps_server.machine.machine import Machine
from tests.support.cli import psctl_at
from tests.support.scaling import scale
from tests.support.servers import Servers
from tests.support.waiting import wait_until

HOUR = 3600


class Calendar(Clock):
    ahead = 0.0

    def time(self):
        return super().time() + self.ahead

    def monotonic(self):
        return super().monotonic() + max(self.ahead, 0)


class ChoosyDisk(Disk):
    """Fails the step on a manifest that `refused` names. "synced" comes once the manifest is there."""

    refused = ""

    def _step(self, name, applies):
        if applies and name == self.refused:
            raise OSError(errno.EIO, f"not {name}")

    def publish(self, draft, path):
        self._step("published", path.name == "embedps-manifest")
        super().publish(draft, path)

    def sync_path(self, path):
        self._step("synced", (path / "embedps-manifest").exists())
        super().sync_path(path)

    def remove(self, path):
        self._step("removed", path.name == "embedps-manifest")
        super().remove(path)


class World:
    def __init__(self, stack, folder):
        self.folder, self.clock, self.disk = folder, Calendar(), ChoosyDisk()
        self.servers = stack.enter_context(Servers(shards=1, checkpoint_dir=folder))
        self.servers._machine = Machine(clock=self.clock, disk=self.disk)
        self.restart()
        self.client = stack.enter_context(embedps.connect(self.servers.address))
        self.table = self.client.create_table("t", 1, 10)
        self.last = None

    def restart(self, after=0):
        self.servers.stop_coordinator()
        self.clock.ahead += after
        self.servers.start_coordinator()

    def next(self, after=0):
        """The name of the next checkpoint, once all its work is over."""
        self.clock.ahead += after
        wait_until(lambda: self.client.checkpoint_schedule().last_name != self.last, "a checkpoint", 30)
        self.client.schedule_checkpoints(keep=self.client.checkpoint_schedule().keep)  # Queues behind it.
        self.last = self.client.checkpoint_schedule().last_name
        return self.last

    def problem(self, after):
        self.clock.ahead += after
        return wait_until(lambda: self.client.status().checkpoint_schedule.problem, "a failure", 30)

    def metric(self, name):
        samples = (sample for family in self.servers.coordinator.metrics() for sample in family.samples)
        return next(each.value for each in samples if each.name == f"embedps_scheduled_checkpoint_{name}")

    def stored(self):
        return {path.name for path in self.folder.iterdir()}


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr("embedps_server.coordinator.schedule._LOOK_SECONDS", 0.02)
    with ExitStack() as stack:
        yield World(stack, tmp_path)


def test_restarts_neither_put_one_off_nor_add_any(world):
    world.client.schedule_checkpoints(timedelta(hours=1), keep=100)
    names, due = {world.next()}, world.client.checkpoint_schedule().due
    for _ in range(3):
        world.restart(after=HOUR / 4)
        assert abs(world.client.checkpoint_schedule().due - due) < timedelta(seconds=1)
    world.restart(after=HOUR / 4)
    names.add(world.next())

    world.table[[1]] = 5.0
    world.restart(after=500 * HOUR)
    names.add(world.next())
    schedule = world.client.checkpoint_schedule()
    assert schedule.due - schedule.last_success > timedelta(minutes=59)
    assert schedule.last_success == world.client.checkpoints()[-1].created
    assert world.stored() == names
    world.table[[1]] = 6.0
    world.client.restore(world.last)
    assert world.table[[1]].item() == 5

    # A clock that is put right again must not leave it waiting for the wrong time to come.
    world.restart(after=-400 * HOUR)
    assert world.next() not in names


def test_only_its_own_are_deleted(world):
    with ExitStack() as stack:
        neighbour = World(stack, world.folder)
        neighbour.client.schedule_checkpoints(HOUR, keep=1)
        foreign = neighbour.next()
    world.client.schedule_checkpoints(HOUR, keep=3)
    overwritten, copied, renamed = world.next(), world.next(HOUR), world.next(HOUR)
    world.client.checkpoint(overwritten, overwrite=True)
    lookalike = world.client.checkpoint(copied.replace("scheduled-2", "scheduled-1")).name
    shutil.copytree(world.folder / copied, world.folder / "copy")
    Path(world.folder, renamed).rename(world.folder / "renamed")
    others = {foreign, overwritten, lookalike, "copy", "renamed"}

    world.client.schedule_checkpoints(keep=2)
    first = world.next(HOUR)
    assert world.stored() == {*others, copied, first}, "the one that has gone does not count"
    world.client.unschedule_checkpoints()
    world.restart(after=HOUR)
    assert world.client.checkpoint_schedule() is None
    world.client.schedule_checkpoints(HOUR)
    assert {world.next(), first, *others} == world.stored()


@pytest.mark.parametrize("step", ["published", "synced", "removed"])
def test_a_failure_shows_loses_nothing_and_leaves_nothing_behind(world, step, caplog):
    world.client.schedule_checkpoints(HOUR, keep=1)
    first, psctl = world.next(), psctl_at(world.servers.address)
    world.disk.refused = step
    assert f"not {step}" in world.problem(HOUR)
    assert first in world.stored()
    assert f"not {step}" in psctl("status").stderr
    assert f"not {step}" in caplog.text
    schedule = world.client.checkpoint_schedule()
    assert (schedule.last_name == first) == (step != "removed")
    assert world.metric("last_success_timestamp_seconds") == pytest.approx(
        schedule.last_success.timestamp(), abs=1e-3
    )
    assert (world.metric("failing"), world.metric("failures_total")) == (1, 1)

    world.disk.refused, world.last = "", schedule.last_name
    world.restart(after=HOUR if step == "removed" else 5)
    assert {world.next()} == world.stored()
    assert (world.client.checkpoint_schedule().problem, world.metric("failing")) == ("", 0)


def test_it_goes_on_after_a_scaling(world):
    world.client.schedule_checkpoints(HOUR, keep=1)
    world.next()
    scale(world.servers, shards=2)
    assert [world.next(HOUR), 2] == [
        value for each in world.client.checkpoints() for value in (each.name, each.shards)
    ]


def test_psctl_sets_shows_and_ends_it(world):
    psctl = psctl_at(world.servers.address)
    for bad in ("--keep=3", "--every=0", "--every=soon", "--every=nan", "--every=1e9d"):
        psctl("checkpoint", "schedule", bad, expect=2)
    for bad in ("--keep=0", "--keep=1001", "--off"):
        psctl("checkpoint", "schedule", "--every=1h", bad, expect=2)
    assert psctl("checkpoint", "schedule", "--json").json is None
    assert "every 1h, keeping 24" in psctl("checkpoint", "schedule", "--every", "1h").stdout
    psctl("checkpoint", "schedule", "--keep", 50)
    assert "every 2d, keeping 50" in psctl("checkpoint", "schedule", "--every", "2d").stdout
    assert world.next() == psctl("status", "--json").json["checkpoint_schedule"]["last_name"]
    assert "every 2d, keeping 50; the last at" in psctl("status").stdout
    assert psctl("checkpoint", "schedule", "--off").stdout == "no checkpoints are scheduled\n"
    assert world.stored() == {world.last}
