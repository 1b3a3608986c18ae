"""The `ctr tune` command, which searches for settings and writes the best as a spec."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ctr._core import progress
from ctr._core.output import atomic_write, check_output
from ctr.cli.clusters import Address, optional_cluster
from ctr.cli.help import Section, option
from ctr.cli.inputs import given_memory, input_paths, open_data
from ctr.cli.options import DataPaths, Threads, with_spec
from ctr.errors import SettingError

if TYPE_CHECKING:
    from ctr.model.spec import Spec

_DEFAULT_TRIALS = 30


@with_spec
def tune(
    data: DataPaths,
    output: Annotated[Path, option("-o --output FILE", Section.MAIN, "The TOML spec to write.")],
    spec: "Spec",
    trials: Annotated[
        int | None,
        option(
            "--trials N",
            Section.MAIN,
            f"Trials in all, counting earlier runs. Default: {_DEFAULT_TRIALS}.",
            min=1,
        ),
    ] = None,
    timeout: Annotated[
        str | None, option("--timeout DURATION", Section.MAIN, "Start no trial after this long, such as 10m.")
    ] = None,
    study: Annotated[
        Path | None,
        option(
            "--study FILE",
            Section.MAIN,
            "Where trials are kept, so that the same command resumes. Default: beside the output.",
        ),
    ] = None,
    threads: Threads = None,
    address: Address = None,
) -> None:
    """Search widely for settings, and write them as a spec.

    It needs the tune extra. Give the result to ctr train --spec.

    Examples:
        ctr tune log.csv --label click --trials 50 -o best.toml
    """
    from ctr.training.tune import METRIC_NAMES
    from ctr.training.tune import tune as search

    source = open_data(data, spec.reading, threads, given_memory(spec))
    study = study or output.with_name(f"{output.name}.study")
    if study.resolve() == output.resolve():
        raise SettingError(f"{study}: --study and --output name the same file")
    for path in (output, study):
        check_output(path, input_paths(source, spec.origin))
    if not trials and not timeout:
        trials = _DEFAULT_TRIALS
    with progress.job(), optional_cluster(address, threads) as cluster:
        best = search(
            source, spec, trials=trials, timeout=timeout, study=study,
            jobs=cluster.threads if cluster else 1, threads=threads, cluster=cluster,
        )  # fmt: skip
    with atomic_write(output) as file:
        file.write(best.spec.to_toml(only_given=True).encode())
    score = best.auc if spec.metric == "auc" else best.log_loss
    default_score = best.default_auc if spec.metric == "auc" else best.default_log_loss
    print(f"Held-out {METRIC_NAMES[spec.metric]}, best of {best.trials} trials: {score or math.nan:.5f}")
    print(f"With the defaults: {default_score or math.nan:.5f}")
