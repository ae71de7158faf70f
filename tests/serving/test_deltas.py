"""Wherever a delta is taken, it must be known to belong there."""

import contextlib
import random
import warnings

import numpy as np
import pytest

import embedps
from embedps import Rows
from tests.support.cli import psctl_at


def as_dict(rows):
    ids, values = rows.get_data()
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


def history(table, draw, count):
    """A full export, deltas from the latest cursor or an older one, and the table at each cursor."""
    table.lookup(range(20))
    exports, states = [table.export()], [as_dict(table)]
    for _ in range(count):
        table.put(draw.sample(range(60), 6), draw.random())
        table.erase(draw.sample(range(60), 3))
        exports.append(table.export(draw.choice(exports[-2:]).cursor))
        states.append(as_dict(table))
    return exports, states


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["rows", "files", "table", "psctl"])
def test_skipped_repeated_and_shuffled_deltas_never_leave_a_wrong_copy(client, tmp_path, kind, seed):
    draw = random.Random(seed)
    exports, states = history(client.create_table("source", 2, 40, export_history=1000), draw, 6)
    for number, export in enumerate(exports):
        export.save(tmp_path / str(number))
    copy = Rows([], []) if kind in ("rows", "files") else client.create_table("copy", 2, 200)

    def takes(number):
        if kind == "psctl":
            output = psctl_at(client.address)("table", "import", "copy", tmp_path / str(number), expect=None)
            return "does not belong" not in output.stderr
        export = Rows.load(tmp_path / str(number)) if kind == "files" else exports[number]
        with contextlib.suppress(embedps.InvalidArgument):
            (copy.update if kind == "table" else copy.apply)(export)
            return True
        return False

    assert takes(0)
    at, refused = 0, 0
    for number in [*draw.choices(range(1, 7), k=12), *range(1, 7)]:
        if takes(number):
            assert number >= at
            at = number
        else:
            refused += 1
        assert as_dict(copy) == states[at]
    assert (at, refused > 0) == (6, True)


def test_each_refusal_says_why(client):
    (full, first, *_, last), _ = history(client.create_table("source", 2, 100), random.Random(0), 4)
    (_, foreign), _ = history(client.create_table("other", 2, 100), random.Random(0), 1)

    for delta, why in ((last, "an earlier delta is missing"), (foreign, "another table")):
        with pytest.raises(embedps.InvalidArgument, match=why):
            full.apply(delta)
    with pytest.raises(embedps.InvalidArgument, match="would undo later changes"):
        client.table("source").export().apply(first)


def test_deltas_merge_into_one_that_starts_where_the_first_did(client):
    table = client.create_table("source", 2, 100)
    copy, merged = table.export(), None
    for id_ in (1, 2, 3):
        table.put(id_, 1.0)
        table.erase(id_ - 1)
        delta = table.export(full=False)
        merged.apply(delta) if merged is not None else (merged := delta)

    assert merged.since == copy.cursor
    copy.apply(merged)
    assert as_dict(copy) == {3: [1, 1]}


def test_a_chunk_is_taken_only_after_the_one_before_it(client):
    table = client.create_table("source", 2, 100)
    table.lookup(range(20))
    (first, second, last), other, copy = table.export_chunks(), list(table.export_chunks()), Rows([], [])

    copy.apply(first)
    for wrong in (last, other[1], table.export(last.cursor)):
        with pytest.raises(embedps.InvalidArgument, match="chunk"):
            copy.apply(wrong)
    copy.apply(second)
    copy.apply(last)
    assert (as_dict(copy), copy.cursor) == (as_dict(table), last.cursor)


def test_a_copy_that_cannot_tell_warns(client):
    (full, delta), _ = history(client.create_table("source", 2, 100), random.Random(0), 1)
    copy = client.create_table("copy", 2, 100)
    copy.update(full)
    copy.clear()

    with pytest.warns(RuntimeWarning, match="no record of the export"):
        copy.update(delta)
    with pytest.warns(RuntimeWarning, match="no cursor"):
        Rows([1], np.ones((1, 2))).apply(delta)


def test_a_table_vouches_only_for_an_export_that_it_took_whole_and_alone(client, monkeypatch):
    source, copy = client.create_table("source", 2, 100), client.create_table("copy", 2, 100)
    source.lookup(range(20))
    chunks, full = list(source.export_chunks()), source.export()
    delta = source.export(full.cursor)

    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("embedps._calls.mapping.put", lambda *_, **__: 1 / 0) or copy.update(full)

    def skipping():
        with pytest.warns(RuntimeWarning, match="not put all"):
            list(map(copy.update, list(source.export_chunks())[1:]))

    def merging():
        copy.put(99, 1.0)
        copy.update(full)

    for spoil in (interrupted, skipping, merging, lambda: copy.update(Rows([1], [[1, 1]]), replace=True)):
        copy.clear()
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            list(map(copy.update, [*chunks, delta]))
        spoil()
        with pytest.warns(RuntimeWarning, match="no record"):
            copy.update(delta)
    with pytest.warns(RuntimeWarning, match="copy of another table"):
        copy.update(copy.export(copy.export().cursor))
