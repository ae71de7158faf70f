"""The command line."""

import argparse
import functools
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from benchmarks.contenders.peer_list import PEERS
from benchmarks.harness import catalog, chart, machine, report
from benchmarks.harness.bench import Bench, Case, Settings
from benchmarks.harness.figures import Figure
from embedps_server import LocalCluster

_STEP_CASE, _QUALITY_CASE = "peers.reference_step", "keeping.quality"


def main(arguments: list[str] | None = None) -> int:
    """Returns 1 if a case failed or computed wrong rows. A missed target is only reported."""
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        cases = catalog.select(options.names)
    except ValueError as error:
        parser.error(str(error))
    if options.scale <= 0 or (options.rounds is not None and options.rounds < 1):
        parser.error("--scale and --rounds must be positive")
    if options.chart and (_STEP_CASE in cases) == (_QUALITY_CASE in cases):
        parser.error(f"--chart needs the case {_STEP_CASE} or {_QUALITY_CASE}, and not both")
    for path in filter(None, [options.json, options.chart]):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: its folder does not exist")
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 180)
    if options.list:
        for name, case in cases.items():
            console.print(f"{name:34} {catalog.title(case)}")
        return 0

    settings = Settings(options.scale, options.rounds, options.peer and tuple(options.peer))
    hardware = "{cores} cores of {processor}, {memory_gib} GiB".format_map(machine.describe())
    console.print(hardware if settings.scale == 1 else f"{hardware}. Targets are meant for --scale 1.")
    results = _run(cases, settings, console)
    if options.json:
        report.save_json(options.json, asdict(settings), results)
    if options.chart and any(figure.value for figure in results.get(_QUALITY_CASE, ())):
        options.chart.write_text(chart.draw_quality(results[_QUALITY_CASE]))
    if options.chart and _STEP_CASE in results:
        step = Bench(settings, LocalCluster).workload
        ids = step.samples * step.features
        caption = f"{ids:,} ids, dim {step.dim}, Adagrad; trainer and servers share {hardware}"
        options.chart.write_text(chart.draw(results[_STEP_CASE], caption))
    verdicts = [figure.verdict for figures in results.values() for figure in figures]
    counts = {verdict: verdicts.count(verdict) for verdict in ("met", "missed", "not run", "WRONG")}
    counts["failed"] = len(cases) - len(results)
    console.print(", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count))
    return int(counts["WRONG"] + counts["failed"] > 0)


def _run(cases: Mapping[str, Case], settings: Settings, console: Console) -> dict[str, list[Figure]]:
    """Runs and prints each case. One that raises is left out of the results, and the others go on."""
    results = {}
    with ExitStack() as cleanup:
        shared: Callable[[], LocalCluster] = functools.cache(lambda: cleanup.enter_context(LocalCluster()))
        for name, case in cases.items():
            console.print(f"\n{name}: {catalog.title(case)}", style="bold")
            start = time.monotonic()
            try:
                with Bench(settings, shared) as bench:
                    results[name] = list(case(bench))
            except Exception:
                results.pop(name, None)
                console.print(traceback.format_exc(), style="red")
            else:
                report.print_figures(console, results[name])
            console.print(f"  took {time.monotonic() - start:.0f} s", style="dim")
    return results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measures embedps against targets.")
    add = parser.add_argument
    add("names", nargs="*", metavar="SUITE[.CASE]", help=f"default: {' '.join(catalog.suites())}")
    add("--list", action="store_true", help="list the cases and run none")
    add("--json", type=Path, metavar="FILE", help="save the figures and the hardware")
    add("--chart", type=Path, metavar="FILE", help="draw the reference step or the quality as SVG")
    add("--peer", action="append", choices=list(PEERS), help="run only this peer; may be repeated")
    add("--rounds", type=int, help="replace each case's own number of rounds")
    add("--scale", type=float, default=1.0, help="multiply batch and table sizes, to try a case quickly")
    return parser


if __name__ == "__main__":
    # Unwinds like Ctrl-C, so that clusters stop and their folders go.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
