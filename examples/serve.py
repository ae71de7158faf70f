"""A serving process: it follows a table, and answers from its own copy.

    python examples/serve.py films

It uses the cluster at EMBEDPS_ADDRESS, and needs no PyTorch. For each line of ids on its input, it prints
the other ids whose rows score highest against their mean.
"""

import argparse
import sys

import embedps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("--every", type=float, default=5, metavar="SECONDS")
    parser.add_argument("--top", type=int, default=10)
    options = parser.parse_args()
    with embedps.connect(read_only=True) as client, client.table(options.table).follow(options.every) as rows:
        for line in filter(str.strip, sys.stdin):
            if rows.error:
                print(f"serving rows that are {rows.staleness:.0f} s old: {rows.error}", file=sys.stderr)
            try:
                liked = [int(word) for word in line.split()]
                ids, _ = rows.nearest(rows.lookup(liked, pooling="mean").embeddings, options.top + len(liked))
                print(*[id_ for id_ in ids if id_ not in liked][: options.top], flush=True)
            except ValueError as error:
                print(f"expected ids: {error}", flush=True)


if __name__ == "__main__":
    main()
