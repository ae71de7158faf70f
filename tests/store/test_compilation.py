import sys

from numba.core.dispatcher import Dispatcher

import embedps.testing  # noqa: F401
import embedps_server.shard.server  # noqa: F401


def test_no_kernel_can_compile_during_a_request():
    kernels = {
        f"{name}.{attribute}": value
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in ("embedps", "embedps_server")
        for attribute, value in vars(module).items()
        # Inlined helpers have no wrapper through which Python could call them.
        if isinstance(value, Dispatcher) and not value.targetoptions.get("no_cpython_wrapper")
    }
    assert len(kernels) > 30
    for name, kernel in kernels.items():
        assert kernel.signatures, name
        assert not kernel._can_compile, name
        assert kernel.targetoptions["nogil"], name
