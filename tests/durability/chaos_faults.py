"""What chaos does to a cluster's processes. Each fault returns once the cluster is whole again."""

import os
import shutil
import signal
import time
from pathlib import Path

from tests.support.waiting import wait_until


def member_pids(client):
    """The coordinator's, then those of each shard's replicas. None for one that does not answer."""
    status = client.status()
    return [status.coordinator.pid, *(replica.pid for shard in status.shards for replica in shard.replicas)]


def _whole(client, gone=()):
    def status():
        status = client.status()
        replicas = [replica for shard in status.shards for replica in shard.replicas]
        is_new = not {status.coordinator.pid, *(replica.pid for replica in replicas)} & set(gone)
        return status.healthy and is_new and status

    return wait_until(status, "a healthy cluster")


def kill(client, members):
    """SIGKILL these positions of `member_pids`, and wait until others have taken their place."""
    _whole(client)
    pids = wait_until(lambda: all(pids := member_pids(client)) and pids)
    victims = {pids[member] for member in members}
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    _whole(client, victims)


def _pick(client, random, role=None):
    shards = _whole(client).shards
    shard = shards[random.integers(len(shards))]
    fitting = [replica for replica in shard.replicas if role in (None, replica.role)]
    return shard.index, fitting[random.integers(len(fitting))]


def lose_a_disk(client, random):
    _, replica = _pick(client, random)
    # Or its successor could start before the folder is gone.
    os.kill(replica.pid, signal.SIGSTOP)
    shutil.rmtree(replica.folder, ignore_errors=True)
    os.kill(replica.pid, signal.SIGKILL)
    _whole(client, [replica.pid])


def delete_a_folder(client, random):
    """Under its running process."""
    folder = Path(_pick(client, random)[1].folder)
    shutil.rmtree(folder, ignore_errors=True)
    wait_until(lambda: (folder / "life").exists() and any(folder.glob("snapshot-????????")), "the folder")


def freeze_a_primary(client, random):
    index, primary = _pick(client, random, "primary")
    os.kill(primary.pid, signal.SIGSTOP)
    try:
        if random.random() < 0.3:
            # It thaws at about the moment of the election.
            time.sleep(random.uniform(2.5, 3.8))
        else:
            wait_until(lambda: client.status().shards[index].pid not in (None, primary.pid), "a failover")
    finally:
        os.kill(primary.pid, signal.SIGCONT)


def freeze_a_backup(client, random):
    _, backup = _pick(client, random, "backup")
    os.kill(backup.pid, signal.SIGSTOP)
    try:
        time.sleep(random.uniform(0.5, 4.0))
    finally:
        os.kill(backup.pid, signal.SIGCONT)


# Beside kills, in a cluster with replicas.
OF_REPLICAS = (lose_a_disk, delete_a_folder, freeze_a_primary, freeze_a_primary, freeze_a_backup)
