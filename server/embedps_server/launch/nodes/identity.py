"""What a node is known by, at whatever address it returns."""

import contextlib
import secrets
from pathlib import Path

from embedps._core.files import drafted

_FILE = "identity"


def identity_of(data_dir: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        if identity := Path(data_dir, _FILE).read_text(errors="replace").strip():
            return identity
    return new_identity(data_dir)


def new_identity(data_dir: str) -> str:
    identity = secrets.token_hex(8)
    # On a full disk the node is new at each start, and the head knows it by its address and its folders.
    with contextlib.suppress(OSError), drafted(Path(data_dir, _FILE)) as draft:
        draft.write_text(identity + "\n")
    return identity
