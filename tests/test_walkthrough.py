"""Runs the commands of docs/walkthrough.md, and compares what they print with what the page shows."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/walkthrough.md"


def outline(text):
    """Figures and a model's version may differ from one processor to another."""
    return re.sub(r"\s+", " ", re.sub(r"\d+\.\d+|\b[0-9a-f]{12}\b", "#", text)).strip()


def test_the_walkthrough_runs_as_shown(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        page = PAGE.read_text().replace("8000", str(free.getsockname()[1]))
    printed, checked = "", 0
    for kind, block in re.findall(r"```(sh|text)\n(.*?)```", page, re.DOTALL):
        if kind == "text":
            for line in block.splitlines():
                assert outline(line) in outline(printed), printed
            checked += 1
            continue
        done = subprocess.run(
            ["bash", "-ec", re.sub(r"^ctr ", f"'{sys.executable}' -m ctr ", block, flags=re.MULTILINE)],
            cwd=tmp_path,
            env=os.environ | {"no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr
        printed = done.stderr + done.stdout
    assert checked == 5
    assert 'id="categories"' in (tmp_path / "model.html").read_text()
    assert (tmp_path / "why.csv").read_text().startswith("id,probability,base,timestamp,")
