"""Optimizers, initializers and row shapes from the command line."""

import ast
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from embedps._core.errors import InvalidArgument


def parse_rule(text: str, kinds: Mapping[str, type], option: str) -> Any:
    """`adam`, or `Adam(lr=0.01, betas=(0.9, 0.99))` as `table describe` prints it. Nothing is executed."""
    name, bracket, rest = text.strip().partition("(")
    by_letters = {known.replace("_", ""): kind for known, kind in kinds.items()}
    kind = by_letters.get(re.sub(r"[-_ ]", "", name.lower()))
    if kind is None:
        raise InvalidArgument(f"{option}: expected one of {', '.join(kinds)}, got {text!r:.80}")
    try:
        call: Any = ast.parse(f"rule({rest if bracket else ')'}", mode="eval").body
        if not isinstance(call.func, ast.Name):
            raise ValueError(text)
        keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        arguments = [ast.literal_eval(each) for each in call.args]
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        raise _usage(kind, name, text, option) from None
    try:
        return kind(*arguments, **keywords)
    except TypeError:
        raise _usage(kind, name, text, option) from None


def _usage(kind: type, name: str, text: str, option: str) -> Exception:
    settings = ", ".join(f"{field.name}=..." for field in dataclasses.fields(kind))
    return InvalidArgument(f"{option}: expected {name}({settings}), got {text!r:.80}")


def parse_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,18}(?:[x,]\d{1,18})*", text):
        raise InvalidArgument(f"--dim: expected a width such as 32 or a shape such as 4x8, got {text!r:.80}")
    return tuple(map(int, re.split("[x,]", text)))
