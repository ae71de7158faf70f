"""What a client takes from the world, handed in so that a test can bring its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random, SystemRandom

import grpc

from embedps._core.clock import Clock
from embedps._transport.threads import Threads
from embedps._wire.channel import open_channel


@dataclass(frozen=True)
class Runtime:
    """One for each connection, which closes its `threads`."""

    clock: Clock = field(default_factory=Clock)
    # Not one that a program's `random.seed` reaches: two clients must never draw the same numbers.
    random: Random = field(default_factory=SystemRandom)
    threads: Threads = field(default_factory=Threads)
    # Given an address, and with TLS what to trust.
    open_channel: Callable[[str, str | None], grpc.Channel] = open_channel
