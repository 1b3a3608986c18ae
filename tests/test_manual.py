"""The manual is true: its task pages run as shown, its links lead somewhere, and its reference is current."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pipelines.running import PATH

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "data/README.md", ROOT / "pipelines/README.md"]


def outline(text):
    """Figures and a model's version may differ from one processor to another."""
    return re.sub(r"\s+", " ", re.sub(r"\d+\.\d+|\d+(?=%)|\b[0-9a-f]{12}\b", "#", text)).strip()


@pytest.mark.parametrize("name", ["walkthrough", "competitions", "feed", "conversions", "launch"])
def test_a_task_page_runs_as_shown(name, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        page = re.sub(r"\b8000\b", str(free.getsockname()[1]), (ROOT / f"docs/{name}.md").read_text())
    blocks = re.findall(r"```(sh|python|text)\n(.*?)```", page, re.DOTALL)
    assert "text" in dict(blocks)
    printed = ""
    for kind, block in blocks:
        if kind == "text":
            for line in block.splitlines():
                assert outline(line) in outline(printed), printed
            continue
        done = subprocess.run(
            ["bash", "-ec", block] if kind == "sh" else [sys.executable, "-c", block],
            cwd=tmp_path,
            env=os.environ | {"no_proxy": "127.0.0.1", "PATH": PATH},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        printed = done.stderr + done.stdout


def test_the_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)), names
    )
    assert names["result"].auc > 0.55


def test_the_reference_is_current():
    made = runpy.run_path(ROOT / "docs/make_reference.py")["page"]()
    assert (ROOT / "docs/reference.md").read_text() == made, "run make reference"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
