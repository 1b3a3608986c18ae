"""What each command imports, and where compiled kernels go. Every check needs a fresh process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ctr
from ctr.simulate import Simulation, write

PACKAGE = Path(ctr.__file__).parent
# Runs the command, then names every package that it has imported.
WATCHED = """
import atexit, sys
atexit.register(lambda: print(*{name.partition(".")[0] for name in sys.modules}))
from ctr.cli import main
main()
"""
ONE_KERNEL = """
import numpy as np
from ctr.cli.console import reporting
from ctr.dataset.rows import Items
with reporting():
    print(Items(np.array([0, 1, 3]), *[np.arange(3, dtype=np.uint32)] * 3).take(np.array([1])).key)
"""


def python(code, *arguments, cwd=PACKAGE.parent, env=None):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)


def imported(*arguments, code=WATCHED):
    done = python(code, *arguments)
    assert done.returncode == 0, done.stderr
    packages = set(done.stdout.splitlines()[-1].split())
    assert "ctr" in packages
    return packages


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("startup")
    write(Simulation(rows=1000), folder / "log.csv")
    ctr.save(ctr.train(folder / "log.csv", {"search": False}, label="click", threads=1), folder / "model.ctr")
    return folder / "model.ctr", folder / "log.csv"


@pytest.mark.parametrize(
    "arguments", ["--help", "--version", "train --help", "serve --help", "export --help"]
)
def test_help_imports_nothing_heavy(arguments):
    heavy = {"numpy", "numba", "pandas", "pyarrow", "scipy", "sklearn", "lightgbm", "fastapi", "matplotlib"}
    assert not imported(*arguments.split()) & heavy


def test_predict_imports_no_training_library(trained):
    assert not imported("predict", *trained) & {"sklearn", "lightgbm", "pandas", "pyarrow"}


def test_cached_kernels_load_without_the_compilers_libraries(trained):
    imported("predict", *trained)  # which compiles any kernel that is not in the cache yet
    whole_names = WATCHED.replace('name.partition(".")[0]', "name")
    assert "scipy.linalg" not in imported("predict", *trained, code=whole_names)


def test_train_imports_lightgbm_without_the_libraries_that_it_could_serve(trained, tmp_path):
    packages = imported("train", trained[1], "--label", "click", "--epochs", 1, "-o", tmp_path / "model.ctr")
    assert packages & {"lightgbm", "sklearn", "pandas"} == {"lightgbm"}


def test_serve_imports_no_training_library(trained):
    up_to_listening = "from ctr.serving import server; server._Supervisor.run = lambda *_: None" + WATCHED
    assert not imported("serve", trained[0], "--port", 0, code=up_to_listening) & {"sklearn", "lightgbm"}


def test_a_missing_extra_names_the_command_that_brings_it(trained):
    done = python("import sys; sys.modules['uvicorn'] = None" + WATCHED, "serve", trained[0], "--port", 0)
    assert done.returncode == 2
    assert 'pip install ".[serve]"' in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("writable", ["home", "tmp"])
def test_a_read_only_install_compiles_once_and_says_so(tmp_path, writable):
    shutil.copytree(PACKAGE, tmp_path / "ctr", ignore=shutil.ignore_patterns("__pycache__"))
    # Not even root can make a folder where a file stands.
    (tmp_path / "ctr/__pycache__").touch()
    (tmp_path / "home").mkdir() if writable == "home" else (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    env = {k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    env |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}

    first, second = (python(ONE_KERNEL, cwd=tmp_path, env=env) for _ in range(2))
    assert first.stdout == second.stdout == "[1 2]\n"
    assert "Compiling kernels" in first.stderr
    assert second.stderr == ""
    # Another command needs other kernels, and compiles them with no second note.
    for cached in tmp_path.rglob("*.nb[ci]"):
        cached.unlink()
    assert python(ONE_KERNEL, cwd=tmp_path, env=env).stderr == ""
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbc")} == {writable}
