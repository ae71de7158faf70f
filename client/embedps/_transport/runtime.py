"""What a client takes from the world besides the network, handed in so that a test can bring its own."""

from dataclasses import dataclass, field
from random import Random, SystemRandom

from embedps._core.clock import Clock
from embedps._transport.threads import Threads


@dataclass(frozen=True)
class Runtime:
    """One for each connection, which closes its `threads`."""

    clock: Clock = field(default_factory=Clock)
    # Not one that a program's `random.seed` reaches: two clients must never draw the same numbers.
    random: Random = field(default_factory=SystemRandom)
    threads: Threads = field(default_factory=Threads)
