"""import-linter checks the layers, which say nothing of the modules within one."""

import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    # Imports inside functions and under TYPE_CHECKING count too.
    graph = grimp.build_graph("embedps", "embedps_server", cache_dir=None)
    importers = {module: graph.find_modules_that_directly_import(module) for module in sorted(graph.modules)}
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        raise AssertionError(" imports ".join(error.args[1])) from None
