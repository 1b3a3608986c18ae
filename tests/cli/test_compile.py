"""`ctr compile` leaves no kernel to be compiled later, and the order of compiling changes no result."""

import os
import subprocess
import sys

# This runs in a fresh process, where no other test has called a kernel. It prints each kernel that is missed.
_UNCOMPILED = """
import importlib, pathlib, re, sys
import ctr
from ctr.cli.compile import compile

compile()
root = pathlib.Path(ctr.__file__).parent
for path in root.rglob("*.py"):
    text = path.read_text()
    for name in re.findall(r"@(?:fast_)?kernel\\ndef (\\w+)", text):
        module = importlib.import_module(".".join(("ctr", *path.relative_to(root).with_suffix("").parts)))
        # One that only other kernels call is built into them, and is not loaded from the cache by itself.
        bodies = re.findall(r"@(?:fast_kernel|kernel|inline)\\ndef .*\\n((?:[ )].*\\n|\\n)*)", text)
        if not getattr(module, name).signatures and not any(name + "(" in body for body in bodies):
            print("missed", module.__name__, name)
"""


def test_compile_builds_every_kernel():
    printed = subprocess.run(
        [sys.executable, "-c", _UNCOMPILED], capture_output=True, text=True, check=True
    ).stdout
    assert printed.startswith("The kernels are in")
    assert "missed" not in printed, printed


FTRL_CHECKSUM = """
import zlib
import numpy as np
from ctr.dataset.rows import FIELD, NUMBER, OFFSET, SLOT, Batch
from ctr.members import Layout
from ctr.members.ftrl import FTRL

random = np.random.default_rng(0)
slots, values = random.integers(500, size=20_000, dtype=SLOT), random.random(20_000, NUMBER)
labels = (random.random(1000) < 0.3).astype(NUMBER)
batch = Batch(20 * np.arange(1001, dtype=OFFSET), np.zeros(20_000, FIELD), slots, values, labels)
print(zlib.crc32(FTRL(FTRL.defaults, Layout(500)).learn(batch)))
"""


def test_learning_does_not_depend_on_what_was_compiled_before(tmp_path):
    exact_square = "import numba, numpy; numba.njit(lambda x: x**2, error_model='numpy')(numpy.float32(2))"
    checksums = [
        subprocess.check_output(
            [sys.executable, "-c", before + FTRL_CHECKSUM],
            env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache)},
        )
        for cache, before in (("alone", ""), ("after", exact_square))
    ]
    assert checksums[0] == checksums[1]
