"""Our defaults on real logs, beside CatBoost's defaults, a tuned LightGBM and a published network."""

from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.metrics import log_loss

import ctr
from benchmarks import peers, regressions
from benchmarks.harness import Usage, datasets, evaluate, isolated, megabytes, run_ctr, table, warm_up
from benchmarks.peers import Dataset

DATASETS = (
    Dataset("criteo", "click", numbers=tuple(f"I{number}" for number in range(1, 14))),
    Dataset("avazu", "click", ids=("id",), time=("hour", slice(6, 8))),
    Dataset("amazon", "ACTION"),
    Dataset("open-bandit", "click", numbers=("propensity_score",), time=("timestamp", slice(11, 13))),
    Dataset(
        "ebnerd",
        "click",
        ("n_shown", "age"),
        ("impression_id", "session_id", "history"),
        ("time", slice(11, 13)),
    ),
    Dataset("ml-1m", "Label"),
    Dataset(
        "ipinyou",
        "IsClick",
        ("BiddingPrice", "AdSlotWidth", "AdSlotHeight", "PayingPrice"),
        ("BidID", "UserTag"),
    ),
    Dataset(
        "kuairand",
        "is_click",
        (
            "video_duration", "server_width", "server_height", "follow_user_num", "fans_user_num",
            "friend_user_num", "register_days",
        ),
        time=("time_ms", "ms"),
    ),
    Dataset("criteo-search", "Sale", ("nb_clicks_1week",), ("click_id",), ("click_timestamp", "s")),
    Dataset("hillstrom", "visit", ("recency", "history")),
)  # fmt: skip
IN_LITTLE_MEMORY = ("amazon", "ml-1m")
QUICK_ROWS, QUICK_TREES, MOST_EPOCHS = 2_000, 20, 15


def run(quick: bool) -> str:
    root = datasets()
    if root is None:
        return "Skipped: set CTR_DATASETS to a folder of real data sets (see data/README.md)."
    warm_up()
    present = [dataset for dataset in DATASETS if (root / dataset.name).is_dir()]
    losses, costs = zip(*(_compare(dataset, root / dataset.name, quick) for dataset in present), strict=True)
    lean = [
        _in_little_memory(each, root / each.name, quick) for each in present if each.name in IN_LITTLE_MEMORY
    ]
    return "\n\n".join(
        [
            "Test log loss. We are told only the label; the peers get the column types, with row and request "
            "ids and lists dropped and times cut to the hour of day. CatBoost has its defaults. LightGBM is "
            "tuned on the last 15% of the training rows, and DeepCTR-Torch's DCN-V2 on the last 10%.",
            table(
                ("Data", "Base rate", "ctr", "CatBoost", "LightGBM", "DCN-V2", "ctr against the best peer"),
                losses,
            ),
            "Training, as a whole process from file to saved model.",
            table(
                (
                    "Data",
                    "Our members",
                    "ctr, s",
                    "CatBoost, s",
                    "Ratio",
                    "Ratio of CPU time",
                    "Our peak memory",
                    "Our model file",
                ),
                costs,
                text_columns=2,
            ),
            "With `--memory 64MB`.",
            table(("Data", "Test log loss", "Against the default", "Seconds"), lean),
            regressions.run(quick),
        ]
    )


@dataclass(frozen=True)
class Trained:
    """Our default model and CatBoost's, in a folder that lasts as long as this object."""

    folder: TemporaryDirectory[str]
    train: Path
    model: Path
    their_model: Path
    ours: Usage
    theirs: Usage


@cache
def trained(dataset: Dataset, source: Path, quick: bool) -> Trained:
    """Once a run, since CatBoost takes minutes and other benchmarks use these models too."""
    folder, train = TemporaryDirectory(prefix="ctr-bench-"), source / "train.csv"
    if quick:
        with train.open() as whole:
            train = Path(folder.name, "head.csv")
            train.write_text("".join(islice(whole, QUICK_ROWS + 1)))
    model, their_model = Path(folder.name, "model.ctr"), Path(folder.name, "model.cbm")
    ours = run_ctr("train", train, "--label", dataset.label, "-o", model)
    _, theirs = isolated(peers.fit_catboost, dataset, train, their_model, QUICK_TREES if quick else None)
    return Trained(folder, train, model, their_model, ours, theirs)


def _compare(dataset: Dataset, source: Path, quick: bool) -> tuple[list[str], list[str]]:
    """This set's row in each table."""
    both, test = trained(dataset, source, quick), source / "test.csv"
    train, ours, theirs = both.train, both.ours, both.theirs
    our_loss, size = evaluate(both.model, test)["log_loss"], both.model.stat().st_size
    labels = dataset.read(test)[1]
    base = log_loss(labels, np.full(len(labels), dataset.read(train)[1].mean()))
    catboost = log_loss(labels, peers.predict_catboost(dataset, both.their_model, test))
    lightgbm = log_loss(labels, isolated(peers.fit_lightgbm, dataset, train, test)[0])
    network = log_loss(
        labels, isolated(peers.fit_network, dataset, train, test, 1 if quick else MOST_EPOCHS)[0]
    )
    losses = [f"{loss:.5f}" for loss in (base, our_loss, catboost, lightgbm, network)]
    times = [
        f"{figure:.1f}" for figure in (ours.wall, theirs.wall, theirs.wall / ours.wall, theirs.cpu / ours.cpu)
    ]
    members = ", ".join(ctr.load(both.model).stack_weights)
    return (
        [dataset.name, *losses, f"{our_loss / min(catboost, lightgbm, network) - 1:+.2%}"],
        [dataset.name, members, *times, megabytes(ours.peak_memory), megabytes(size)],
    )


def _in_little_memory(dataset: Dataset, source: Path, quick: bool) -> list[str]:
    usual = trained(dataset, source, quick)
    model = Path(usual.folder.name, "lean.ctr")
    used = run_ctr("train", usual.train, "--label", dataset.label, "--memory", "64MB", "-o", model)
    loss, usual_loss = (evaluate(each, source / "test.csv")["log_loss"] for each in (model, usual.model))
    return [dataset.name, f"{loss:.5f}", f"{loss / usual_loss - 1:+.2%}", f"{used.wall:.1f}"]
