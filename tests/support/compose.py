"""A Compose project of the tests' own."""

import contextlib
import json
import os
import subprocess
import uuid
from ipaddress import ip_address

import embedps
from tests.support.docker import ROOT, answer_to, docker, output_of

COMPOSE_FILE = ROOT / "deploy" / "compose.yaml"
REPLICATED_FILE = ROOT / "deploy" / "compose.replicated.yaml"
NODES = ("head", "shard-0", "shard-1")
NO_COMPOSE = "neither docker-compose nor docker compose is Compose 2 or later"
TOKEN_FILE = "/var/lib/embedps/token/value"
PUBLISHED_ADDRESS = "127.0.0.1:7780"


def compose_program():
    for program in (["docker-compose"], ["docker", "compose"]):
        # Compose 1 calls itself "docker-compose", and cannot read the file.
        if (answer_to(*program, "version") or "").startswith("Docker Compose"):
            return program
    return None


class Stack:
    """Call it with Compose's arguments. As a context manager, it removes all that it made."""

    def __init__(self, *more_files, file=COMPOSE_FILE, **variables):
        self.project = f"embedps-test-{uuid.uuid4().hex[:8]}"
        self.network = f"{self.project}_default"
        self.files = [file, *more_files]
        self._program = compose_program()
        assert self._program, NO_COMPOSE
        kept = {name: value for name, value in os.environ.items() if not name.startswith("EMBEDPS_")}
        self.environment = kept | variables

    def __call__(self, *arguments):
        return output_of(*self._command(arguments), env=self.environment, stdin=subprocess.DEVNULL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("--profile", "*", "down", "--volumes", "--remove-orphans", "--timeout", "0")
        # Their layers stay for the next build.
        if images := docker("images", "--format", "{{.Repository}}", f"{self.project}-*").split():
            docker("rmi", "--no-prune", *images)
        for kind in (("ps", "--all"), ("volume", "ls"), ("network", "ls")):
            assert not docker(*kind, "--quiet", "--filter", f"name={self.project}")

    def _command(self, arguments):
        files = [f"--file={file}" for file in self.files]
        return [*self._program, *files, f"--project-name={self.project}", *map(str, arguments)]

    def spawn(self, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(self._command(arguments), env=self.environment, **pipes)

    def inside(self, service, *command):
        return docker("exec", self.container(service), *command)

    def container(self, service):
        return f"{self.project}-{service}-1"

    def inspect(self, service):
        return json.loads(docker("inspect", self.container(service)))[0]

    def ip(self, service):
        return self._ip_of(self.container(service))

    def _ip_of(self, container):
        networks = json.loads(docker("inspect", "--format={{json .NetworkSettings.Networks}}", container))
        return networks[self.network]["IPAddress"]

    def logs(self, *services):
        return self("logs", "--no-color", *services)

    def token(self):
        return self.inside("head", "cat", TOKEN_FILE)

    def connect(self):
        """A client on the host."""
        return embedps.connect(PUBLISHED_ADDRESS, token=self.token(), timeout=180)

    @contextlib.contextmanager
    def taking_the_address(self, address, image):
        """Hold an address that a node has left. Docker gives out the lowest free one, and none by choice."""
        with contextlib.ExitStack() as placeholders:
            taken = None
            while taken != address:
                container = docker(
                    "run", "--detach", "--network", self.network, image, "sleep", "600"
                ).strip()
                placeholders.callback(docker, "rm", "--force", container)
                taken = self._ip_of(container)
                assert ip_address(taken) <= ip_address(address), f"{address} was not free"
            yield
