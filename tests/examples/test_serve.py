import subprocess
import sys
import time

from embedps import optim
from examples import serve


def test_answers_follow_training_erasing_and_clearing(client):
    table = client.create_table("films", 2, 100, optimizer=optim.SGD(1))
    table[[1, 2, 3]] = [[1, 0], [2, 0], [0, 1]]
    command = [sys.executable, serve.__file__, "films", "--every=0.02"]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def answer(question):
            print(question, file=server.stdin, flush=True)
            return server.stdout.readline().strip()

        def comes_to_answer(expected):
            deadline = time.monotonic() + 20
            while (got := answer("1")) != expected and time.monotonic() < deadline:
                pass
            assert got == expected

        assert answer("1") == "2 3"
        assert answer("one").startswith("expected ids")
        table.push_gradient([3], [[-5, 0]])
        comes_to_answer("3 2")
        del table[[2]]
        comes_to_answer("3")
        table.clear()
        table[[1, 9]] = 1
        comes_to_answer("9")

    assert server.returncode == 0
