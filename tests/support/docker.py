"""Running Docker and Compose."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def answer_to(*command):
    """What the command prints, or None if it is missing or fails."""
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout


def docker(*arguments, **options):
    return output_of("docker", *arguments, **options)
