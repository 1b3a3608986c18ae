"""Other tools, each on input prepared in its own format.

The `fit_` functions are meant for `harness.isolated`. They import their library themselves, and this
module imports nothing of ours, so that no peer is charged for another's start-up.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import ascii_letters
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

# The best of a few trials on validation rows, after training on 1,000,000 Criteo-shaped rows.
VOWPAL_WABBIT = ("--ftrl", "--ftrl_alpha", 0.1, "--ftrl_beta", 1, "--l1", 1, "--l2", 1, "-b", 22)
# Its defaults, on one thread, without the cost of reporting its training loss.
LIBFFM = ("-k", 4, "-r", 0.2, "-l", 2e-5, "-s", 1, "--quiet")


@dataclass(frozen=True, eq=False)  # hashed by identity, since a slice has no hash before Python 3.12
class Dataset:
    """What the peers are told about a real set. Every other column is a category."""

    name: str
    label: str
    numbers: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    time: tuple[str, slice | str] | None = None
    """A time column, of which only the hour of day is kept: where its text has that, or its epoch unit."""

    def read(self, path: Path) -> tuple[pd.DataFrame, np.ndarray, list[str]]:
        """Features, labels and the names of the categories."""
        rows = pd.read_csv(path, dtype=str).drop(columns=list(self.ids))
        labels = rows.pop(self.label).astype(int).to_numpy()
        if self.time:
            name, hour = self.time
            if isinstance(hour, slice):
                rows[name] = rows[name].str[hour]
            else:
                rows[name] = pd.to_datetime(rows[name].astype(int), unit=hour).dt.strftime("%H")
        categories = [name for name in rows if name not in self.numbers]
        rows[categories] = rows[categories].fillna("")
        return rows.astype(dict.fromkeys(self.numbers, float)), labels, categories


def fit_catboost(dataset: Dataset, train: Path, model: Path, iterations: int | None = None) -> None:
    """From file to saved model, on default settings."""
    from catboost import CatBoostClassifier

    rows, labels, categories = dataset.read(train)
    classifier = CatBoostClassifier(iterations, verbose=False, allow_writing_files=False)
    classifier.fit(rows, labels, cat_features=categories).save_model(str(model))


def predict_catboost(dataset: Dataset, model: Path, test: Path) -> np.ndarray:
    from catboost import CatBoostClassifier

    return CatBoostClassifier().load_model(str(model)).predict_proba(dataset.read(test)[0])[:, 1]


def fit_lightgbm(dataset: Dataset, train: Path, test: Path) -> np.ndarray:
    """Test probabilities, after a search on the last 15% of the training rows and a refit on all."""
    import lightgbm

    rows, labels, categories = dataset.read(train)
    rows = rows.astype(dict.fromkeys(categories, "category"))
    cut, trials = int(0.85 * len(rows)), []
    for leaves, (smoothing, group) in product((8, 48), ((2, 5), (50, 100), (200, 400))):
        settings = {"objective": "binary", "learning_rate": 0.05, "feature_fraction": 0.4, "verbosity": -1}
        settings |= {"num_leaves": leaves, "cat_smooth": smoothing, "min_data_per_group": group}
        head = lightgbm.Dataset(rows[:cut], labels[:cut])
        tail, stop = head.create_valid(rows[cut:], labels[cut:]), lightgbm.early_stopping(30, verbose=False)
        booster = lightgbm.train(settings, head, 1000, [tail], callbacks=[stop])
        trials.append((booster.best_score["valid_0"]["binary_logloss"], booster.best_iteration, settings))
    _, trees, settings = min(trials, key=lambda trial: trial[0])
    booster = lightgbm.train(settings, lightgbm.Dataset(rows, labels), trees)
    return booster.predict(dataset.read(test)[0].astype(dict.fromkeys(categories, "category")))


def fit_autogluon(dataset: Dataset, train: Path, test: Path, seconds: float) -> np.ndarray:
    """Test probabilities of `best_quality`. Stacking is off, since it would leave little time for a layer."""
    from autogluon.tabular import TabularPredictor

    rows, labels, categories = dataset.read(train)
    as_categories = dict.fromkeys(categories, "category")
    with TemporaryDirectory() as folder:
        predictor = TabularPredictor(dataset.label, eval_metric="log_loss", path=folder, verbosity=0).fit(
            rows.astype(as_categories).assign(**{dataset.label: labels}),
            presets="best_quality",
            time_limit=seconds,
            dynamic_stacking=False,
            num_stack_levels=0,
        )
        return predictor.predict_proba(dataset.read(test)[0].astype(as_categories))[1].to_numpy(float)


def fit_network(dataset: Dataset, train: Path, test: Path, most_epochs: int) -> np.ndarray:
    """Test probabilities of DeepCTR-Torch's DCN-V2, at the best of two penalties and of its epochs.

    Both are chosen on the last tenth of the training rows, which it does not learn.
    """
    # On import, this module would ask the internet for a newer version.
    sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)
    import torch
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import DCN
    from sklearn.metrics import log_loss

    (rows, labels, _), later = dataset.read(train), dataset.read(test)[0]
    cut, codes = int(0.9 * len(rows)), {}
    for name, column in pd.concat([rows, later], ignore_index=True).items():
        if name in dataset.numbers:
            column = np.floor(3 * np.arcsinh(column)).fillna(-1000)
        counts = column[:cut].value_counts()
        codes[name] = counts.index[counts > 1].get_indexer(column) + 1
    features = [SparseFeat(name, int(own.max()) + 1, 16) for name, own in codes.items()]
    head, tail, new = (
        {name: own[part] for name, own in codes.items()}
        for part in (slice(cut), slice(cut, len(rows)), slice(len(rows), None))
    )
    batch, trials = min(cut // 100, 4096), []
    for penalty in (3e-6, 3e-5):  # for each row; DeepCTR sums a batch's losses
        network = DCN(features, features, 2, "matrix", l2_reg_embedding=penalty * batch, dnn_dropout=0.1)
        network.compile(torch.optim.Adam(network.parameters(), 0.003), "binary_crossentropy")
        losses = []
        while len(losses) < most_epochs and min(losses[-2:], default=0) == min(losses, default=0):
            network.fit(head, labels[:cut], batch, verbose=0)
            losses.append(log_loss(labels[cut:], network.predict(tail, 16_384), labels=[0, 1]))
            trials.append((losses[-1], network.predict(new, 16_384)[:, 0]))
    return min(trials, key=lambda trial: trial[0])[1]


def binned(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Counts as a few dozen bins of equal width on a log scale; categories as they are."""
    if column.type == pa.string():
        return column
    return pc.floor(pc.multiply(pc.log1p(column), 3 / math.log(2))).cast(pa.int32())


def write_vowpal_wabbit(tables: Iterable[pa.Table], path: Path) -> None:
    """The shortest text that keeps columns apart: one namespace, and a letter before each value."""
    with path.open("w") as file:
        for table in tables:
            features = zip(ascii_letters, table.drop_columns("click").columns, strict=False)
            words = [_joined(f" {letter}", binned(column).cast(pa.string())) for letter, column in features]
            label = pc.if_else(pc.equal(table["click"], 1), "1 |", "-1 |")
            file.writelines(_joined(label, *(word.fill_null("") for word in words), "\n").to_pylist())


@dataclass(frozen=True)
class Tokens:
    """Rows with one token of value 1 in each field, as libffm and our kernels take them."""

    slot: np.ndarray  # (rows, fields) int32
    label: np.ndarray  # (rows,) float32
    field_of_slot: np.ndarray  # (slots,) int32

    def write_libffm(self, path: Path) -> None:
        words = [
            _joined(f" {field}:", pa.array(own).cast(pa.string()), ":1")
            for field, own in enumerate(self.slot.T)
        ]
        with path.open("w") as file:
            file.writelines(_joined(pa.array(self.label).cast(pa.string()), *words, "\n").to_pylist())


def _joined(*parts: object) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
