"""What each part of the default design is worth: one change at a time, on splits of the training files."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import ctr
from benchmarks import harness
from ctr.dataset.order import event_times, ranked
from ctr.dataset.rows import Rows
from ctr.evaluation.metrics import log_loss
from ctr.features import Encoded
from ctr.features.target_encoding import ROW_STATISTICS
from ctr.readers import open_source
from ctr.schema import Roles
from ctr.training.schedule import encode_all, encode_pass

LABELS = {
    "criteo": "click",
    "avazu": "click",
    "amazon": "ACTION",
    "open-bandit": "click",
    "ipinyou": "IsClick",
}
SPLITS, QUICK_ROWS = 2, 1500
TIME_SHARE, RANDOM_SHARE = 0.15, 0.2  # of the rows, held out by one split


@dataclass(frozen=True)
class Change:
    settings: dict[str, Any] = field(default_factory=dict)
    patches: tuple[Callable[[], Any], ...] = ()
    """For the parts that have no setting: each gives a context in which its part is off."""
    needs_time: bool = False


@dataclass(frozen=True)
class Splits:
    """One set's pairs of files to train on and to score, and the labels of the scored rows in turn."""

    label: str
    timed: bool
    files: list[tuple[Path, Path]]
    labels: np.ndarray


@contextmanager
def _row_by_row() -> Iterator[None]:
    """Target encodings from the rows before, in every module that has imported `encode_all`."""

    def encode(encoder, schedule):
        return Encoded.concat(list(encode_pass(encoder, schedule)))

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("ctr.") and vars(module).get("encode_all") is encode_all:
                stack.enter_context(patch.object(module, "encode_all", encode))
        yield


def _write_zeros(matrix, start, end, base_rate, rare):
    matrix[:, end : end + len(ROW_STATISTICS)] = 0


_not_monotone = partial(patch, "ctr.members.trees.members.BoostedTrees._monotone", lambda self, bag: ())
_no_quantities = partial(patch, "ctr.readers.inference.kinds.is_quantity", lambda values, labels: False)
_no_row_statistics = partial(patch, "ctr.features.target_encoding.write_row_statistics", _write_zeros)

CHANGES = {
    "the defaults": Change(),
    "no automatic crosses": Change({"features.auto_crosses": 0}),
    "no search (crosses kept)": Change({"search": False, "features.auto_crosses": 24}),
    "one bag of trees": Change({"bags": 1}),
    "target encoding row by row, not out of fold": Change(patches=(_row_by_row,)),
    "no monotone trees": Change(patches=(_not_monotone,)),
    "no whole numbers read as plain quantities": Change(patches=(_no_quantities,)),
    "those three together": Change(patches=(_row_by_row, _not_monotone, _no_quantities)),
    "no lag": Change({"features.lag": 0}, needs_time=True),
    "no statistics over a row's ids": Change(patches=(_no_row_statistics,)),
    "no leaves for the learners": Change({"ftrl.inputs": "raw", "fm.inputs": "raw", "ffm.inputs": "raw"}),
    "always 30 leaf trees": Change({"leaves.trees": 30}),
    "no trees": Change({"members": ["ftrl", "fm", "ffm"]}),
    "trees alone": Change({"members": ["gbdt"]}),
    "probit added": Change({"members": ["gbdt", "ftrl", "fm", "ffm", "probit"]}),
}


def run(quick: bool) -> str:
    root = harness.datasets()
    if not root:
        return "Skipped: CTR_DATASETS is not set."
    with harness.scratch() as folder:
        sets = [_split(root / name / "train.csv", own, folder / name, quick) for name, own in LABELS.items()]
        found = Parallel(-1)(delayed(_loss)(splits, change) for change in CHANGES for splits in sets)
    losses = np.reshape(found, (len(CHANGES), -1))
    cells = [
        [f"{loss:.5f}" for loss in losses[0]],
        *(["" if np.isnan(r) else f"{r:+.2%}" for r in row / losses[0] - 1] for row in losses[1:]),
    ]
    rows = [(change, *row) for change, row in zip(CHANGES, cells, strict=True)]
    return (
        f"Log loss on {len(sets[0].files)} held-out splits of each training file, and how a change moves it. "
        "A timed log is split by time; it alone has a lag, and it is never encoded out of fold.\n\n"
    ) + harness.table(("Change", *LABELS), rows)


def _split(path: Path, label: str, folder: Path, quick: bool) -> Splits:
    """Write the splits, in the file's own order and spelling. A timed log trains on earlier instants only."""
    source = open_source(path)
    schema = source.infer(Roles(label=label))
    rows = Rows.concat(list(source.rows(schema, labelled=True, grouped=True)))
    ranks = ranked(rows, np.random.default_rng(1).random(len(rows))).ranks
    timed = rows.time is not None
    place, share = (event_times(rows), TIME_SHARE) if timed else (ranks, RANDOM_SHARE)
    used = np.sort(np.argsort(ranks)[:: max(len(rows) // QUICK_ROWS, 1) if quick else 1])
    cuts = np.quantile(place[used], 1 - share * np.arange(1, 2 if quick else SPLITS + 1), method="lower")

    text = pd.read_csv(path, dtype=str, keep_default_na=False).iloc[used]
    place, files, labels = place[used], [], []
    folder.mkdir()
    for number, (end, start) in enumerate(pairwise([np.inf, *cuts])):
        held_out = (start <= place) & (place < end)
        train, valid = folder / f"train-{number}.csv", folder / f"valid-{number}.csv"
        text[place < start if timed else ~held_out].to_csv(train, index=False)
        text[held_out].to_csv(valid, index=False)
        files.append((train, valid))
        labels.append(rows.labels[used][held_out])
    return Splits(label, timed, files, np.concatenate(labels))


def _loss(splits: Splits, name: str) -> float:
    """NaN where the change does not apply."""
    change = CHANGES[name]
    if change.needs_time and not splits.timed:
        return np.nan
    with ExitStack() as stack:
        for turn_off in change.patches:
            stack.enter_context(turn_off())
        scores = [
            ctr.train(train, change.settings, label=splits.label, threads=1).predict(valid, threads=1)
            for train, valid in splits.files
        ]
    return log_loss(splits.labels, np.concatenate(scores))
