"""All that a shard or a coordinator gets from outside, but for the calls that it serves."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random, SystemRandom
from typing import NoReturn

import grpc

from embedps._core.clock import Clock
from embedps._wire.channel import open_channel
from embedps_server.machine.disk import Disk
from embedps_server.machine.memory import free_memory
from embedps_server.machine.threads import Threads


def _end_process(reason: str) -> NoReturn:
    logging.getLogger("embedps").critical("stopping, to recover from what is on disk: %s", reason)
    os._exit(1)


@dataclass(frozen=True)
class Machine:
    """The defaults are the real ones. A test hands in its own, and patches nothing."""

    clock: Clock = field(default_factory=Clock)
    random: Random = field(default_factory=SystemRandom)
    disk: Disk = field(default_factory=Disk)
    threads: Threads = field(default_factory=Threads)
    # For when memory and disk may disagree: only a restart and a replay give the right state.
    halt: Callable[[str], NoReturn] = _end_process
    # Given an address, and with TLS what to trust.
    open_channel: Callable[[str, Path | None], grpc.Channel] = open_channel
    free_memory: Callable[[], int] = free_memory
