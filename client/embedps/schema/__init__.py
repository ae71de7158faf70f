"""Records: trees of fields whose leaves hold NumPy arrays ("blobs"). Without blobs, a record is a type.

    batch = Struct(("user", Scalar(np.int64, [7, 8, 9])), ("history", id_list([4, 5, 6], [2, 0, 1])))
    batch.field_names()  # ["user", "history:lengths", "history:values"]

A record nests at most `MAX_DEPTH` levels and has at most `MAX_FIELDS` leaves.
"""

from embedps.schema._arrow import from_arrow, to_arrow
from embedps.schema._build import (
    IdList,
    IdScoreList,
    from_blob_list,
    from_column_list,
    id_list,
    id_score_list,
)
from embedps.schema._field import MAX_DEPTH, MAX_FIELDS, Field, Metadata, Scalar
from embedps.schema._list import List, ListWithEvicted, Map
from embedps.schema._struct import RawTuple, Struct, Tuple

__all__ = [
    "MAX_DEPTH",
    "MAX_FIELDS",
    "Field",
    "IdList",
    "IdScoreList",
    "List",
    "ListWithEvicted",
    "Map",
    "Metadata",
    "RawTuple",
    "Scalar",
    "Struct",
    "Tuple",
    "from_arrow",
    "from_blob_list",
    "from_column_list",
    "id_list",
    "id_score_list",
    "to_arrow",
]
