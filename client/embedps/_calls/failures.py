"""One error for a call that failed on some of its shards, which is true of all of them."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from embedps._core.errors import Error, InvalidArgument, Unavailable

T = TypeVar("T")

_UNCHANGED = re.compile(r"[;,] (and |so )?nothing was changed")


def combined(what: str, errors: Mapping[int, Error], resume: Callable[[], Any]) -> Error:
    """`errors` is by shard. A refusal comes first; otherwise one `Unavailable` names them all."""
    for error in errors.values():
        if not isinstance(error, Unavailable):
            return type(error)(f"{what}: {error}")
    causes = "; ".join(dict.fromkeys(map(str, errors.values())))
    return Unavailable(f"{what}: not confirmed by {causes}", tuple(errors), resume)


def after_changes(error: Error, changes: str) -> Error:
    """`error` for a call that has made `changes` elsewhere, so that it no longer denies them."""
    message = f"{_UNCHANGED.sub('', str(error))}; {changes}"
    if isinstance(error, Unavailable):
        return Unavailable(message, error.shards, error._resume)
    # That class promises that nothing was changed.
    return Error(message) if isinstance(error, InvalidArgument) else type(error)(message)


def sequel(
    rest: Callable[..., Any], changes: str, joined: Callable[[Any], T] = lambda result: result, **options: Any
) -> T:
    """The `rest` of a call that has made `changes`, if any. `joined` adds those to its result.

    The same goes for a retry of the rest. `options` are for `rest`, and not for a retry.
    """
    try:
        return joined(rest(**options))
    except Error as error:
        failure = after_changes(error, changes) if changes else error
        if isinstance(failure, Unavailable) and failure._resume is not None:
            resume = partial(sequel, failure._resume, changes, joined)
            failure = Unavailable(str(failure), failure.shards, resume)
        raise failure from None


def followed_by(call: Callable[[], Any], finish: Callable[[Any], T]) -> T:
    """`finish(call())`, also when it is a retry that ends the call."""
    return sequel(call, "", finish)


def repeatable(work: Callable[[], T]) -> T:
    """For work of several calls that may be done twice: a retry does it all again."""
    try:
        return work()
    except Unavailable as error:
        raise Unavailable(str(error), error.shards, partial(repeatable, work)) from None


def only_once(call: Callable[[], T], what: str) -> Callable[[], T]:
    """For the retry of a call that has no tickets yet. Used again, it goes on with the last try's."""
    rest: Callable[[], T] | None = call

    def resume() -> T:
        nonlocal rest
        step, rest = rest, None
        if step is None:
            raise Error(f"{what}: this call has been finished already")
        try:
            return step()
        except Unavailable as error:
            rest = error._resume
            raise

    return resume


def before_changes(error: Error) -> Error:
    """`error` for a refusal that came before the first change, saying so once."""
    return type(error)(f"{_UNCHANGED.sub('', str(error))}; nothing was changed")


def shares_applied(applied: Sequence[int], in_doubt: Sequence[int]) -> str:
    """In words, for these shards."""
    return ", and ".join(
        f"shard {shards[0]} {verb} its share"
        if len(shards) == 1
        else f"shards {', '.join(map(str, shards))} {verb} their shares"
        for shards, verb in ((applied, "applied"), (in_doubt, "may have applied"))
        if shards
    )


def raise_failures(what: str, answers: Sequence[Any], resume: Callable[[], Any]) -> None:
    """For a question that every shard was asked."""
    if errors := {shard: answer for shard, answer in enumerate(answers) if isinstance(answer, Error)}:
        raise combined(what, errors, resume)
