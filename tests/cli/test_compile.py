"""`ctr compile` leaves no kernel to be compiled later."""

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
