"""Runs the services of a Compose file without Docker, each in namespaces of its own.

A service gets its command, environment, volumes and host name from the file, and its own network,
process table, /dev/shm and temporary folder. The networks meet at a bridge in one more namespace, which
plays the Docker host. None has a route to anywhere else.
"""

import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import yaml

from tests.support.nodes import clean_environment
from tests.support.waiting import wait_until

COMPOSE_FILE = Path(__file__).parents[2] / "deploy" / "compose.yaml"
SERVICES = yaml.safe_load(COMPOSE_FILE.read_text())["services"]
NODES = ("head", "shard-0", "shard-1")
UNSHARE = ("--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child")
_HOST = "docker-host"


class ComposeHosts:
    def __init__(self, folder):
        self.folder = folder
        self._networks = {}
        self._containers = {}
        self._others = []
        self.ips = {name: f"10.77.0.{number}" for number, name in enumerate((_HOST, *NODES, "demo"), 1)}
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in self.ips.items()))
        (folder / "empty").touch()

    def __enter__(self):
        try:
            self._connect()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _connect(self):
        for name in self.ips:
            # cat holds the namespace, and ends with this process.
            holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && exec cat"]
            self._networks[name] = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._networks[name].stdout.readline()
        self._ip(_HOST, "link add bridge0 type bridge")
        self._ip(_HOST, f"addr add {self.ips[_HOST]}/24 dev bridge0")
        self._ip(_HOST, "link set bridge0 up")
        for name in (*NODES, "demo"):
            self._ip(_HOST, f"link add {name} type veth peer name eth0 netns {self._networks[name].pid}")
            self._ip(_HOST, f"link set {name} master bridge0 up")
            self._ip(name, f"addr add {self.ips[name]}/24 dev eth0")
            self._ip(name, "link set eth0 up")

    def __exit__(self, *_):
        for process in (*self._containers.values(), *self._others):
            _kill(process)
        for holder in self._networks.values():
            holder.communicate()

    def _enter(self, network):
        return ["nsenter", f"--net=/proc/{self._networks[network].pid}/ns/net"]

    def _ip(self, network, arguments):
        subprocess.run([*self._enter(network), "ip", *arguments.split()], check=True)

    def volume(self, name):
        path = self.folder / "volumes" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def _spawn(self, name, service, command, **options):
        on_network = name in self.ips and name != _HOST
        steps = [
            ["hostname", name],
            ["mount", "--bind", self.folder / ("hosts" if on_network else "empty"), "/etc/hosts"],
            ["mount", "--bind", self.folder / "empty", "/etc/resolv.conf"],
            *(["mount", "-t", "tmpfs", "tmpfs", path] for path in ("/var/lib", "/var/tmp", "/dev/shm")),
        ]
        for volume in service.get("volumes", ()):
            source, target, *mode = volume.split(":")
            path = COMPOSE_FILE.parent / source if source.startswith(".") else self.volume(source)
            steps.append(["mkdir", "-p", target] if path.is_dir() else ["install", "-D", path, target])
            steps.append(["mount", "-o", ",".join(["bind", *mode]), path, target])
        # The shell stays as process 1 and reaps orphans, as `init: true` has it.
        script = " && ".join(shlex.join(map(str, step)) for step in steps) + ' && "$@"; exit $?'
        environment = clean_environment(TMPDIR="/var/tmp", **service.get("environment", {}))
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        enter = self._enter(name if on_network else _HOST)
        arguments = [*enter, "unshare", *UNSHARE, "sh", "-c", script, "sh", *map(str, command)]
        return subprocess.Popen(arguments, env=environment, text=True, **options)

    def start(self, name):
        with (self.folder / f"{name}.out").open("a") as output:
            service = SERVICES[name]
            self._containers[name] = self._spawn(
                name, service, service["command"], stdout=output, stderr=output
            )
        return self._containers[name]

    def kill(self, name):
        """Every process of the service at once, with SIGKILL."""
        _kill(self._containers[name])

    def wait(self, name):
        return self._containers[name].wait(timeout=60)

    def output(self, name):
        return (self.folder / f"{name}.out").read_text()

    def wait_for_output(self, name, text, count=1):
        def seen():
            assert self._containers[name].poll() is None, self.output(name)
            return self.output(name).count(text) >= count

        wait_until(seen, f"{name} to print {text!r}", timeout=150)

    def beside(self, name, *command):
        """Start another command with the service's network, environment and volumes."""
        process = self._spawn(
            name, SERVICES.get(name, {}), command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._others.append(process)
        return process

    def run(self, name, *command):
        process = self.beside(name, *command)
        output, _ = process.communicate()
        assert process.returncode == 0, output
        return output

    def on_docker_host(self, *command):
        """Start a command where services' names mean nothing, and only published ports lead to them."""
        return self.beside(_HOST, *command)

    def publish_ports(self):
        routes = [f"{port}:{self.ips[name]}" for name in NODES for port in SERVICES[name]["ports"]]
        self.on_docker_host("python", "-P", Path(__file__).with_name("port_forwarder.py"), *routes)

    def set_cable(self, name, plugged):
        # Off the bridge, the link stays up and packets vanish, as in a real partition.
        self._ip(_HOST, f"link set {name} {'master bridge0' if plugged else 'nomaster'}")


def _kill(process):
    if process.poll() is None:
        # When process 1 of a namespace dies, the kernel kills the rest before unshare sees it end.
        for first in psutil.Process(process.pid).children() or [process]:
            first.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        pipe.close()
