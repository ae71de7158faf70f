"""PyTorch modules whose rows live in embedps tables, and the optimizer that trains them."""

import importlib.util as _util

if _util.find_spec("torch") is None:
    raise ModuleNotFoundError("embedps.torch needs PyTorch: pip install 'embedps[torch]'", name="torch")

from embedps.torch._modules import Embedding, EmbeddingBag, EmbeddingCollection
from embedps.torch._optimizer import SparseOptimizer
from embedps.torch._request import Prefetched
from embedps.torch._weights import load_weight, read_weight

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Prefetched",
    "SparseOptimizer",
    "load_weight",
    "read_weight",
]
