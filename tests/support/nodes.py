"""Running psctl and watching the processes of a node."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

PSCTL = str(Path(sys.executable).with_name("psctl"))


def clean_environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("EMBEDPS_", "RAY_"))}
    return {**kept, **variables}


def psctl(*arguments, env=None, expect=0, answer=""):
    command = [PSCTL, *map(str, arguments)]
    done = subprocess.run(
        command, env=env or clean_environment(), input=answer, capture_output=True, text=True
    )
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def living(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def can_unshare(*flags):
    try:
        return subprocess.run(["unshare", *flags, "ip", "link"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False
