"""The distributions embedps and embedps-client both hold the package `embedps`, and pip lets either
overwrite the other's. The server runs on that package's private modules, so they must be its own.
"""

import base64
import hashlib
from collections.abc import Iterator
from pathlib import Path, PurePath


def refuse_replaced_client(client_file: str) -> None:
    site = Path(client_file).parents[1]
    if not any(site.glob("embedps_client-*.dist-info")):
        return
    # Versions do not tell two commits apart, so this compares the files.
    for file, algorithm, expected in _own_client_files():
        if _hash(site / file, algorithm) != expected:
            raise ImportError(
                f"embedps-client has replaced {file} with another version than this server's. Run "
                "`pip uninstall embedps embedps-client`, then install only embedps"
            )


def _own_client_files() -> Iterator[tuple[PurePath, str, str | None]]:
    # An editable install records no files, and what is in site-packages comes before it.
    checkout = Path(__file__).parents[2] / "client"
    if (checkout / "embedps").is_dir():
        for source in checkout.glob("embedps/**/*.py"):
            yield source.relative_to(checkout), "sha256", _hash(source, "sha256")
        return
    # Not at the top: it is slow to import, and every process of a cluster comes here.
    from importlib.metadata import distributions

    for whole in distributions(name="embedps"):
        for file in whole.files or ():
            if file.parts[0] == "embedps" and file.hash:
                yield file, file.hash.mode, file.hash.value


def _hash(path: Path, algorithm: str) -> str | None:
    """As a wheel's RECORD spells it."""
    try:
        digest = hashlib.new(algorithm, path.read_bytes()).digest()
    except FileNotFoundError:
        return None
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
