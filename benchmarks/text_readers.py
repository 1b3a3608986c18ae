"""Our CSV tokeniser beside pyarrow's reader, and our time parser beside pyarrow's and `strptime`."""

import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.harness import isolated, measure, simulated, table
from ctr.readers import open_source
from ctr.readers.values.cells import Cells
from ctr.readers.values.times import read_times
from ctr.schema import Roles
from ctr.simulate import Simulation

ROWS, QUICK_ROWS, REPEATS = 300_000, 2_000, 3
LAYOUTS = ("%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M %p")
_STRPTIME_ROWS, _CALLS = 20_000, 1000
_IMPORT = """
import time, numba
started = time.process_time()
import pyarrow.compute
print(time.process_time() - started)
"""


def run(quick: bool) -> str:
    rows = QUICK_ROWS if quick else ROWS
    return f"{_csv_table(rows)}\n\n{_time_table(rows)}"


def _csv_table(rows: int) -> str:
    lines = []
    for shape in ("criteo", "ads"):
        seconds, _ = isolated(_read_csv, simulated(Simulation(rows, shape=shape)), rows)
        for job, (ours, theirs) in seconds.items():
            lines.append(
                (shape, job, f"{rows / ours:,.0f}", f"{rows / theirs:,.0f}", f"{theirs / ours:.1f}x")
            )
    caption = (
        f"{rows:,} synthetic rows of CSV, block by block, by CPU time on one thread; the best of {REPEATS}. "
        "To split, we find where each cell is, and pyarrow copies each into a column of unchecked text. "
        "To convert, we give rows of numbers, times, list items and hashed categories; pyarrow is told the "
        "types, and gives columns of numbers and times, with categories and lists left as text."
    )
    return f"{caption}\n\n{table(('Log', 'Job', 'Our rows/s', 'pyarrow rows/s', 'Ratio'), lines, 2)}"


def _read_csv(path: Path, rows: int) -> dict[str, tuple[float, float]]:
    """Our seconds and pyarrow's, for each job."""
    pa.set_cpu_count(1)
    pa.set_io_thread_count(1)
    source = open_source(path)
    schema, (part,) = source.infer(Roles(label="click")), source.parts
    one_thread = csv.ReadOptions(use_threads=False)
    as_text = dict.fromkeys(source.columns, pa.string())
    inferred = csv.read_csv(path, one_thread).schema
    typed = {
        name: inferred.field(name).type for name in (*schema.names("number", "integer", "time"), "click")
    }
    used = [name for name in source.columns if name not in schema.names("ignore")]

    def split() -> int:
        return sum(len(piece.parse().table) for piece in part.pieces(part.header(schema)))

    def convert() -> int:
        return sum(map(len, source.rows(schema, labelled=True)))

    def arrow(types: dict[str, pa.DataType], columns: list[str]) -> int:
        options = csv.ConvertOptions(column_types=types, include_columns=columns, check_utf8=False)
        return sum(map(len, csv.open_csv(path, one_thread, convert_options=options)))

    jobs = {
        "split": (split, partial(arrow, as_text, list(as_text))),
        "convert": (convert, partial(arrow, as_text | typed, used)),
    }
    assert all(read() == rows for pair in jobs.values() for read in pair)
    return {job: (_best(ours), _best(theirs)) for job, (ours, theirs) in jobs.items()}


def _time_table(rows: int) -> str:
    start, lines = datetime(2024, 1, 1), []
    for layout in LAYOUTS:
        texts = [(start + timedelta(seconds=97 * row)).strftime(layout) for row in range(rows)]
        parsers = {"Ours": _our_times, "pyarrow": _arrow_times, "strptime": _python_times}
        expected = _python_times(texts[:_STRPTIME_ROWS], layout)()
        for name, prepare in parsers.items():
            column = texts[:_STRPTIME_ROWS] if name == "strptime" else texts
            parse = prepare(column, layout)
            assert np.array_equal(parse()[:_STRPTIME_ROWS], expected)
            one = _best(
                lambda prepare=prepare, text=texts[:1], layout=layout: prepare(text, layout)(), _CALLS
            )
            lines.append(
                (f"`{texts[-1]}`", name, f"{_best(parse) / len(column) * 1e9:,.0f}", f"{one * 1e6:.1f}")
            )
    importing = min(float(measure(sys.executable, "-c", _IMPORT).stdout) for _ in range(REPEATS))
    caption = (
        "From text to epoch seconds, by CPU time. A column starts in each parser's own form, and one row as "
        "a Python string. The peers are told the spelling; ours works it out for each cell. "
        f"Importing pyarrow takes {importing:.2f} s, which `ctr predict` on a CSV file does not pay."
    )
    header = "Spelling", "Parser", "ns a row, in a column", "µs for one row"
    return f"{caption}\n\n{table(header, lines, 2)}"


def _our_times(texts: list[str], layout: str) -> Callable[[], np.ndarray]:
    cells, order = Cells.of(texts), "mdy" if layout.startswith("%m") else "dmy"
    return lambda: read_times(cells).seconds(order)


def _arrow_times(texts: list[str], layout: str) -> Callable[[], np.ndarray]:
    array = pa.array(texts, pa.string())
    if layout.startswith("%Y"):  # ISO 8601 has a quicker parser of its own.
        return lambda: array.cast(pa.timestamp("s")).to_numpy().astype(np.float64)
    return lambda: pc.strptime(array, layout, "s").to_numpy().astype(np.float64)


def _python_times(texts: list[str], layout: str) -> Callable[[], np.ndarray]:
    return lambda: np.array(
        [datetime.strptime(text, layout).replace(tzinfo=UTC).timestamp() for text in texts]
    )


def _best(work: Callable[[], object], calls: int = 1) -> float:
    """The least CPU seconds for a call."""
    seconds = []
    for _ in range(REPEATS):
        started = time.process_time()
        for _ in range(calls):
            work()
        seconds.append(time.process_time() - started)
    return min(seconds) / calls
