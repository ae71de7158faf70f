"""The release's own code, from git."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = "c64bf54"


def in_history():
    command = ["git", "-C", ROOT, "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(command, capture_output=True).returncode == 0


def release_environment(cache):
    """The environment of a Python that imports the release, which is unpacked into `cache` once."""
    folder = cache / RELEASE
    if not folder.exists():
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "client", "server"])
        unfinished = tempfile.mkdtemp(dir=cache)
        subprocess.run(["tar", "-x", "-C", unfinished], input=archive, check=True)
        os.rename(unfinished, folder)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (folder / "client", folder / "server", ROOT)))
    }
