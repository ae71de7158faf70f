"""A serving process: it keeps a local copy of a table up to date, and answers from that.

    python examples/serve.py films

It follows the cluster at EMBEDPS_ADDRESS, and needs no PyTorch. For each line of ids on its input, it prints
the other ids whose rows score highest against their mean.
"""

import argparse
import sys
import threading

import numpy as np

import embedps


def follow(table: embedps.Table, rows: embedps.Rows, seconds: float, stopped: threading.Event) -> None:
    while not stopped.wait(seconds):
        try:
            try:
                rows.apply(table.export(since=rows.cursor))
            except embedps.CursorExpired:
                # The table was restored or cleared, or this copy fell too far behind.
                rows.apply(table.export())
        except embedps.Error as error:
            print(f"serving older rows: {error}", file=sys.stderr)


def recommend(rows: embedps.Rows, liked: list[int], count: int) -> list[int]:
    # A real service would ask a nearest-neighbour index, and feed it the same deltas.
    ids, values = rows.get_data()
    ranked = ids[np.argsort(-values @ rows.get(liked).mean(0), kind="stable")]
    return ranked[~np.isin(ranked, liked)][:count].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--every", type=float, default=5, metavar="SECONDS")
    parser.add_argument("--top", type=int, default=10)
    options = parser.parse_args()
    with embedps.connect() as client:
        table, stopped = client.table(options.table), threading.Event()
        rows = table.export()
        follower = threading.Thread(target=follow, args=(table, rows, options.every, stopped))
        follower.start()
        try:
            for line in filter(str.strip, sys.stdin):
                try:
                    print(*recommend(rows, [int(word) for word in line.split()], options.top), flush=True)
                except ValueError as error:
                    print(f"expected ids: {error}", flush=True)
        finally:
            stopped.set()
            follower.join()


if __name__ == "__main__":
    main()
