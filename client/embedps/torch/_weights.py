"""Between a table and a weight matrix, whose row `i` is id `i`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from embedps._api.table import Table
from embedps._calls.failures import repeatable
from embedps._core.checks import whole_number
from embedps._core.errors import InvalidArgument
from embedps._export.rows import Rows
from embedps._transport import late_pushes

_PIECE_BYTES = 16 << 20


def load_weight(table: Table, weight: Tensor) -> None:
    """Put row `i` of `weight` under id `i`, with fresh optimizer state. Other ids keep their rows.

    Raises `CapacityExceeded`, and changes nothing, if the rows do not all fit.
    """
    values = torch.as_tensor(weight).detach().float().numpy(force=True)
    if values.shape[1:] != table.value_shape:
        raise InvalidArgument(
            f"load_weight into table {table.name!r}: expected rows of shape {table.value_shape}, "
            f"got a weight of shape {values.shape}"
        )
    table.update(Rows(np.arange(len(values)), values))


def read_weight(table: Table, num_embeddings: int | None = None) -> Tensor:
    """The rows of ids 0 to `num_embeddings - 1`, with zeros for absent ones. The table is left as it is.

    `num_embeddings` defaults to the table's `index_num`.
    """
    what = f"read_weight of table {table.name!r}"
    count = table.spec.index_num if num_embeddings is None else num_embeddings
    if count is None:
        raise InvalidArgument(f"{what}: it has no index_num, so give num_embeddings, or use table.export()")
    return repeatable(partial(_first_rows, table, whole_number(count, f"{what}: num_embeddings", 0)))


def _first_rows(table: Table, count: int) -> Tensor:
    weight = np.empty((count, *table.value_shape), np.float32)
    late_pushes.confirm(table._connection.cluster)
    step = _PIECE_BYTES // (8 + 4 * table.spec._width)
    for start in range(0, count, step):
        weight[start : start + step] = table.get(np.arange(start, min(start + step, count)), insert=False)
    return torch.from_numpy(weight)
