"""Real timed logs, reordered and damaged as feeds are: how bad is the worst model that a stream publishes?"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import ctr
from benchmarks.harness import datasets, scratch, table
from ctr.evaluation.metrics import log_loss
from ctr.streaming import StreamSettings, stream
from ctr.streaming.guard import Guard
from ctr.streaming.versions import Versions

# Each log's label, a column with a value that has many of the rows, and the column that the model needs most.
LOGS = {
    "avazu": ("click", "banner_pos", "site_id"),
    "kuairand": ("is_click", "user_active_degree", "tab"),
    "ebnerd": ("click", "device_type", "article_id"),
}
MOST_ROWS = 120_000
CHECKPOINTS = 12
SPEC = {"members": ["gbdt", "ftrl"], "search": False, "bags": 1}


@dataclass(frozen=True)
class Live:
    """The sound rows of a feed. Each method returns the files of a feed that is reordered or damaged."""

    rows: pd.DataFrame
    seconds: np.ndarray
    time: str
    label: str
    sliced: str
    needed: str

    @property
    def share(self) -> np.ndarray:
        return np.linspace(0, 1, len(self.rows))

    @property
    def is_middle(self) -> np.ndarray:
        return (self.share > 1 / 3) & (self.share < 2 / 3)

    @property
    def is_click(self) -> pd.Series:
        return self.rows[self.label] == "1"

    @property
    def chance(self) -> np.ndarray:
        return np.random.default_rng(0).random(len(self.rows))

    def changed(self, column: str, where: np.ndarray, value: object) -> list[pd.DataFrame]:
        return [self.rows.assign(**{column: self.rows[column].mask(where, value)})]

    def clicks_first(self, period: int) -> list[pd.DataFrame]:
        return [self.rows.iloc[np.lexsort((~self.is_click, self.seconds // period))]]

    def clicks_first_in_one_instant(self) -> list[pd.DataFrame]:
        """Each 500 rows get the time of their first, so no sorting by time can mend their order."""
        first = np.arange(len(self.rows)) // 500 * 500
        rows = self.rows.assign(**{self.time: self.rows[self.time].to_numpy()[first]})
        return [rows.iloc[np.lexsort((~self.is_click, first))]]

    def two_servers(self) -> list[pd.DataFrame]:
        return [part for _, part in self.rows.groupby([self.seconds // 3600, self.chance < 0.5])]

    def overlapping(self) -> list[pd.DataFrame]:
        step = -(-len(self.rows) // 6)
        return [self.rows[start * step : (start + 3) * step] for start in range(4)]

    def dead_slice(self) -> list[pd.DataFrame]:
        values = self.rows[self.sliced]
        value = (values.value_counts(normalize=True) - 0.3).abs().idxmin()
        return self.changed(self.label, (values == value) & (self.share > 0.5), "0")

    def shifted(self) -> list[pd.DataFrame]:
        return self.changed(self.label, self.is_middle, np.roll(self.rows[self.label], 777))


Feed = Callable[[Live], list[pd.DataFrame]]
FEEDS: dict[str, Feed] = {
    "Sound": lambda live: [live.rows],
    "Each hour's clicks first": partial(Live.clicks_first, period=3600),
    "Each day's clicks first": partial(Live.clicks_first, period=86_400),
    "Clicks first among 500 rows of one time": Live.clicks_first_in_one_instant,
    "Two servers' hourly files": Live.two_servers,
    "Overlapping exports": Live.overlapping,
    "A slice loses its clicks": Live.dead_slice,
    "Nine clicks in ten fade": lambda live: live.changed(live.label, live.chance < 0.9 * live.share, "0"),
}
ALARMS: dict[str, Feed] = {
    "No clicks": lambda live: live.changed(live.label, live.is_middle, "0"),
    "A flood of clicks": lambda live: live.changed(live.label, live.is_middle & (live.chance < 0.75), "1"),
    "Shifted labels": Live.shifted,
    "A leak": lambda live: live.changed(live.sliced, live.is_middle & live.is_click, "99"),
    "An empty column": lambda live: live.changed(live.needed, live.is_middle, ""),
}


def run(quick: bool) -> str:
    """Return the tables."""
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    names = [name for name in LOGS if (root / name).is_dir()][: 1 if quick else None]
    trials = [_Trial(root / name / "train.csv", *LOGS[name]) for name in names]
    feeds = [[name, *(trial.worst(feed) for trial in trials)] for name, feed in FEEDS.items()]
    alarms = [[name, *(trial.worth_of_alarms(feed) for trial in trials)] for name, feed in ALARMS.items()]
    return (
        "The loss of the worst published model against the frozen one, on sound later rows; and the share of "
        "the rows that were learned. An asterisk marks a stream that ended in a hold.\n\n"
        f"{table(('Feed', *names), feeds)}\n\n"
        "The middle third of the feed is broken. The worst and the last published model, and in brackets "
        "the same without the guard's alarms.\n\n"
        f"{table(('Fault', *names), alarms)}"
    )


class _Trial:
    """Trains on the first 30% of a log, streams the next 55%, and scores each published model on the rest."""

    def __init__(self, path: Path, label: str, sliced: str, needed: str) -> None:
        log = pd.read_csv(path, dtype=str, keep_default_na=False)[:MOST_ROWS]
        start, end = int(0.3 * len(log)), int(0.85 * len(log))
        self.frozen = ctr.train(log[:start], SPEC, label=label)
        seconds = np.concatenate([np.asarray(rows.time) for rows in self.frozen.read(log[start:end])])
        self.live = Live(log[start:end], seconds, str(self.frozen.schema.time), label, sliced, needed)
        self.later = log[end:]

    def worst(self, feed: Feed) -> str:
        changes, figures = self._streamed(feed)
        learned = figures["rows"] / len(self.live.rows)
        return f"{max(changes):+.1%}, {learned:.0%}" + ("*" if figures["holding"] else "")

    def worth_of_alarms(self, feed: Feed) -> str:
        guarded, _ = self._streamed(feed)
        with patch.object(Guard, "admit", lambda _, rows: iter([rows])):
            unguarded, _ = self._streamed(feed)
        return f"{max(guarded):+.1%}, {guarded[-1]:+.1%} ({max(unguarded):+.1%}, {unguarded[-1]:+.1%})"

    def _streamed(self, feed: Feed) -> tuple[list[float], dict]:
        """Return each published model's change in loss from the frozen one, and the stream's figures."""
        losses = []
        publish = Versions.publish

        def measured(versions: Versions, model: ctr.Model, rows: int, compact: bool) -> bool:
            losses.append(log_loss(self.later[self.live.label].astype(int), model.predict(self.later)))
            return publish(versions, model, rows, compact)

        with scratch() as folder, patch.object(Versions, "publish", measured):
            ctr.save(self.frozen, folder / "frozen.ctr")
            (folder / "logs").mkdir()
            for number, part in enumerate(feed(self.live)):
                part.to_csv(folder / f"logs/{number}.csv", index=False)
            settings = StreamSettings(checkpoint_rows=len(self.live.rows) // CHECKPOINTS)
            figures = stream(folder / "frozen.ctr", folder / "logs", folder / "state", settings).figures
        # The first to be published is the frozen model itself.
        return [loss / losses[0] - 1 for loss in losses[1:] or losses], figures
