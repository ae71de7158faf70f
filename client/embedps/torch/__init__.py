"""PyTorch modules whose rows live in embedps tables, and the optimizer that trains them."""

import importlib.util as _util

if _util.find_spec("torch") is None:
    raise ModuleNotFoundError("embedps.torch needs PyTorch: pip install 'embedps[torch]'", name="torch")

from embedps.torch._combined import CombinedOptimizer
from embedps.torch._convert import convert
from embedps.torch._freeze import freeze
from embedps.torch._modules import Embedding, EmbeddingBag, EmbeddingCollection
from embedps.torch._optimizer import SparseOptimizer
from embedps.torch._request import Prefetched
from embedps.torch._saving import load, remove, save
from embedps.torch._weights import load_weight, read_weight

__all__ = [
    "CombinedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Prefetched",
    "SparseOptimizer",
    "convert",
    "freeze",
    "load",
    "load_weight",
    "read_weight",
    "remove",
    "save",
]
