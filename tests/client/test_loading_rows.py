"""`Rows.load`: its memory, and other programs' types."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedps import InvalidArgument, Rows

ARROWS_PEAK = """
import sys, pyarrow, embedps
rows = embedps.Rows.load(sys.argv[1])
print(pyarrow.default_memory_pool().max_memory(), rows.values[-1, -1])
"""


@pytest.mark.parametrize("writer", ["embedps", "one row group"])
def test_wide_rows_pass_through_little_memory(writer, tmp_path):
    count, width, file = 4096, 4096, tmp_path / "rows.parquet"
    values = np.arange(count * width, dtype=np.float32)
    if writer == "embedps":
        Rows(np.arange(count), values.reshape(count, width)).save(file)
    else:
        lists = pa.ListArray.from_arrays(np.arange(count + 1) * width, values)
        pq.write_table(pa.table({"id": np.arange(count), "embedding": lists}), file, compression="none")
    peak, last = subprocess.check_output([sys.executable, "-c", ARROWS_PEAK, file], text=True).split()
    assert np.float32(last) == values[-1]
    assert int(peak) < values.nbytes / 2


def test_decimal_ids_and_tensors_are_read_and_overflow_is_refused(tmp_path):
    def load(embeddings):
        ids = pa.array([7, 2**64 - 1], pa.decimal128(20, 0))
        pq.write_table(pa.table({"id": ids, "embedding": embeddings}), tmp_path / "f")
        return Rows.load(tmp_path / "f")

    values = np.arange(12.0).reshape(2, 2, 3).transpose(0, 2, 1)
    rows = load(pa.FixedShapeTensorArray.from_numpy_ndarray(values))
    assert (rows.ids.tolist(), rows.values.tolist()) == ([7, -1], values.tolist())
    with pytest.raises(InvalidArgument, match=r"row 1 .* got 1e\+39"):
        load([[1.0], [1e39]])
