"""Adds whole numbers to shared rows and keeps its own tally. Arguments: ADDRESS TOKEN_FILE SEED.

It answers each line on stdin: "step" once it has finished two more steps, "pause" with its tally, and
after that "rows" with what the table holds.
"""

import json
import select
import sys
from pathlib import Path

import numpy as np

import embedps

IDS = np.arange(64)


def main(address, token_file, seed):
    random = np.random.default_rng(int(seed))
    tally = np.zeros(len(IDS), np.int64)
    with embedps.connect(address, token=Path(token_file).read_text(), timeout=150) as client:
        table = client.create_table("sums", 1, 1000, optimizer=embedps.optim.SGD(1.0), initializer="zeros")

        def step():
            amounts = random.integers(1, 5, len(IDS))
            table.push_gradient(table.lookup(IDS), -amounts[:, None].astype(np.float32))
            tally[:] += amounts

        while True:
            step()
            if select.select([sys.stdin], [], [], 0.01)[0]:
                if sys.stdin.readline() != "step\n":
                    break
                step()
                step()
                print("stepped", flush=True)
        print(json.dumps(tally.tolist()), flush=True)
        if sys.stdin.readline():
            print(json.dumps(table.get(IDS, insert=False)[:, 0].tolist()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
