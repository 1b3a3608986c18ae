"""`ctr train`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ctr._core.output import check_output
from ctr.cli.clusters import Address, Shards, joined
from ctr.cli.console import print_scores
from ctr.cli.options import DataPaths, Threads, with_spec
from ctr.errors import CTRError, SettingError

if TYPE_CHECKING:
    from ctr.model.spec import Spec


@with_spec
def train(
    data: DataPaths,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    spec: "Spec",
    threads: Threads = None,
    folds: Annotated[
        int | None, Option(min=2, max=100, help="Train this many fold models, and average them.")
    ] = None,
    fold_by: Annotated[
        str | None,
        Option(metavar="HOW", help="label (stratified; the default), time, or a column of groups."),
    ] = None,
    oof: Annotated[Path | None, Option(metavar="FILE", help="Write out-of-fold predictions here.")] = None,
    id: Annotated[str | None, Option(metavar="COL", help="A column to echo in the --oof file.")] = None,
    address: Address = None,
    shards: Shards = None,
) -> None:
    """Fit a model on a click log."""
    from ctr import training
    from ctr.cli.predictions import write_predictions
    from ctr.model import store
    from ctr.readers import open_source

    if (fold_by or oof) and not folds:
        raise SettingError("--fold-by and --oof need --folds")
    if id and not oof:
        raise SettingError("--id names a column for the --oof file; to leave a column out, use --ignore")
    if shards and (folds or not address):
        raise SettingError("--shards needs --cluster, and no --folds: each fold is trained on one worker")
    source = open_source(data, spec.reading)
    for path in filter(None, (output, oof)):
        check_output(path, [*source.paths, *filter(None, [spec.origin])])
    if oof and oof.resolve() == output.resolve():
        raise CTRError(f"{oof}: --oof and --output name the same file")
    with joined(address, threads) as cluster:
        if folds:
            result = training.train_folds(
                source, spec, folds=folds, by=fold_by or "label", id=id, threads=threads, cluster=cluster
            )
            model = result.model
        elif cluster:
            from ctr.cluster import train as train_on

            model = train_on(cluster, source, spec, shards=shards)
        else:
            model = training.train(source, spec, threads=threads)
    store.save(model, output)
    if oof:
        write_predictions(oof, [*filter(None, [id]), "fold", "probability"], [result.columns()])
    print_scores(model.summary)
    logging.getLogger("ctr").info(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB).")
