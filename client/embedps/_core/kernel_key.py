"""A digest of everything that a kernel's machine code is made from.

That is the bytecode of the kernel and of each helper that it reaches, in whichever file, and the value
of each constant that they read. Anything that cannot be described that exactly is refused.
"""

import dis
import functools
import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import llvmlite
import numba
import numpy as np

# What these hold is settled by the versions in the key.
_LIBRARIES = {"builtins", "llvmlite", "math", "numba", "numpy", "typing"}
_LITERALS = {NoneType, EllipsisType, bool, int, float, complex, str, bytes, slice}
# The first defines operators, which a kernel uses without naming them, and the second builds on it. So all
# their code counts.
_LANES = "embedps._core.lanes", "embedps._core.narrow_lanes"


def kernel_key(kernel: Any, signature: tuple[Any, ...]) -> str:
    compiler = (sys.version, sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
    settings = (np.__version__, numba.config.BOUNDSCHECK, numba.config.OPT)
    processor = kernel.targetctx.codegen().magic_tuple()
    code = list(_describe(kernel, kernel.__qualname__, set()))
    whole = (compiler, settings, processor, list(map(str, signature)), code)
    return hashlib.sha256(repr(whole).encode()).hexdigest()


def _describe(value: Any, name: str, seen: set[FunctionType]) -> Iterator[Any]:
    if type(value) in _LITERALS:
        yield repr(value)
    elif type(value) in (tuple, frozenset):
        items = [list(_describe(item, name, seen)) for item in value]
        yield items if type(value) is tuple else sorted(items, key=repr)
    elif isinstance(value, np.generic | np.ndarray):
        yield type(value).__name__, value.dtype.descr, value.shape, value.tobytes()
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames, value.co_argcount
        yield from _describe(value.co_consts, name, seen)
    elif _package(type(value)) == "numba" and hasattr(value, "__wrapped__"):
        # A kernel, an inlined helper or an intrinsic. A helper's signatures are whatever it has met so far.
        options = getattr(value, "targetoptions", None)
        fixed = value.signatures if options and not options.get("no_cpython_wrapper") else ()
        yield options, [list(map(str, signature)) for signature in fixed]
        yield from _describe_function(value.__wrapped__, seen)
    elif _package(value) in _LIBRARIES and hasattr(value, "__name__"):
        yield _package(value), getattr(value, "__module__", None), value.__name__
    else:
        raise TypeError(
            f"the kernels' cache would not notice a change to {name}, a {type(value).__name__}: "
            "use a number, a tuple, an array or an @inline helper, imported by its own name"
        )


def _describe_function(function: FunctionType, seen: set[FunctionType]) -> Iterator[Any]:
    # Numba tells functions of one name apart by a counter, which starts again in each process. Read from
    # the cache, two that a factory has made can be the same symbol, and a caller runs the wrong one.
    if "<locals>" in function.__qualname__:
        raise TypeError(f"the kernels' cache would confuse {function.__qualname__}: define it in a module")
    yield function.__module__, function.__qualname__
    if function in seen:
        return
    seen.add(function)
    if function.__module__ in _LANES:
        yield _digest_of_module(_LANES[0]), _digest_of_module(function.__module__)
        return
    defaults = (function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
    yield from _describe((function.__code__, defaults, enclosed), f"a value in {function.__name__}", seen)
    for name in _globals_read(function.__code__):
        # The others are built in.
        if name in function.__globals__:
            yield name, list(_describe(function.__globals__[name], f"{function.__module__}.{name}", seen))


@functools.cache
def _digest_of_module(name: str) -> str:
    loader: Any = sys.modules[name].__loader__
    return hashlib.sha256(repr(list(_describe(loader.get_code(name), name, set()))).encode()).hexdigest()


@functools.cache
def _globals_read(code: CodeType) -> list[str]:
    instructions = list(dis.get_instructions(code))
    if any(each.opname == "IMPORT_NAME" for each in instructions):
        raise TypeError(f"the kernels' cache would not notice a change to what {code.co_name} imports")
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_read(each)]
    return sorted({*inner, *(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")})


def _package(value: Any) -> str:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (module or "").partition(".")[0]
