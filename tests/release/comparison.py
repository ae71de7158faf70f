"""Surfaces as text, and what a later one breaks of an earlier one."""

import ast
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def to_text(surface):
    return "".join(f"{name}: {'; '.join(facts)}\n" for name, facts in surface.items())


def from_text(text):
    lines = (line.split(": ", 1) for line in text.splitlines())
    return {name: facts.split("; ") for name, facts in lines}


def breaks(released, today):
    """One message for each thing that a program written against `released` could trip over."""
    found = []
    for name, facts in released.items():
        if name not in today:
            found.append(f"{name} is gone")
            continue
        for fact in facts:
            if not any(_keeps(fact, now) for now in today[name]):
                found.append(f"{name} was {fact!r}, and is {'; '.join(today[name])!r}")
    for name, facts in today.items():
        command = name.rpartition(" ")[0]
        if name not in released and command in released and "required" in facts:
            found.append(f"{name} is new and required")
    return found


def _keeps(released, today):
    if released.startswith("(") and today.startswith("("):
        return _takes_every_call(_parse(released), _parse(today))
    return released == today or (released == "required" and today.startswith("default "))


def _takes_every_call(released, today):
    before, after = ([name for name in each if each[name].kind in POSITIONAL] for each in (released, today))
    if after[: len(before)] != before:
        return False
    for name, old in released.items():
        new = today.get(name)
        if new is None or new.kind != old.kind or old.default not in (Parameter.empty, new.default):
            return False
    added = [new for name, new in today.items() if name not in released]
    return all(new.kind in VARIADIC or new.default is not Parameter.empty for new in added)


def _parse(parameters):
    """The parameters by name, each with its default as source text."""
    tree = ast.parse(f"def f{parameters}: ...").body[0].args
    kinds = [Parameter.POSITIONAL_ONLY] * len(tree.posonlyargs)
    kinds += [Parameter.POSITIONAL_OR_KEYWORD] * len(tree.args)
    defaults = [None] * (len(kinds) - len(tree.defaults)) + tree.defaults
    listed = [
        *zip(tree.posonlyargs + tree.args, kinds, defaults, strict=True),
        (tree.vararg, Parameter.VAR_POSITIONAL, None),
        *zip(tree.kwonlyargs, [Parameter.KEYWORD_ONLY] * len(tree.kwonlyargs), tree.kw_defaults, strict=True),
        (tree.kwarg, Parameter.VAR_KEYWORD, None),
    ]
    return {
        node.arg: Parameter(node.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for node, kind, default in listed
        if node
    }
