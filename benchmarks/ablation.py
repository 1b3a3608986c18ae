"""What each part of the default design is worth: one change at a time, on splits of the training files."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
from joblib import Parallel, delayed

from benchmarks import harness
from ctr.dataset.rows import Rows
from ctr.evaluation.metrics import log_loss
from ctr.features import Mode
from ctr.readers import open_source
from ctr.schema import Roles
from ctr.training.cache import ranks
from ctr.training.holdout import splits
from ctr.training.schedule import as_spec, fit

LABELS = {
    "criteo": "click",
    "avazu": "click",
    "amazon": "ACTION",
    "open-bandit": "click",
    "ipinyou": "IsClick",
}
SPLITS = 2


def _running_history(encoder, rows, seed):
    encoder.forget_labels()
    return encoder.encode(rows, Mode.COUNTED)


def _no_row_statistics(matrix, start, end, base_rate):
    matrix[:, end : end + 6] = 0


# Each change: settings, and for the parts that have no setting, what stands in for which name.
CHANGES = {
    "the defaults": ({}, None),
    "no automatic crosses": ({"features.auto_crosses": 0}, None),
    "no search (crosses kept)": ({"search": False, "features.auto_crosses": 24}, None),
    "one bag of trees": ({"bags": 1}, None),
    "history row by row, not out of fold": (
        {},
        ("ctr.training.fitting.encode_out_of_fold", _running_history),
    ),
    "trees free to fall as a click rate rises": ({}, ("ctr.features.encoder.Encoder.rising", ())),
    "no statistics over a row's ids": ({}, ("ctr.features.history.write_row_statistics", _no_row_statistics)),
    "no leaves for the learners": ({"ftrl.inputs": "raw", "fm.inputs": "raw", "ffm.inputs": "raw"}, None),
    "no trees": ({"members": ["ftrl", "fm", "ffm"]}, None),
    "trees alone": ({"members": ["gbdt"]}, None),
    "probit added": ({"members": ["gbdt", "ftrl", "fm", "ffm", "probit"]}, None),
}


def _loss(path: str, label: str, change: str, quick: bool) -> float:
    source = open_source(path)
    schema = source.infer(Roles(label=label))
    rows = Rows.concat(list(source.rows(schema, labelled=True)))
    rows = rows.take(np.argsort(ranks(rows, np.random.default_rng(1)))[: 1500 if quick else None])
    settings, stand_in = CHANGES[change]
    with patch(*stand_in) if stand_in else nullcontext():
        pairs = splits(rows, bool(schema.time), 1 if quick else SPLITS)
        scores = [fit(schema, as_spec(settings), [head], 1).predict_rows(tail) for head, tail in pairs]
    return log_loss(np.concatenate([tail.label for _, tail in pairs]), np.concatenate(scores))


def run(quick: bool) -> str:
    folder = harness.datasets()
    if not folder:
        return "Skipped: CTR_DATASETS is not set."
    cases = [
        (str(folder / name / "train.csv"), label, change)
        for change in CHANGES
        for name, label in LABELS.items()
    ]
    losses = np.reshape(Parallel(-1)(delayed(_loss)(*case, quick) for case in cases), (len(CHANGES), -1))
    cells = [
        [f"{loss:.5f}" for loss in losses[0]],
        *([f"{r:+.2%}" for r in row / losses[0] - 1] for row in losses[1:]),
    ]
    rows = [(change, *row) for change, row in zip(CHANGES, cells, strict=True)]
    return (
        f"Log loss on {SPLITS} held-out splits of each training file, and how a change moves it.\n\n"
        + harness.table(("Change", *LABELS), rows)
    )
