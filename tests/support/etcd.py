"""The real etcd, on loopback."""

import shutil
import subprocess

import pytest

from embedps_server.machine.addresses import LOOPBACK, accepts_connections, reserve_ports
from tests.support.waiting import wait_until


class Etcd:
    """One member. `arguments` go to etcd, and `scheme` is that of its client port."""

    def __init__(self, folder, *arguments, scheme="http"):
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed")
        port, self._reservations = reserve_ports(2)
        self.endpoint, peer = f"{LOOPBACK}:{port}", f"http://{LOOPBACK}:{port + 1}"
        self._command = [
            *("etcd", f"--data-dir={folder}/etcd", "--log-level=error", f"--initial-cluster=default={peer}"),
            *(f"--{name}-client-urls={scheme}://{self.endpoint}" for name in ("listen", "advertise")),
            *(f"--{name}-peer-urls={peer}" for name in ("listen", "initial-advertise")),
            *map(str, arguments),
        ]
        self._process = None

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: self._process.poll() is not None or accepts_connections(self.endpoint), "etcd")
        assert self._process.poll() is None

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        for reservation in self._reservations:
            reservation.close()
