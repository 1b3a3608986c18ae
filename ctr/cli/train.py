"""`ctr train`."""

import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ctr._core import progress
from ctr._core.output import check_output
from ctr.cli.clusters import Address, Shards, optional_cluster
from ctr.cli.console import print_scores
from ctr.cli.help import Section, option
from ctr.cli.inputs import given_memory, input_paths, open_data
from ctr.cli.options import DataPaths, OutputModel, Threads, with_spec
from ctr.errors import CTRError, SettingError

if TYPE_CHECKING:
    from ctr.model.spec import Spec


@with_spec
def train(
    data: DataPaths,
    output: OutputModel,
    spec: "Spec",
    threads: Threads = None,
    valid: Annotated[
        list[str] | None,
        option(
            "--valid DATA",
            Section.VALIDATION,
            "Your own validation rows. They steer training, and are not learned.",
        ),
    ] = None,
    unlabelled: Annotated[
        list[str] | None,
        option(
            "--unlabelled DATA",
            Section.LEARNING,
            "The rows that will be scored. Their ids are counted, and no label is read.",
        ),
    ] = None,
    folds: Annotated[
        int | None,
        option(
            "--folds N", Section.VALIDATION, "Train this many fold models, and average them.", min=2, max=100
        ),
    ] = None,
    fold_by: Annotated[
        str | None,
        option(
            "--fold-by HOW",
            Section.VALIDATION,
            "label (stratified), time, or a column of groups. Default: label.",
        ),
    ] = None,
    oof: Annotated[
        Path | None, option("--oof FILE", Section.VALIDATION, "Write the out-of-fold predictions here.")
    ] = None,
    id: Annotated[
        str | None, option("--id COL", Section.VALIDATION, "A column to copy into the --oof file.")
    ] = None,
    address: Address = None,
    shards: Shards = None,
    as_json: Annotated[
        bool, option("--json", Section.MAIN, "Print the schema, the plan and the scores as JSON.")
    ] = False,
) -> None:
    """Train a model on a click log.

    It works out the columns' types, tunes each member, and stacks them.

    Examples:
        ctr train log.csv --label click -o model.ctr
        ctr train log.csv --label click --effort high --ignore id -o model.ctr
    """
    from ctr import training
    from ctr.cli.predictions import write_predictions
    from ctr.model import store
    from ctr.model.migration import schema_to_header

    if (fold_by or oof) and not folds:
        raise SettingError("--fold-by and --oof need --folds")
    if id and not oof:
        raise SettingError("--id names a column for the --oof file; to leave a column out, use --ignore")
    if shards and (folds or not address):
        raise SettingError("--shards needs --cluster, and no --folds: each fold is trained on one worker")
    if valid and folds:
        raise SettingError("--valid does not go with --folds, which validates on its own folds")
    source = open_data(data, spec.reading, threads, given_memory(spec))
    valid_source = open_data(valid, spec.reading, threads, given_memory(spec)) if valid else None
    to_count = open_data(unlabelled, spec.reading, threads, given_memory(spec)) if unlabelled else None
    for path in filter(None, (output, oof)):
        check_output(path, input_paths(source, valid_source, to_count, spec.origin))
    if oof and oof.resolve() == output.resolve():
        raise CTRError(f"{oof}: --oof and --output name the same file")
    if spec.settings.uses_matrix:
        _import_lightgbm_alone()
    with progress.job(), optional_cluster(address, threads) as cluster:
        if folds:
            result = training.train_folds(
                source,
                spec,
                folds=folds,
                by=fold_by or "label",
                id=id,
                unlabelled=to_count,
                threads=threads,
                cluster=cluster,
            )
            model = result.model
        elif cluster:
            from ctr.cluster import train as train_on

            model = train_on(cluster, source, spec, valid=valid_source, unlabelled=to_count, shards=shards)
        else:
            model = training.train(source, spec, valid=valid_source, unlabelled=to_count, threads=threads)
    store.save(model, output)
    if oof:
        write_predictions(oof, [*filter(None, [id]), "fold", "probability"], [result.columns()])
    if as_json:
        summary = asdict(model.summary)
        plan = summary.pop("plan")
        print(
            json.dumps({"schema": schema_to_header(model.schema), "plan": plan, "summary": summary}, indent=2)
        )
    else:
        print_scores(model.summary)
    logging.getLogger("ctr").info(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")


def _import_lightgbm_alone() -> None:
    """Keep LightGBM from importing scikit-learn and pandas, which takes ten times as long as its own import.

    Its interfaces to those two are then missing from this process, so the library itself must not do this.
    """
    from ctr.members.trees.growing import import_lightgbm

    hidden = {"sklearn", "pandas"} - sys.modules.keys()
    # Importing a name whose entry is None raises ImportError.
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import_lightgbm()
    finally:
        for name in hidden:
            del sys.modules[name]
