"""What a shard keeps about each slot, beside its row."""

from typing import Any

import numpy as np

ABSENT = -1
ENTRY = np.dtype(
    [
        ("id", np.int64),  # In a free slot: the next free slot.
        ("born", np.int64),  # The clock when the row was last created or overwritten.
        ("changed", np.int64),  # The clock when it last changed at all.
        ("place", np.int32),  # Its index in the recency queue; ABSENT in a free slot.
        ("scans", np.uint32),  # Exports begun before the id took this slot.
    ]
)
# An array of ENTRY, whose fields kernels read as attributes.
Entries = Any
