"""A client that waits out its timeout at once."""

import random
import threading

import embedps
from embedps._core.clock import Clock
from embedps._transport.connection import Connection
from embedps._transport.runtime import Runtime
from embedps._transport.settings import Settings
from embedps._transport.threads import Threads

TIMEOUT = 60


class SkippingClock(Clock):
    """Time passes only in `sleep`, and at once."""

    def __init__(self):
        self.now, self.pauses, self.sleepers = 0.0, [], set()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.pauses.append(seconds)
        self.sleepers.add(threading.get_ident())


class OneThread(Threads):
    def start(self, work):
        work()


def simulated_client(servers, clock, seed=0):
    settings = Settings(servers.address, None, None, TIMEOUT, "grpc", "float32")
    return embedps.Client(Connection(settings, runtime=Runtime(clock, random.Random(seed), OneThread())))
