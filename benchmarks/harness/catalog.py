"""Finds the suites: every public module of the package, with its cases in a list named `CASES`."""

import importlib
import pkgutil
from collections.abc import Sequence

import benchmarks
from benchmarks.harness.bench import Case


def suites() -> list[str]:
    modules = pkgutil.iter_modules(benchmarks.__path__)
    return [module.name for module in modules if not module.ispkg and not module.name.startswith("_")]


def select(names: Sequence[str]) -> dict[str, Case]:
    """The cases that these names, each `suite` or `suite.case`, stand for. No names is every case."""
    selected: dict[str, Case] = {}
    for name in names or suites():
        suite = name.partition(".")[0]
        if suite not in suites():
            raise ValueError(f"no suite {suite!r}; there are {', '.join(suites())}")
        module = importlib.import_module(f"benchmarks.{suite}")
        cases = {f"{suite}.{case.__name__}": case for case in module.CASES}
        if name != suite and name not in cases:
            raise ValueError(f"no case {name!r}; there are {', '.join(cases)}")
        selected |= cases if name == suite else {name: cases[name]}
    return selected


def title(case: Case) -> str:
    return (case.__doc__ or "").partition("\n")[0]
