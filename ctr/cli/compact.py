"""`ctr compact`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ctr._core.output import check_output
from ctr.cli.options import ModelPath


def compact(
    model_path: ModelPath,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
) -> None:
    """Write a much smaller model that scores almost alike, and cannot learn."""
    from ctr.model import compaction, store

    check_output(output, [model_path])
    store.save(compaction.compact(store.load(model_path)), output)
    before, after = (Path(path).stat().st_size for path in (model_path, output))
    print(f"{model_path}: {before / 1e6:,.1f} MB\n{output}: {after / 1e6:,.1f} MB ({after / before:.1%})")
