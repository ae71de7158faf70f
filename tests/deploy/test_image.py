"""The image by itself, with a read-only root and a user that it does not know."""

import pytest

from tests.support.docker import docker

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

COUNT_COMPILED = """
import sys
from numba.core import event
with event.install_recorder("numba:compile") as compiled:
    exec(sys.argv[1])
print(len(compiled.buffer))
"""


def run(image, *command, options=()):
    locked_down = ("--read-only", "--user=4242:4343", "--cap-drop=ALL", "--network=none")
    return docker("run", "--rm", *locked_down, *options, image, *command)


def test_it_holds_every_kernel_compiled_and_no_torch(image):
    everything = (
        "from embedps import *\n"
        "import importlib.util, pkgutil, embedps_server\n"
        "assert not importlib.util.find_spec('torch')\n"
        "for module in pkgutil.walk_packages(embedps_server.__path__, 'embedps_server.'):\n"
        "    __import__(module.name)"
    )
    assert run(image, "python", "-c", COUNT_COMPILED, everything) == "0\n"


def test_on_another_processor_only_the_first_process_compiles(image):
    twice = ("sh", "-c", '"$@" && "$@"', "sh", "python", "-c", COUNT_COMPILED, "from embedps import hash_ids")
    first, second = map(int, run(image, *twice, options=["--env=NUMBA_CPU_NAME=generic"]).split())
    assert first > 0
    assert second == 0


def test_a_budget_over_the_limit_is_named_at_the_start_and_in_the_log(image):
    script = "psctl up --detach --shards=1 --memory-budget=2GiB 2>&1 && psctl logs shard-0 && psctl down"
    options = ("--memory=1g", "--shm-size=512m", "--tmpfs=/tmp", "--volume=/var/lib/embedps/data")
    printed = run(image, "sh", "-c", script, options=options)
    assert printed.count("it has 1,024 MiB") == 2, printed
