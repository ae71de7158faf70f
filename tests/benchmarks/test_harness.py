import os
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

from benchmarks.harness import chart
from benchmarks.harness.figures import Figure, at_least, at_most, not_run
from benchmarks.harness.rounds import Timings, alternate
from benchmarks.harness.worker import NotInstalled, Worker, WorkerFailed
from benchmarks.harness.workload import Workload, map_to_rows


def test_contenders_take_the_same_steps_in_an_order_that_reverses():
    turns = []

    def contender(name):
        return lambda steps: turns.append((name, steps.start)) or [1.0] * len(steps)

    timings = alternate({name: contender(name) for name in "ab"}, rounds=2, steps=3, warmup=2)

    assert turns == [("a", 0), ("b", 0), ("a", 2), ("b", 2), ("b", 5), ("a", 5)]
    assert timings.rounds["a"] == [[1.0] * 3] * 2


def test_ratios_are_taken_within_each_round():
    timings = Timings({"ours": [[1, 1, 50], [10], [4]], "peer": [[2], [30], [4]]})

    faster = timings.speed_ratio("ours", "peer", at_least(2.5))

    assert (faster.value, faster.spread, faster.verdict) == (2, (1, 3), "missed")
    assert timings.time_ratio("ours", "peer", at_most(0.5)).verdict == "met"


def test_the_reference_batch_is_new_at_each_step_and_about_half_distinct():
    first, second = Workload().batch(0), Workload().batch(1)

    assert first.shape == (4096, 26)
    assert 0.45 < len(np.unique(first)) / first.size < 0.55
    assert (first != second).mean() > 0.9


def test_ids_map_to_rows_in_order_of_first_appearance():
    rows, count = map_to_rows([np.array([9, -4, 9]), np.array([7, -4, 0])])

    assert (rows.tolist(), count) == ([[0, 1, 0], [2, 1, 3]], 4)


def test_a_worker_runs_in_its_own_process_and_ends_with_its_block():
    with Worker("psutil:Process") as worker:
        assert worker.call("ppid") == os.getpid()
        with pytest.raises(WorkerFailed, match="no_such_method"):
            worker.call("no_such_method")

    assert not psutil.pid_exists(worker.pid)


def test_a_missing_library_is_told_apart_from_a_failure():
    with Worker("no_such_library:Table") as worker, pytest.raises(NotInstalled, match="no_such_library"):
        worker.wait_until_built()


def test_the_chart_draws_measured_times_to_scale():
    figures = [Figure("a & b", 30, "ms", spread=(20, 40)), Figure("c", 10, "ms"), not_run("d", "missing")]

    svg = ElementTree.fromstring(chart.draw(figures, "caption"))

    _background, shorter, longer = svg.findall("{*}rect")
    assert float(longer.get("width")) == pytest.approx(3 * float(shorter.get("width")), abs=0.3)
    assert "a & b" in svg.itertext()
