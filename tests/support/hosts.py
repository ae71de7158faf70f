"""Hosts made of namespaces: each has its own network, processes and temporary folders, and a shell.

Their networks meet at a bridge in one more namespace. None has a route to anywhere else.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.nodes import can_unshare, clean_environment

_UNSHARE = ("--mount", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child")
_DATA_DIR = "/var/lib/embedps"
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def can_make_hosts():
    return can_unshare("--net", *_UNSHARE)


class _Network:
    def __init__(self):
        # cat holds the namespace, and ends with this process.
        holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
        self.holder = subprocess.Popen(holder, **_PIPES)
        self.holder.stdout.readline()
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def ip(self, *commands):
        for command in commands:
            subprocess.run([*self.enter, "ip", *command.split()], check=True)


class Host:
    def __init__(self, network, disk, empty_file):
        environment = clean_environment(TMPDIR="/var/tmp", EMBEDPS_DATA_DIR=_DATA_DIR)
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        command = [*network.enter, "unshare", *_UNSHARE, "sh"]
        self._shell = subprocess.Popen(command, env=environment, text=True, **_PIPES)
        for path in ("/var/lib", "/var/tmp", "/dev/shm"):
            self.run(f"mount -t tmpfs tmpfs {path}")
        self.run(shlex.join(["mount", "--bind", str(empty_file), "/etc/resolv.conf"]))
        self.run(f"mkdir {_DATA_DIR} && mount --bind {shlex.quote(str(disk))} {_DATA_DIR}")

    def run(self, command, expect=0):
        print(f'{command} </dev/null 2>&1; echo "exit $?"', file=self._shell.stdin, flush=True)
        lines = []
        while (line := self._shell.stdout.readline()) and not line.startswith("exit "):
            lines.append(line)
        assert line == f"exit {expect}\n", "".join(lines)
        return "".join(lines)

    def kill(self):
        """Every process at once, with SIGKILL."""
        if self._shell.poll() is None:
            # When process 1 of a namespace dies, the kernel kills the rest before unshare sees it end.
            psutil.Process(self._shell.pid).children()[0].kill()
            self._shell.communicate()


class Hosts(dict):
    """By IP address."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "empty").touch()

    def __enter__(self):
        self._networks = [_Network()]
        self._networks[0].ip("link add bridge0 type bridge", "link set bridge0 up")
        return self

    def __exit__(self, *_):
        for host in self.values():
            host.kill()
        for network in self._networks:
            network.holder.communicate()

    def disk(self, name):
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name

    def start(self, ip, disk):
        """`disk` names its data folder, which a later host may get again."""
        network, cable = _Network(), f"cable{len(self._networks)}"
        self._networks.append(network)
        self._networks[0].ip(
            f"link add {cable} type veth peer name eth0 netns {network.holder.pid}",
            f"link set {cable} master bridge0 up",
        )
        network.ip(f"addr add {ip}/24 dev eth0", "link set eth0 up")
        self[ip] = Host(network, self.disk(disk), self._folder / "empty")
        return self[ip]
