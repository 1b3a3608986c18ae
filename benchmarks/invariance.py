"""How far a real log's test loss moves when it is renamed, sorted or rescaled."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import datasets, evaluate, run_ctr, scratch, table
from benchmarks.regressions import LOGS, ClickLog
from ctr.readers import open_source
from ctr.schema import Roles, Schema

_NAMES_FOR_IDS = ("session", "request", "price", "timestamp", "row_number", "title")
_NAMES_FOR_NUMBERS = ("user_id", "zip", "date", "request_id", "version")
_NAMES_FOR_TIMES = ("signup_date", "event_time")


@dataclass(frozen=True)
class _Log:
    """A log's two files as text, and the schema that is inferred from them as they are."""

    train: pd.DataFrame
    test: pd.DataFrame
    schema: Schema

    @property
    def renamable(self) -> list[str]:
        """The features, less any time in bare digits, which needs its name."""
        times = self.schema.names("time")
        return [
            name
            for name in self.schema.feature_names
            if not (name in times and self.train[name][0].isdigit())
        ]


_Files = tuple[pd.DataFrame, pd.DataFrame]


def _renamed(log: _Log, names: dict[str, str]) -> _Files:
    return log.train.rename(columns=names), log.test.rename(columns=names)


def _random_names(log: _Log) -> _Files:
    numbers = np.random.default_rng(0).permutation(len(log.renamable))
    return _renamed(log, {name: f"f{number}" for name, number in zip(log.renamable, numbers, strict=True)})


def _misleading_names(log: _Log) -> _Files:
    """Ids are named as sessions or amounts, numbers as ids, and the event's time as a signup."""
    for_numbers = cycle(_NAMES_FOR_NUMBERS)
    words = {"number": for_numbers, "integer": for_numbers, "time": cycle(_NAMES_FOR_TIMES)}
    for_ids = cycle(_NAMES_FOR_IDS)
    kinds = {column.name: column.kind for column in log.schema.columns}
    return _renamed(
        log, {name: f"{next(words.get(kinds[name], for_ids))}{n}" for n, name in enumerate(log.renamable)}
    )


def _sorted(log: _Log, columns: int) -> _Files:
    """Sort by the column with the most ids; or by the column of middling many, and then by that."""
    ids = sorted(log.schema.names("category", "integer"), key=lambda name: log.train[name].nunique())
    return log.train.sort_values([ids[len(ids) // 2], ids[-1]][-columns:], kind="stable"), log.test


def _rescaled(log: _Log) -> _Files:
    """Divide the first number by 100, and multiply all the others by a million."""
    names = log.schema.names("number") + log.schema.names("integer")

    def scaled(frame: pd.DataFrame) -> pd.DataFrame:
        frame = frame.copy()
        for name in names:
            factor = Decimal("0.01") if name in log.schema.names("number")[:1] else 10**6
            texts = {
                text: text and f"{(Decimal(text) * factor).normalize():f}" for text in frame[name].unique()
            }
            frame[name] = frame[name].map(texts)
        return frame

    return scaled(log.train), scaled(log.test)


CHANGES: dict[str, Callable[[_Log], _Files]] = {
    "Random names": _random_names,
    "Misleading names": _misleading_names,
    "Sorted by one": partial(_sorted, columns=1),
    "Sorted by two": partial(_sorted, columns=2),
    "Rescaled": _rescaled,
}


def run(quick: bool) -> str:
    """Return the table."""
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    logs = [log for log in LOGS if not log.files and log.path(root, "train").exists()]
    if quick:
        logs = [min(logs, key=lambda log: log.path(root, "train").stat().st_size)]
    return "The change in test log loss, with default settings.\n\n" + table(
        ("Data", "As it is", "Another seed", *CHANGES), [_row(log, root) for log in logs]
    )


def _row(click_log: ClickLog, root: Path) -> list[str]:
    options = click_log.options.split()
    label, *ignored = options[1::2]
    paths = [click_log.path(root, part) for part in ("train", "test")]
    train, test = (pd.read_csv(path, dtype=str, keep_default_na=False) for path in paths)
    log = _Log(train, test, open_source(paths[0]).infer(Roles(label=label, ignore=tuple(ignored))))

    def loss(files: _Files, seed: int = 0) -> float:
        with scratch() as folder:
            for frame, name in zip(files, ("train.csv", "test.csv"), strict=True):
                frame.to_csv(folder / name, index=False)
            run_ctr(
                "train", folder / "train.csv", *options, "--set", f"seed={seed}", "-o", folder / "model.ctr"
            )
            return evaluate(folder / "model.ctr", folder / "test.csv")["log_loss"]

    usual = loss((train, test))
    others = [loss((train, test), seed=1), *(loss(change(log)) for change in CHANGES.values())]
    return [click_log.name, f"{usual:.5f}", *(f"{other / usual - 1:+.2%}" for other in others)]
