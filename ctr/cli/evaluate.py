"""`ctr evaluate`."""

from typing import TYPE_CHECKING

from ctr.cli.options import AsJson, DataPaths, ModelPath, with_reading

if TYPE_CHECKING:
    from ctr.schema import ReadOptions


@with_reading
def evaluate(model_path: ModelPath, data: DataPaths, reading: "ReadOptions", as_json: AsJson = False) -> None:
    """Measure a model on labelled rows."""
    import numpy as np
    from rich.console import Console

    from ctr import evaluation
    from ctr.store import load

    model = load(model_path)
    chunks = [(r.labels, model.predict_rows(r), r.weights) for r in model.read(data, reading, labelled=True)]
    label, score, weight = map(np.concatenate, zip(*chunks, strict=True))
    result = evaluation.evaluate(label, score, weight=weight)
    if as_json:
        print(result.to_json())
    else:
        Console().print(evaluation.render_terminal(result))
