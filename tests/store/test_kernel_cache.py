"""The cache of compiled kernels, as one new process after another meets it."""

import os
import subprocess
import sys

import numpy as np
import pytest

from embedps import hash_ids
from embedps._core.jit import kernel
from tests.support.nodes import can_unshare

SOURCES = {
    "constants.py": "import numpy as np\nSTEP = 1\nTABLE = np.array([0, 0])\nOTHER = 5\n",
    "helpers.py": """
from numba import types
from numba.extending import intrinsic
from constants import STEP, TABLE
from embedps._core.jit import inline, inline_by_width

@intrinsic
def native(_context):
    def generate(context, builder, signature, arguments):
        return context.get_constant(types.int64, 100)
    return types.int64(), generate

@inline
def inner(x, extra=0):
    return x + STEP + TABLE[1] + extra + native()

@inline_by_width
def loop(width, x):
    return inner(x) + width - 8

@inline
def outer(x):
    return loop(8, x) * 1
""",
    "kernels.py": """
import numpy as np
from helpers import outer
from embedps._core.jit import kernel

@kernel(np.int64)
def answer(x):
    return outer(x)

print(answer(10), "read" if answer.stats.cache_hits else "compiled")
""",
}
COMPILED, READ = "111 compiled", "111 read"
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="giving a file to another user takes root")


class Project:
    def __init__(self, root):
        self.root, self.sources = root, root / "sources"
        self.cache = self.sources / "__pycache__"
        self.sources.mkdir()
        for name, text in SOURCES.items():
            (self.sources / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.sources / name).read_text()
        assert old in text
        (self.sources / name).write_text(text.replace(old, new))

    def run(self, *prefix, script="kernels.py", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= {"XDG_CACHE_HOME": str(self.root / "home"), "TMPDIR": str(self.root / "tmp")}
        command = [*prefix, sys.executable, "-B", self.sources / script]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    def files(self):
        return sorted(self.root.rglob("*.kernel"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def read_only(*folders):
    """A prefix for a command that sees these folders, or else every file system, as read-only."""
    if not can_unshare("--mount"):
        pytest.skip("cannot make a mount namespace: that takes root and unshare")
    binds = "".join(f"mount --bind {folder} {folder}; " for folder in folders)
    targets = " ".join(map(str, folders)) or "$(findmnt -rno TARGET)"
    script = f'{binds}for each in {targets}; do mount -o remount,bind,ro $each 2>/dev/null; done; exec "$@"'
    return "unshare", "--mount", "sh", "-c", script, "sh"


@pytest.mark.slow
def test_a_kernel_follows_each_change_to_what_it_is_made_of_and_no_other(project):
    assert project.run() == COMPILED
    project.edit("constants.py", "OTHER = 5", "OTHER = 6")
    project.edit("helpers.py", "@intrinsic", "def unrelated():\n    pass\n\n@intrinsic")
    assert project.run() == READ
    for name, old, new, answer in [
        ("constants.py", "STEP = 1", "STEP = 2", 112),
        ("constants.py", "[0, 0]", "[0, 1]", 113),
        ("helpers.py", "extra=0", "extra=1", 114),
        ("helpers.py", "100)", "101)", 115),
        ("helpers.py", "x + STEP", "x - STEP", 111),
        ("helpers.py", "width - 8", "width - 7", 112),
        ("kernels.py", "np.int64", "np.float64", 112.0),
    ]:
        project.edit(name, old, new)
        assert project.run() == f"{answer} compiled"


def through_a_module(x):
    return x + os.O_RDWR


def adding(step):
    return lambda x: x + step


def test_what_the_key_could_not_follow_is_refused():
    with pytest.raises(TypeError, match=r"would not notice a change to .*\.os, a module"):
        kernel(np.int64)(through_a_module)


def test_kernels_that_could_share_a_symbol_are_refused():
    with pytest.raises(TypeError, match="would confuse adding"):
        kernel(np.int64)(adding(1))


@pytest.mark.slow
def test_a_read_only_cache_is_read_and_another_processor_gets_its_own(project):
    assert project.run() == COMPILED
    frozen = read_only(project.sources)
    assert project.run(*frozen) == READ
    homeless = {"XDG_CACHE_HOME": str(project.sources / "home"), "NUMBA_CPU_NAME": "generic"}
    assert [project.run(*frozen, **homeless) for _ in range(2)] == [COMPILED, READ]
    scratch = project.root / "tmp" / f"embedps-kernels-{os.geteuid()}"
    assert [file.parent for file in project.files()] == [project.cache, scratch]


def test_the_client_works_where_nothing_is_writable(project):
    (project.sources / "use.py").write_text(
        "import os, embedps\n"
        "assert not any(os.access(each, os.W_OK) for each in ('/tmp', '/dev/shm', os.environ['TMPDIR']))\n"
        "print(embedps.hash_ids([1, 2]).tolist())"
    )
    printed = project.run(*read_only(), script="use.py", NUMBA_CACHE_DIR=str(project.root / "empty"))
    assert printed == str(hash_ids([1, 2]).tolist())


def test_numbas_setting_chooses_the_folder_and_a_damaged_file_is_replaced(project):
    chosen = {"NUMBA_CACHE_DIR": str(project.root / "chosen")}
    assert project.run(**chosen) == COMPILED
    [file] = project.files()
    assert file.parent == project.root / "chosen" / "embedps"
    file.write_bytes(file.read_bytes()[:-100])
    assert [project.run(**chosen) for _ in range(2)] == [COMPILED, READ]


@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda file: file.chmod(0o664), id="the group can write the file"),
        pytest.param(lambda file: file.parent.chmod(0o1757), id="anyone can write the folder"),
        pytest.param(lambda file: os.chown(file, NOBODY, -1), id="another's file", marks=needs_root),
        pytest.param(lambda file: os.chown(file.parent, NOBODY, -1), id="another's folder", marks=needs_root),
    ],
)
def test_what_another_user_can_write_is_not_loaded(project, expose):
    assert project.run() == COMPILED
    expose(*project.files())
    assert project.run() == COMPILED
