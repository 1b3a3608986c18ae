"""Real timed logs, reordered and damaged as feeds are: how bad is the worst model that a stream publishes?"""

from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import ctr
from benchmarks.harness import datasets, scratch, table
from ctr.evaluation.metrics import log_loss
from ctr.streaming import StreamSettings, stream
from ctr.streaming.versions import Versions

# Each log's label, and a column with a value that has many of the rows.
LOGS = {
    "avazu": ("click", "banner_pos"),
    "kuairand": ("is_click", "user_active_degree"),
    "ebnerd": ("click", "device_type"),
}
TIMES = ("hour", "time_ms", "time")
MOST_ROWS = 120_000
CHECKPOINTS = 12
SPEC = {"members": ["gbdt", "ftrl"], "search": False, "bags": 1}

# A feed's files, from the rows, their seconds, their labels, and which of them are in the large slice.
Feed = Callable[[pd.DataFrame, np.ndarray, str, np.ndarray], list[pd.DataFrame]]


def _clicks_first(period: int) -> Feed:
    return lambda rows, seconds, label, _: [rows.iloc[np.lexsort((rows[label] != "1", seconds // period))]]


def _clicks_first_in_one_instant(rows: pd.DataFrame, _: np.ndarray, label: str, __: np.ndarray) -> list:
    """Each 500 rows get the time of their first, so no sorting by time can mend their order."""
    first = np.arange(len(rows)) // 500 * 500
    (time,) = rows.columns.intersection(TIMES)
    rows = rows.assign(**{time: rows[time].to_numpy()[first]})
    return [rows.iloc[np.lexsort((rows[label] != "1", first))]]


def _dead_slice(rows: pd.DataFrame, _: np.ndarray, label: str, in_slice: np.ndarray) -> list[pd.DataFrame]:
    is_lost = in_slice & (np.arange(len(rows)) > len(rows) / 2)
    return [rows.assign(**{label: rows[label].mask(is_lost, "0")})]


def _fade(rows: pd.DataFrame, _: np.ndarray, label: str, __: np.ndarray) -> list[pd.DataFrame]:
    is_lost = np.random.default_rng(0).random(len(rows)) < np.linspace(0, 0.9, len(rows))
    return [rows.assign(**{label: rows[label].mask(is_lost, "0")})]


def _two_servers(rows: pd.DataFrame, seconds: np.ndarray, *_: object) -> list[pd.DataFrame]:
    server = np.random.default_rng(0).integers(2, size=len(rows))
    return [part for _, part in rows.groupby([seconds // 3600, server])]


def _rolling(rows: pd.DataFrame, *_: object) -> list[pd.DataFrame]:
    step = -(-len(rows) // 6)
    return [rows[start * step : (start + 3) * step] for start in range(4)]


FEEDS: dict[str, Feed] = {
    "Sound": lambda rows, *_: [rows],
    "Each hour's clicks first": _clicks_first(3600),
    "Each day's clicks first": _clicks_first(86_400),
    "Clicks first among 500 rows of one time": _clicks_first_in_one_instant,
    "Two servers' hourly files": _two_servers,
    "Overlapping exports": _rolling,
    "A slice loses its clicks": _dead_slice,
    "Nine clicks in ten fade": _fade,
}


def run(quick: bool) -> str:
    """Return the table."""
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    names = [name for name in LOGS if (root / name).is_dir()][: 1 if quick else None]
    columns = [_column(root / name / "train.csv", *LOGS[name]) for name in names]
    return (
        "The loss of the worst published model against the frozen one, on sound later rows; and the share of "
        "the rows that were learned. An asterisk marks a stream that ended in a hold.\n\n"
    ) + table(("Feed", *names), [list(row) for row in zip(FEEDS, *columns, strict=True)])


def _column(path: Path, label: str, sliced: str) -> list[str]:
    """Train on the first 30% of a log, stream the next 55%, and score each published model on the rest."""
    log = pd.read_csv(path, dtype=str, keep_default_na=False)[:MOST_ROWS]
    start, end = int(0.3 * len(log)), int(0.85 * len(log))
    frozen = ctr.train(log[:start], SPEC, label=label)
    live, later = log[start:end], log[end:]
    seconds = np.concatenate([np.asarray(rows.time) for rows in frozen.read(live)])
    shares = live[sliced].map(live[sliced].value_counts(normalize=True))
    in_slice = (shares == shares.iloc[(shares - 0.3).abs().argmin()]).to_numpy()
    publish = Versions.publish

    def cell(feed: Feed) -> str:
        losses = []

        def measured(versions: Versions, model: ctr.Model, rows: int, compact: bool) -> bool:
            losses.append(log_loss(later[label].astype(int), model.predict(later)))
            return publish(versions, model, rows, compact)

        with scratch() as folder, patch.object(Versions, "publish", measured):
            ctr.save(frozen, folder / "frozen.ctr")
            (folder / "logs").mkdir()
            for number, part in enumerate(feed(live, seconds, label, in_slice)):
                part.to_csv(folder / f"logs/{number}.csv", index=False)
            settings = StreamSettings(checkpoint_rows=len(live) // CHECKPOINTS)
            figures = stream(folder / "frozen.ctr", folder / "logs", folder / "state", settings).figures
        # The first to be published is the frozen model itself.
        worst = max(losses[1:], default=losses[0]) / losses[0] - 1
        return f"{worst:+.1%}, {figures['rows'] / len(live):.0%}" + ("*" if figures["holding"] else "")

    return [cell(feed) for feed in FEEDS.values()]
