"""The manual's examples run, its links lead somewhere, and what it names exists."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer.main

import embedps
from embedps_server import cli

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))
MANUAL = [ROOT / "README.md", *PAGES]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_readme_example_prints_what_its_comments_say(tmp_path):
    (example,) = python_blocks(ROOT / "README.md")
    printed = subprocess.run(
        [sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert printed.splitlines() == re.findall(r"print\(.*  # (.*)", example)


@pytest.mark.parametrize("client", ["auto"], indirect=True)
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, cluster, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMBEDPS_ADDRESS", cluster.address)
    names = {"__name__": "example", "client": client, "np": np, "embedps": embedps}
    for number, block in enumerate(python_blocks(page), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), names)


def prose(page):
    return re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [*MANUAL, ROOT / "benchmarks" / "README.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {path}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in listed] == []


def psctl_lines(page):
    """The words after each `psctl` in the page's code, fenced or inline."""
    text = page.read_text()
    fenced = "\n".join(FENCED.findall(text)).replace("\\\n", "").splitlines()
    inline = re.findall(r"`([^`]*)`", FENCED.sub("", text))
    lines = [line.partition("#")[0] for line in fenced] + inline
    return [rest.split() for line in lines for rest in re.findall(r"\bpsctl (.*)", line)]


def test_psctl_has_the_commands_and_flags_that_are_shown():
    psctl, unknown = typer.main.get_command(cli.app), []
    shown = [(page, words) for page in MANUAL for words in psctl_lines(page)]
    assert len(shown) > 100
    for page, words in shown:
        command, rest = psctl, list(words)
        while rest and rest[0] in getattr(command, "commands", {}):
            command = command.commands[rest.pop(0)]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        is_group = hasattr(command, "commands")
        if any(word.partition("=")[0] not in flags for word in rest if is_group or word.startswith("--")):
            unknown.append(f"{page.name}: psctl {' '.join(words)}")
    assert not unknown


def test_the_messages_that_the_operator_looks_up_are_in_the_code():
    files = [*(ROOT / "client").glob("embedps/**/*.py"), *(ROOT / "server").glob("embedps_server/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r'"([^"]+)"', prose(ROOT / "docs" / "on-call.md"))
    assert len(quoted) > 10
    assert [message for message in quoted if message not in texts] == []
