import re
import subprocess
import sys
from pathlib import Path

import pytest

RECIPE = Path(__file__).parents[2] / "pipelines/streaming/run.py"


def test_the_served_model_improves_as_the_stream_learns(tmp_path):
    pytest.importorskip("uvicorn")
    done = subprocess.run([sys.executable, RECIPE, "--rows", "6000", "--out", tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    before, after = re.search(rb"([\d.]+) before, ([\d.]+) after", done.stdout).groups()
    assert float(after) < float(before)
