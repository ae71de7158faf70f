"""A head and two nodes or more, each a psctl at a loopback address of its own."""

import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import psutil

from embedps_server.machine.addresses import reserve_ports
from tests.support.cli import psctl_at
from tests.support.nodes import PSCTL, clean_environment, living
from tests.support.waiting import wait_until

IDS = np.arange(64)
_PORTS_TO_GROW = 10


class Machines:
    def __init__(self, folder, shards, replicas=1):
        """`replicas` is the most that the head will be given."""
        self.folder, self.shards, self.running, self.hosts = folder, shards, {}, {}
        seats = shards * replicas
        self.port, self._reservations = reserve_ports(seats + 3 + _PORTS_TO_GROW)
        self.join_port, self.http_port = self.port + seats + 1, self.port + seats + 2
        self.address = f"127.0.0.1:{self.port}"
        self.env = clean_environment(
            EMBEDPS_TOKEN="rows", EMBEDPS_JOIN_TOKEN="nodes", EMBEDPS_ADDRESS=self.address
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.running.values():
            process.terminate()
        for process in self.running.values():
            process.wait()
        for reservation in self._reservations:
            reservation.close()

    def start(self, name, host, *arguments):
        options = [f"--host={host}", f"--http-port={self.http_port}", f"--data-dir={self.folder / name}"]
        with (self.folder / f"{name}.out").open("w") as output:
            command = [PSCTL, *arguments, *options]
            self.running[name] = subprocess.Popen(command, env=self.env, stdout=output, stderr=output)
        self.hosts[name] = host

    def up(self, *more):
        ports = f"--port={self.port}", f"--join-port={self.join_port}"
        shared = f"--checkpoint-dir={self.folder / 'checkpoints'}"
        self.start("head", "127.0.0.1", "up", f"--shards={self.shards}", "--nodes=2", shared, *ports, *more)

    def join(self, name, host, *more):
        self.start(name, host, "join", f"127.0.0.1:{self.join_port}", *more)

    def wait_for(self, name, text):
        def seen():
            printed = (self.folder / f"{name}.out").read_text()
            assert text in printed or self.running[name].poll() is None, printed
            return text in printed

        wait_until(seen, f"{name} to print {text!r}", timeout=150)

    def processes(self, name):
        process = psutil.Process(self.running[name].pid)
        return [process, *process.children(recursive=True)]

    def kill(self, name):
        """As a power cut would, but for Ray's scratch folder, which the keeper removes."""
        first, keeper, *others = self.processes(name)
        keeper.suspend()
        for process in (first, *others):
            process.kill()
        self.running.pop(name).wait()
        keeper.resume()
        wait_until(lambda: not living([keeper, *others]), f"{name} to end")

    def stop(self, name):
        process = self.running.pop(name)
        process.terminate()
        return process.wait()

    def folders(self):
        """By node that has any."""
        found = {
            name: sorted(each.name for each in (self.folder / name).glob("shard-*")) for name in self.running
        }
        return {name: folders for name, folders in found.items() if folders}

    def psctl(self, *arguments, **options):
        return psctl_at(self.address)(*arguments, EMBEDPS_TOKEN="rows", **options)

    def page(self, name, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self.hosts[name]}:{self.http_port}{path}") as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.code, refusal.read().decode()


@contextmanager
def training(client):
    """Adds ones to the rows meanwhile, and checks that each was added once."""
    table, done = client.table("sums"), Event()
    before = table.get(IDS)

    def train():
        steps = 0
        while not done.wait(0.02):
            table.push_gradient(table.lookup(IDS), -np.ones((len(IDS), 1), np.float32))
            steps += 1
        return steps

    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(train)
        try:
            yield
        finally:
            done.set()
    assert steps.result() > 0
    np.testing.assert_array_equal(table.get(IDS), before + steps.result())
