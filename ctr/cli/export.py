"""`ctr export`: writes a model's encoded features for other learners."""

import logging
import sys
from contextlib import nullcontext
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from ctr._core.output import atomic_write, check_output
from ctr._core.threads import default_threads
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import DataPaths, Label, ModelPath, OutputFile, Threads, file_or_stdout, with_reading
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.schema import ReadOptions

_SUFFIXES = {".ffm": "libffm", ".libffm": "libffm", ".svm": "libsvm", ".libsvm": "libsvm", ".vw": "vw"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")


class _Format(StrEnum):
    libffm = "libffm"
    libsvm = "libsvm"
    vw = "vw"


class _History(StrEnum):
    auto = "auto"
    frozen = "frozen"
    out_of_fold = "out-of-fold"


@with_reading
def export(
    model_path: ModelPath,
    data: DataPaths,
    reading: "ReadOptions",
    output: OutputFile = None,
    to: Annotated[
        _Format | None,
        option(
            "--to FORMAT",
            Section.MAIN,
            "libffm, libsvm or vw. Default: by the output's suffix, .ffm, .svm or .vw.",
        ),
    ] = None,
    label: Label = None,
    leaves: Annotated[
        bool, option("--leaves/--no-leaves", Section.MAIN, "Leave out the leaves of the model's trees.")
    ] = True,
    history: Annotated[
        _History,
        option(
            "--history HOW",
            Section.MAIN,
            "The target encodings behind the leaves: frozen for new rows, out-of-fold for training "
            "rows, or auto to find out which they are.",
        ),
    ] = _History.auto,
    threads: Threads = None,
) -> None:
    """Write features for libffm, libsvm or Vowpal Wabbit.

    These are the tokens that the model's own learners get, leaves included.

    Examples:
        ctr export model.ctr train.csv -o train.vw
    """
    from ctr.export import export
    from ctr.model.store import load

    output = file_or_stdout(output)
    suffix = output.suffix.lower() if output else ""
    if suffix in _COMPRESSED:
        raise SettingError(f"{output}: the export is plain text; to compress it, leave out -o and use a pipe")
    format: Any = to.value if to else _SUFFIXES.get(suffix)
    if not format:
        raise SettingError("give --to libffm, libsvm or vw for the output (--format describes the input)")
    source = open_data(data, reading, threads)
    if output:
        check_output(output, input_paths(model_path, source))
    model = load(model_path)
    threads = threads or default_threads()
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        done = export(
            model, source, file, format, label=label, leaves=leaves, history=history.value, threads=threads
        )
        file.flush()
    if done.labelled:
        labels = "with labels"
    elif format == "vw":
        labels = "without labels"
    else:
        labels = "without labels (0 stands in)"
    logging.getLogger("ctr").info(f"Wrote {done.rows:,} rows {labels}; indices run up to {done.indices:,}.")
