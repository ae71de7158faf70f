"""Work that was put off belongs on the accelerator's stream that was current when it was asked for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def current_stream(device: torch.device) -> Any:
    """None for a device without streams."""
    return torch.get_device_module(device).current_stream(device) if device.type in ("cuda", "xpu") else None


@contextlib.contextmanager
def finished_on(stream: Any) -> Iterator[None]:
    """Waits for the block's work, since other streams may have waited for this one before that was queued."""
    if stream is None:
        yield
        return
    with torch.get_device_module(stream.device).stream(stream):
        try:
            yield
        finally:
            stream.synchronize()
