"""The named arrays of a .npy, .npz, safetensors or torch file. None runs code, or is read unasked."""

import contextlib
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from embedps._core.errors import Error, InvalidArgument


class Array(NamedTuple):
    shape: tuple[int, ...]
    # As NumPy's: "f" for floats, "i" or "u" for integers, "U" or "S" for text.
    kind: str
    # Given a number of rows, yields the array that many at a time.
    pieces: Callable[[int], Iterator[NDArray[Any]]]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Each library has errors of its own for a file that is not what its name says."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InvalidArgument(f"cannot read {path} as a {path.suffix} file: {str(error)[:300]}") from error


def _slices(length: int, take: Callable[[slice], NDArray[Any]], step: int) -> Iterator[NDArray[Any]]:
    return (take(slice(start, min(start + step, length))) for start in range(0, length, step))


def of_npy(path: Path) -> dict[str, Array]:
    return {path.name: _streamed(path, lambda: path.open("rb"))}


def of_npz(path: Path) -> dict[str, Array]:
    @contextlib.contextmanager
    def member(name: str) -> Iterator[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(name) as file:
            yield file

    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name.removesuffix(".npy"): _streamed(path, partial(member, name)) for name in names}


def _streamed(path: Path, open_file: Callable[[], Any]) -> Array:
    def header(file: Any) -> Any:
        return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(
            file
        )

    with open_file() as file:
        shape, by_column, dtype = header(file)

    def pieces(step: int) -> Iterator[NDArray[Any]]:
        with open_file() as file:
            if by_column:
                # A row's values lie far apart.
                is_npy = path.suffix.lower() == ".npy"
                whole = np.load(path, mmap_mode="r") if is_npy else npy.read_array(file)
                yield from _slices(len(whole), whole.__getitem__, step)
                return
            header(file)
            for start in range(0, shape[0], step):
                size = min(step, shape[0] - start), *shape[1:]
                raw = file.read(wanted := dtype.itemsize * math.prod(size))
                if len(raw) < wanted:
                    raise InvalidArgument(f"{path} is cut short before row {start + size[0]:,}")
                yield np.frombuffer(raw, dtype).reshape(size)

    return Array(shape, dtype.kind, pieces)


def of_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import safe_open

    def pieces(name: str, length: int, needs_torch: bool, step: int) -> Iterator[NDArray[Any]]:
        if needs_torch:
            _torch(f"{path} holds {name!r} in a type that NumPy lacks")
        with safe_open(path, "pt" if needs_torch else "numpy") as file:
            rows = file.get_slice(name)
            yield from _slices(
                length, lambda piece: _plain(rows[piece]) if needs_torch else rows[piece], step
            )

    arrays = {}
    with safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118
            dtype, shape = file.get_slice(name).get_dtype(), tuple(file.get_slice(name).get_shape())
            kind = "f" if "F" in dtype else "b" if dtype == "BOOL" else dtype[0].lower()
            arrays[name] = Array(
                shape, kind, partial(pieces, name, (*shape, 0)[0], dtype.startswith(("BF", "F8")))
            )
    return arrays


def of_torch(path: Path) -> dict[str, Array]:
    torch = _torch(f"{path} is taken for a file of torch.save")
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, IndexError, KeyError):
        raise InvalidArgument(
            f"{path} is not a file of tensors alone in a format that this torch reads safely, and reading "
            "anything else could run code; save model.state_dict() by itself with torch.save's defaults, "
            "or word2vec's vectors as text"
        ) from None

    def find(name: str, value: Any) -> Iterator[tuple[str, Array]]:
        if isinstance(value, Mapping):
            for key, each in value.items():
                yield from find(f"{name}.{key}" if name else str(key), each)
        elif isinstance(value, list | tuple) and set(map(type, value)) in ({int}, {str}):
            listed = np.array(value)
            yield (
                name,
                Array(listed.shape, listed.dtype.kind, partial(_slices, len(listed), listed.__getitem__)),
            )
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            is_odd = value.is_complex() or value.is_quantized or value.dtype == torch.bool
            kind = "f" if value.is_floating_point() else "V" if is_odd else "i"
            pieces = partial(_slices, (*value.shape, 0)[0], lambda piece: _plain(value[piece]))
            yield name or path.name, Array(tuple(value.shape), kind, pieces)

    return dict(find("", saved))


def _plain(tensor: Any) -> NDArray[Any]:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()


def _torch(why: str) -> Any:
    try:
        import torch
    except ImportError:
        raise InvalidArgument(f"{why}, which takes PyTorch: pip install 'embedps[torch]'") from None
    return torch


READERS = {".npy": of_npy, ".npz": of_npz, ".safetensors": of_safetensors}
READERS |= dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), of_torch)
