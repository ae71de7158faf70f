"""Writes the surfaces of the release into tests/release/pinned: python -m tests.release.pin"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release.checkout import release_environment

PINNED = Path(__file__).with_name("pinned")
_WRITE = """
import pathlib, sys
from tests.release.comparison import to_text
from tests.release.surface import SURFACES

for name, describe in SURFACES.items():
    pathlib.Path(sys.argv[1], f"{name}.txt").write_text(to_text(describe()))
"""


def write_surfaces(environment, folder):
    subprocess.run([sys.executable, "-P", "-c", _WRITE, folder], env=environment, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        write_surfaces(release_environment(Path(cache)), PINNED)
