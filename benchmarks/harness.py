"""What the benchmarks share: measured processes, scratch space, simulated inputs and tables."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from ctr.simulate import Simulation, write

Result = TypeVar("Result")

LAST_RELEASE = "0.2.0"
_LAST_RELEASE_COMMIT = "d287aa4"
ROOT = Path(__file__).parents[1]
# Linux starts a child's peak memory at its parent's, so commands are started from this small process.
_LAUNCHER = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[2:])
wall, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
with open(sys.argv[1], "w") as report:
    json.dump([wall, used.ru_utime + used.ru_stime, peak], report)
sys.exit(status)
"""
_CALLER = """
import pathlib, pickle, sys
path = pathlib.Path(sys.argv[1])
function, arguments = pickle.loads(path.read_bytes())
path.write_bytes(pickle.dumps(function(*arguments)))
"""


@dataclass(frozen=True)
class Usage:
    """What a whole process took, in seconds and bytes."""

    wall: float
    cpu: float
    peak_memory: int
    peak_disk: int
    """The most that the temporary folder's file system grew, which counts unlinked files too."""
    stdout: str


def measure(*command: object, env: Mapping[str, str] | None = None) -> Usage:
    """Run a command to its end, with a temporary folder of its own. It must succeed."""
    with scratch() as folder:
        report, words = folder / "usage.json", [str(word) for word in command]
        environment = {**os.environ, "TMPDIR": str(folder), **(env or {})}
        before = most = shutil.disk_usage(folder).used
        launch = [sys.executable, "-S", "-c", _LAUNCHER, str(report), *words]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            launch, stdout=pipe, stderr=pipe, text=True, env=environment, cwd=ROOT
        ) as child:
            while (output := _finished(child)) is None:
                most = max(most, shutil.disk_usage(folder).used)
        stdout, stderr = output
        if child.returncode:
            raise RuntimeError(f"{' '.join(words)} exited {child.returncode}:\n{(stdout + stderr)[-3000:]}")
        wall, cpu, peak_memory = json.loads(report.read_text())
    return Usage(wall, cpu, peak_memory, most - before, stdout)


def _finished(child: subprocess.Popen[str]) -> tuple[str, str] | None:
    try:
        return child.communicate(timeout=0.1)
    except subprocess.TimeoutExpired:
        return None


def in_turns(runs: int, *jobs: Callable[[], Usage]) -> list[Usage]:
    """Each job's median run by wall time. They take turns, so that a slow spell of the machine hits all."""
    rounds = [[job() for job in jobs] for _ in range(runs)]
    return [sorted(own, key=lambda used: used.wall)[runs // 2] for own in zip(*rounds, strict=True)]


def run_ctr(*arguments: object, env: Mapping[str, str] | None = None) -> Usage:
    """Run the `ctr` command."""
    return measure(sys.executable, "-m", "ctr", *arguments, env=env)


@cache
def _release_folder() -> Path:
    """A folder that holds the last release's package, taken from the repository's history."""
    folder = tempfile.mkdtemp(dir=_inputs().name)
    archive = subprocess.check_output(["git", "archive", _LAST_RELEASE_COMMIT, "ctr"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder)


def ours_and_released() -> list[dict[str, str]]:
    """The environments in which `ctr` is this code and the last release, whatever the working directory."""
    return [
        {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT)))}
        for folder in (ROOT, _release_folder())
    ]


def evaluate(model: Path, data: Path) -> dict[str, Any]:
    """What `ctr evaluate --json` prints."""
    return json.loads(run_ctr("evaluate", model, data, "--json").stdout)


@cache
def warm_up() -> None:
    """Compile the default stack's kernels, so that no timing includes it."""
    with scratch() as folder:
        for shape in ("ads", "criteo"):
            run_ctr(
                "train", simulated(Simulation(5_000, shape=shape)), "--label", "click", "-o", folder / "m"
            )


def isolated(
    function: Callable[..., Result],
    *arguments: object,
    env: Mapping[str, str] | None = None,
    python: str = sys.executable,
) -> tuple[Result, Usage]:
    """Call an importable function in a fresh process, whose threads and printing stay its own."""
    with scratch() as folder:
        call = folder / "call.pickle"
        call.write_bytes(pickle.dumps((function, arguments)))
        usage = measure(python, "-c", _CALLER, call, env=env)
        return pickle.loads(call.read_bytes()), usage


@contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder."""
    with tempfile.TemporaryDirectory(prefix="ctr-bench-") as folder:
        yield Path(folder)


@cache
def _inputs() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ctr-bench-inputs-")


@cache
def simulated(simulation: Simulation, suffix: str = ".csv") -> Path:
    """This log as a file, written once and removed when the run ends."""
    path = Path(tempfile.mkdtemp(dir=_inputs().name), f"log{suffix}")
    write(simulation, path)
    return path


def datasets() -> Path | None:
    """The folder of real data sets, if there is one; see data/README.md."""
    folder = os.environ.get("CTR_DATASETS")
    return Path(folder).resolve() if folder else None


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """A Markdown table. The columns after the first `text_columns` hold figures, and align right."""
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 1e7 else f"{size / 1e6:.1f} MB"
