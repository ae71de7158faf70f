"""The release's names, arguments, commands and RPCs are all still there."""

import pytest

import embedps
from tests.release.comparison import breaks, from_text
from tests.release.pin import PINNED, write_surfaces
from tests.release.surface import SURFACES, python_surface


def pinned(name):
    return from_text((PINNED / f"{name}.txt").read_text())


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_released_is_broken(name):
    found = breaks(pinned(name), SURFACES[name]())
    assert not found, "\n".join(found)


@pytest.mark.slow
def test_the_pins_are_the_releases_own(release, tmp_path):
    write_surfaces(release, tmp_path)
    for name in SURFACES:
        assert (PINNED / f"{name}.txt").read_text() == (tmp_path / f"{name}.txt").read_text()


def test_changes_to_the_code_are_seen(monkeypatch):
    monkeypatch.delattr(embedps.Table, "erase")
    monkeypatch.setattr(embedps.Table, "get", lambda self, ids, insert=False: None)
    monkeypatch.setattr(embedps.Table, "put", lambda self, ids, values, evict=True: None)
    monkeypatch.setattr(embedps, "NotFound", type("NotFound", (KeyError,), {}))
    broken = {message.split()[0] for message in breaks(pinned("python"), python_surface())}
    assert broken == {
        "embedps.Table.erase",
        "embedps.Table.get",
        "embedps.NotFound",
        "embedps.NotFound.status",
    }


@pytest.mark.parametrize(
    ("released", "today"),
    [
        ("f: (a)", "g: (a)"),
        ("f: (a, b)", "f: (a)"),
        ("f: (a, b)", "f: (b, a)"),
        ("f: (a)", "f: (renamed)"),
        ("f: (a)", "f: (a, b)"),
        ("f: (a)", "f: (a, *, b)"),
        ("f: (a)", "f: (a, /)"),
        ("f: (a, b=1)", "f: (a, b)"),
        ("f: (a, b=1)", "f: (a, b=2)"),
        ("f: (a, b=1)", "f: (a, *, b=1)"),
        ("f: (a, b=1)", "f: (a, new=0, b=1)"),
        ("f: (*fields)", "f: (first=None, *fields)"),
        ("f: ()", "f: attribute"),
        ("x: attribute; settable", "x: attribute"),
        ("E: class; extends ValueError", "E: class"),
        ("up --port: takes int; default 7780", "up --port: takes int; default 7790"),
        ("up --port: takes int; default 7780", "up --port: takes int; required"),
        ("up --dir: takes Path; reads DIR", "up --dir: takes Path"),
        ("up --mode: takes a; takes b", "up --mode: takes a"),
        ("up: command", "up: command\nup --new: takes int; required"),
        ("exit code after NotFound: 5", "exit code after NotFound: 1"),
        ("M.id: int64 = 1", "M.id: int64 = 2"),
        ("M.id: int64 = 1", "M.id: sint64 = 1"),
        ("M.id: int64 = 1", "M.id: repeated int64 = 1"),
        ("S.Get: rpc A -> B", "S.Get: rpc A -> stream B"),
    ],
)
def test_a_break_is_caught(released, today):
    assert len(breaks(from_text(released), from_text(today))) == 1


@pytest.mark.parametrize(
    ("released", "today"),
    [
        ("f: (a)", "f: (a)\ng: (b)"),
        ("f: (a, *, c=SGD(lr=1))", "f: (a, b=1, *, d=2, c=SGD(lr=1), **more)"),
        ("f: (a)", "f: (a=None)"),
        ("E: class; extends Error", "E: class; extends Error; extends KeyError"),
        ("up: command", "up: command\nup --new: takes int; default 1\nadd: command\nadd <1>: required"),
        ("up --mode: takes a; required", "up --mode: takes a; takes b; default a; reads MODE"),
        ("M.id: int64 = 1", "M.id: int64 = 1\nM.new: string = 2"),
    ],
)
def test_an_addition_is_accepted(released, today):
    assert breaks(from_text(released), from_text(today)) == []
