"""A client among threads and processes."""

import pickle
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedps
from embedps import InvalidArgument, optim

one_transport = pytest.mark.parametrize("client", ["auto"], indirect=True)


@pytest.fixture
def table(client):
    return client.create_table("t", 2, 1000, optimizer=optim.SGD(1.0), initializer="zeros")


def run_with(table, script):
    """Run `script` in a new process, which gets `table` as a spawned one would."""
    start = "import pickle, sys; table = pickle.load(sys.stdin.buffer)\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    done = subprocess.run(command, input=pickle.dumps(table), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done.stdout.decode().strip()


def test_threads_share_a_client_and_lose_no_update(table):
    def train(thread):
        for step in range(20):
            lookup = table.lookup([*range(10), 100 + thread])
            assert lookup.embeddings[-1, 0] == -step * thread
            table.push_gradient(lookup, np.full((11, 2), thread))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(train, range(6)))
    assert (table.get(range(10)) == -20 * sum(range(6))).all()


def test_an_unpickled_copy_is_a_client_of_its_own(client, table):
    lookup = table.lookup([1])
    twin_client, twin = pickle.loads(pickle.dumps((client, table)))
    with twin_client:
        assert twin == table == twin_client.table("t")
        twin.push_gradient(pickle.loads(pickle.dumps(lookup.gradient([[1, 1]]))))
    assert table[1].tolist() == [-1, -1]


@one_transport
def test_another_process_trains_without_importing_ray_the_server_or_torch(table):
    script = """
        import embedps
        embedps.testing.gradcheck(table, [1])
        table.push_gradient(table.lookup([1]), [[1, 2]])
        print({"ray", "embedps_server", "torch"} & sys.modules.keys())
    """
    assert run_with(table, script) == "set()"
    assert table[1].tolist() == [-1, -2]


@one_transport
def test_a_forked_copy_advises_spawn_and_the_parent_goes_on(table):
    script = """
        import embedps, os
        table.lookup(range(10))
        if not os.fork():
            try:
                table.lookup([100])
            except embedps.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        table.lookup(range(20))
    """
    assert "spawn" in run_with(table, script)
    assert len(table) == 20


@one_transport
def test_forking_between_and_during_calls_harms_neither_process(table):
    script = """
        import os, tempfile
        with tempfile.TemporaryFile() as complaints:
            os.dup2(complaints.fileno(), 2)
            for step in range(20):
                lookup = table.lookup(range(10))
                pushed = table.push_gradient_async(lookup, lookup.embeddings * 0 + 1)
                if step % 2:
                    pushed.result()
                if not (child := os.fork()):
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
                pushed.result()
            complaints.seek(0)
            print(complaints.read().count(b"skipping fork"))
    """
    # gRPC says so whenever a fork finds a thread inside it. A stream that is just ending may still be.
    assert int(run_with(table, script)) <= 2
    assert (table.get_values() == -20).all()


@one_transport
def test_calls_still_work_once_the_main_thread_has_ended(table):
    script = """
        import atexit, threading
        lookup = table.lookup(range(10))
        for _ in range(50):
            table.push_gradient_async(lookup, lookup.embeddings + 1)

        def late():
            threading.main_thread().join()
            table.lookup_async(range(20)).result()

        threading.Thread(target=late).start()
        atexit.register(table.lookup, range(30))
    """
    run_with(table, script)
    assert table.get_values()[:, 0].tolist() == [-50] * 10 + [0] * 20


def test_closing_finishes_async_calls_and_refuses_later_ones(client, table):
    with embedps.connect(client.address) as other:
        theirs = other.table("t")
        futures = [theirs.lookup_async([id_]) for id_ in range(30)]
    assert all(future.done() for future in futures)
    assert len(table) == 30
    other.close()
    for call in (
        other.tables,
        other.status,
        theirs.export,
        lambda: theirs[1],
        lambda: theirs.lookup_async([1]),
    ):
        with pytest.raises(embedps.Error, match="closed"):
            call()


@one_transport
def test_a_thread_in_the_middle_of_a_call_is_told_that_the_client_closed(client, table):
    def train(theirs):
        while True:
            theirs.lookup(range(100))

    with ThreadPoolExecutor(3) as threads:
        for _ in range(5):
            with embedps.connect(client.address) as other:
                loops = [threads.submit(train, other.table("t")) for _ in range(3)]
            for loop in loops:
                with pytest.raises(embedps.Error, match="closed"):
                    loop.result()


def test_a_proxy_in_the_environment_is_ignored(cluster, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("EMBEDPS_ADDRESS", cluster.address)
        with embedps.connect(timeout=5) as client:
            assert client.status().healthy
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_an_address_where_nothing_listens_is_named_by_the_timeout():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(embedps.Unavailable, match=f"coordinator at {address}"):
            embedps.connect(address, timeout=0.1)


def test_impossible_settings_are_refused(cluster):
    for name, value in [
        ("address", "127.0.0.1"),
        ("address", f"http://{cluster.address}"),
        ("timeout", 0),
        ("transport", "shm"),
        ("wire_dtype", "int8"),
        ("token", "two\nlines"),
    ]:
        with pytest.raises(InvalidArgument, match=name):
            embedps.connect(**{"address": cluster.address, name: value})
