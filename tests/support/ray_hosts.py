"""Hosts on which `ray start` runs."""

import secrets
import shlex

# `ray start` looks for its own address with a socket aimed at a public one, even when it is given the
# address. The setting that prevents this also forbids joining, so it is lifted for the command alone.
RAY = """
import sys
from ray._private import ray_constants, services
from ray.scripts import scripts
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: sys.argv[-1]
scripts.main()
"""
RAY_TOKEN = secrets.token_hex(16)
RAY_HEAD, FIRST, SECOND, THIRD = (f"10.77.0.{number}" for number in range(1, 5))


def start_ray(hosts, ip, disk, cpus=0):
    """A host whose Ray contacts nothing but the others."""
    host = hosts.start(ip, disk)
    host.run(f"export RAY_AUTH_MODE=token RAY_AUTH_TOKEN={RAY_TOKEN} RAY_USAGE_STATS_ENABLED=0")
    host.run("export RAY_USAGE_STATS_REPORT_URL= RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0")
    host.run("export RAY_health_check_initial_delay_ms=1000 RAY_health_check_period_ms=1000")
    host.run("echo 'provider: {type: local}' > /var/tmp/ray_bootstrap_config.yaml")
    role = "--head --include-dashboard=false --no-monitor" if ip == RAY_HEAD else f"--address={RAY_HEAD}:6379"
    small = f"--num-cpus={cpus} --object-store-memory=80000000 --include-log-monitor=false"
    host.run(f"HOME=/var/tmp python -c {shlex.quote(RAY)} start {role} {small} --node-ip-address {ip}")
    return host
