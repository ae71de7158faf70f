"""A program that uses LocalCluster and is then killed, in surroundings that Ray finds hard."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pytest

from embedps_server.machine.addresses import _LOCAL_PORTS
from tests.support.nodes import can_unshare, clean_environment, living
from tests.support.waiting import wait_until

PROGRAM = """
import json, os, sys
import embedps
from embedps_server import LocalCluster

environment = dict(os.environ)
cluster = LocalCluster(shards=2)
if os.fork() == 0:
    sys.exit()  # Runs the exit handlers, which must leave the parent's cluster alone.
os.wait()
with embedps.connect(cluster.address) as client:
    rows = client.create_table("t", 2, 10, initializer="ones").get([1, 2, 3])
facts = {"pid": os.getpid(), "data_dir": str(cluster.data_dir), "sum": float(rows.sum())}
print(json.dumps({**facts, "ray": "ray" in sys.modules, "same": environment == dict(os.environ)}), flush=True)
sys.stdin.read()
"""
# In the test's namespace the kernel picks ports from here on, which is above all of Ray's default ones.
FIRST_PICKED_PORT = 60_000
NAMESPACE = f"""
ip link set lo up && echo {FIRST_PICKED_PORT} 65535 >/proc/sys/net/ipv4/ip_local_port_range && exec "$@"
"""


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listening_addresses(processes):
    """From /proc, because psutil sees only the sockets of our own network namespace."""
    owned = set()
    for process in processes:
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                owned.add(os.readlink(descriptor))
    found = []
    for table in Path(f"/proc/{processes[0].pid}/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in owned:
                words = re.findall(".{8}", row[1].split(":")[0])
                found.append(b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words))
    return found


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("isolation")
    temp = folder / ("a long folder's name, with ünïcode and $igns " * 3)
    temp.mkdir()
    (folder / "random.py").write_text("raise SystemExit('imported from the working folder')")
    command, trace = [sys.executable, "-P", "-c", PROGRAM], None
    if can_unshare("--net"):
        if shutil.which("strace"):
            trace = folder / "trace"
            calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
            command = ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", trace, *command]
        command = ["unshare", "--net", "sh", "-c", NAMESPACE, "sh", *command]
    # The caller's own Ray settings, which the cluster must not pick up.
    environment = clean_environment(TMPDIR=str(temp), RAY_ADDRESS="127.0.0.1:1", RAY_AUTH_MODE="disabled")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=folder, **pipes) as process:
        facts = json.loads(process.stdout.readline())
        owner = psutil.Process(facts["pid"])
        children = owner.children(recursive=True)
        raylet = next(child for child in children if child.name() == "raylet")
        listening = listening_addresses(children)
        run = types.SimpleNamespace(
            facts=facts,
            children=children,
            trace=trace,
            listening=listening,
            ray_environment=raylet.environ(),
            raylet_command=" ".join(raylet.cmdline()),
        )
        owner.kill()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not living(children), "the cluster to end", timeout=30)
        run.survivors = living(children)
        for survivor in run.survivors:
            survivor.kill()
    return run


def test_it_serves_and_leaves_the_callers_ray_and_environment_alone(run):
    assert (run.facts["sum"], run.facts["ray"], run.facts["same"]) == (6.0, False, True)


def test_rays_token_authentication_is_on(run):
    assert run.ray_environment["RAY_AUTH_MODE"] == "token"
    assert len(run.ray_environment["RAY_AUTH_TOKEN"]) >= 32


def test_every_socket_listens_on_loopback(run):
    assert len(run.listening) > 3
    assert all(map(is_loopback, run.listening))


def test_nothing_but_loopback_is_bound_or_contacted(run):
    if run.trace is None:
        pytest.skip("needs strace and a network namespace")
    text = run.trace.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text))
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    assert "htons(53)" not in text, "a name was looked up"


def test_no_fixed_port_is_taken(run):
    if run.trace is None:
        pytest.skip("needs strace and a network namespace")
    ports = {int(port) for port in re.findall(r"bind\(.*?htons\((\d+)\)", run.trace.read_text())}
    own = {port for port in ports if port in _LOCAL_PORTS}
    # Ours are one run of numbers from a random start.
    assert max(own) - min(own) == len(own) - 1, own
    assert not {port for port in ports - own if 0 < port < FIRST_PICKED_PORT}


def test_rays_agent_serves_nothing_even_with_ray_default_installed(run):
    # The agent starts beside the cluster, so its ports may open too late for the tests above.
    assert "--minimal" in run.raylet_command


def test_a_killed_owner_leaves_no_process_and_no_file(run):
    assert len(run.children) > 5
    assert not run.survivors
    assert not os.path.exists(run.facts["data_dir"])
    assert not os.path.exists(run.ray_environment["EMBEDPS_NODE_SCRATCH"])
