"""Ctrl-C at a chosen moment."""

import itertools
import sys


def interrupted(call, moment):
    """Stop `call` at the `moment`th point at which Python looks for signals. False if it ended before.

    Those points are the start of a Python function and the return from a built-in one.
    """
    points, raised = itertools.count(), []

    def profile(frame, event, _argument):
        mine = frame.f_code is interrupted.__code__
        if event in ("call", "c_return") and not mine and next(points) == moment:
            raised.append(True)
            raise KeyboardInterrupt

    # A finalizer, a generator's too, swallows it, as it would the real one.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        assert raised
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return bool(raised)
