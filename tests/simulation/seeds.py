"""Runs a whole cluster under faults, once for each seed: `python -m tests.simulation.seeds --seeds 10000`."""

import argparse
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.run import Run


def _prepare():
    attempt(0)
    # Or every full collection walks all of Numba.
    gc.freeze()


def attempt(seed):
    try:
        return seed, Run(seed)(), ""
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            raise
        return seed, Counter(), traceback.format_exception_only(error)[-1].strip()


def replay(seed):
    run = Run(seed)
    print(run.plan)
    try:
        run()
    finally:
        print(*run.trace.lines, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="Run this one alone, and print its log.")
    arguments = parser.parse_args()
    if arguments.replay is not None:
        return replay(arguments.replay)
    began, totals, failures = time.monotonic(), Counter(), 0
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"), _prepare) as pool:
        seeds = range(arguments.first, arguments.first + arguments.seeds)
        for seed, counts, failure in pool.map(attempt, seeds, chunksize=10):
            totals += counts
            if (seed + 1) % 1000 == 0:
                print(f"up to seed {seed:,}: {failures} failed", flush=True)
            if failure:
                failures += 1
                print(f"seed {seed}: {failure:.300}", flush=True)
    for name, count in sorted(totals.items()):
        print(f"{count:>12,}  {name.replace('_', ' ')}")
    print(f"{arguments.seeds - failures:,} of {arguments.seeds:,} passed in {time.monotonic() - began:.0f} s")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
