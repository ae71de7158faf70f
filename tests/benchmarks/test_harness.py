import os
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

from benchmarks.harness import chart
from benchmarks.harness.figures import Figure, at_least, at_most, not_run
from benchmarks.harness.rounds import Timings, alternate
from benchmarks.harness.totals import TRAINER_CPU, Entrant, Totals
from benchmarks.harness.worker import NotInstalled, Worker, WorkerFailed
from benchmarks.harness.workload import MappedBatches, Workload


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


def test_ids_map_to_rows_in_order_of_first_appearance_and_then_share_them():
    workload = Workload(samples=20, features=2, vocabulary=1000, capacity=50)
    mapped, order = MappedBatches(workload), {}

    for step in (0, 1, 2, 3, 1):
        ids = workload.batch(step).ravel().tolist()
        assert mapped.rows(step).ravel().tolist() == [order.setdefault(id_, len(order)) % 50 for id_ in ids]
    assert len(order) > 50


def test_totals_count_a_slow_step_and_not_the_warm_up():
    def entrant(*turns):
        answers = {"load": lambda: None, "run": iter(turns).__next__, "cpu_seconds": lambda: sum(turns[1])}
        return Entrant(SimpleNamespace(call=lambda method, *_: answers[method]()), lambda step: None)

    entrants = {"ours": entrant([99, 99], [1, 1], [1, 9]), "peer": entrant([1, 1], [3, 3], [6, 6])}
    totals = Totals(entrants, rounds=2, steps=2, warmup_rounds=1)

    assert (totals.lead("ours", "peer").value, totals.lead("ours", "peer").spread) == (1.5, (1.2, 3))
    assert totals.lead("ours", "peer", what=TRAINER_CPU).value == 3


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
