"""`ctr compact`: shrinks a model for scoring only."""

from pathlib import Path

from ctr._core.output import check_output
from ctr.cli.options import ModelPath, OutputModel


def compact(model_path: ModelPath, output: OutputModel) -> None:
    """Shrink a model for serving.

    The result scores almost the same, and cannot learn.

    Examples:
        ctr compact model.ctr -o small.ctr
    """
    from ctr.model import compaction, store

    check_output(output, [model_path])
    store.save(compaction.compact(store.load(model_path)), output)
    before, after = (Path(path).stat().st_size for path in (model_path, output))
    print(f"{model_path}: {before / 1e6:,.1f} MB\n{output}: {after / 1e6:,.1f} MB ({after / before:.1%})")
