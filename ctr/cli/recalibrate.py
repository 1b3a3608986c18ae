"""`ctr recalibrate`: corrects a model's probabilities on fresh rows."""

import logging
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from ctr._core.output import check_output
from ctr.cli.evaluate import Unweighted, Weight
from ctr.cli.help import Section, option
from ctr.cli.inputs import input_paths, open_data
from ctr.cli.options import AsOf, DataPaths, Label, ModelPath, OutputModel, Threads, with_reading

if TYPE_CHECKING:
    from ctr.schema import ReadOptions


class Method(StrEnum):
    """The choices of --method."""

    PLATT = "platt"
    ISOTONIC = "isotonic"


@with_reading
def recalibrate(
    model_path: ModelPath,
    data: DataPaths,
    output: OutputModel,
    reading: "ReadOptions",
    method: Annotated[
        Method,
        option(
            "--method NAME",
            Section.MAIN,
            "platt fits a line in logits. isotonic fits any rising shape, and needs thousands of clicks.",
        ),
    ] = Method.PLATT,
    label: Label = None,
    weight: Weight = None,
    unweighted: Unweighted = False,
    assume_new: Annotated[
        bool, option("--assume-new", Section.MAIN, "Go on although the rows look like the training rows.")
    ] = False,
    as_of: AsOf = None,
    threads: Threads = None,
) -> None:
    """Correct a model's probabilities on fresh labelled rows.

    The order of the scores, and so the AUC, stays the same.

    Examples:
        ctr recalibrate model.ctr fresh.csv -o recalibrated.ctr
    """
    from ctr import evaluation
    from ctr.model import store

    source = open_data(data, reading, threads)
    check_output(output, input_paths(model_path, source))
    model = evaluation.recalibrate(
        store.load(model_path),
        source,
        method.value,
        label=label,
        weight=weight,
        unweighted=unweighted,
        assume_new=assume_new,
        as_of=as_of,
        threads=threads,
    )
    store.save(model, output)
    logging.getLogger("ctr").info(f"Wrote {output}. Judge it on other rows, with ctr evaluate --against.")
