"""Our sparse text readers beside scikit-learn's libsvm loader and libffm's conversion."""

import ctypes
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import isolated, megabytes, scratch, table
from ctr.readers import open_source
from ctr.schema import Roles

ROWS, QUICK_ROWS, FIELDS = 200_000, 2_000, 39
# ffm::ffm_read_problem_to_disk(std::string, std::string), which pylibffm holds but does not wrap.
_CONVERT = "_ZN3ffm24ffm_read_problem_to_diskENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES5_"


class _CppString(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2))


def run(quick: bool) -> str:
    rows, lines = QUICK_ROWS if quick else ROWS, []
    peers = {
        "libsvm": ("scikit-learn's `load_svmlight_file`", _scikit_learn),
        "libffm": ("libffm's conversion to its binary file", _libffm),
        "vw": ("none", None),
    }
    for name, (peer, read) in peers.items():
        with scratch() as folder:
            small, large, text = folder / f"small.{name}", folder / f"large.{name}", _text(name, rows)
            small.write_text(text)
            with large.open("w") as file:
                file.writelines([text] * 10)
            _ours(small, rows)  # compiles the kernels
            ours, usage = isolated(_ours, small, rows)
            _, large_usage = isolated(_ours, large, 10 * rows)
            theirs = isolated(read, small)[0] if read else None
        against = (f"{rows / theirs:,.0f}", f"{theirs / ours:.1f}x") if theirs else ("", "")
        peaks = megabytes(usage.peak_memory), megabytes(large_usage.peak_memory)
        lines.append((name, peer, f"{rows / ours:,.0f}", *against, *peaks))
    header = "Format", "Peer", "Our rows/s", "Peer's rows/s", "Ratio", "Our peak memory", "At 10x the rows"
    caption = f"{rows:,} synthetic rows of {FIELDS} features, by CPU time on one thread."
    return f"{caption}\n\n{table(header, lines, text_columns=2)}"


def _text(name: str, rows: int) -> str:
    """Long-tailed indices, with fractional values in a third of the fields."""
    random = np.random.default_rng(0)
    index = random.zipf(1.2, (rows, FIELDS)) % 25_000 + np.arange(FIELDS) * 25_000
    value = np.where(np.arange(FIELDS) % 3, 1, random.random((rows, FIELDS)).round(4))
    feature = {"libsvm": "%d:%g", "libffm": "{}:%d:%g", "vw": "|f{} %d:%g"}[name]
    line = "%d " + " ".join(feature.format(field) for field in range(FIELDS)) + "\n"
    cells = np.column_stack([random.random(rows) < 0.25, np.stack([index, value], axis=2).reshape(rows, -1)])
    return "".join(line % tuple(row) for row in cells)


def _ours(path: Path, rows: int) -> float:
    source = open_source(path)
    schema = source.infer(Roles())
    started = time.process_time()
    read = sum(map(len, source.rows(schema, labelled=True)))
    assert read == rows
    return time.process_time() - started


def _scikit_learn(path: Path) -> float:
    from sklearn.datasets import load_svmlight_file

    started = time.process_time()
    load_svmlight_file(path)
    return time.process_time() - started


def _libffm(path: Path) -> float:
    from pylibffm import wrapper

    binary = path.with_suffix(".bin")
    names = [_CppString(bytes(file), len(bytes(file))) for file in (path, binary)]
    started = time.process_time()
    ctypes.CDLL(wrapper.__file__)[_CONVERT](*map(ctypes.byref, names))
    seconds = time.process_time() - started
    assert binary.stat().st_size > path.stat().st_size / 2
    return seconds
