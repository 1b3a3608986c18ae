"""Writes the files of `v1/`. It needs release 0.1.0 (commit e8e69fe): python write_v1.py FOLDER

The rows are synthetic. Spare table space is cut, to keep the files small, and paths are left relative.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import ctr
from ctr.simulate import Simulation, frame, write_events
from ctr.streaming import StreamSettings, stream

SMALL = {"search": False, "leaves.trees": 4, "gbdt.trees": 6, "half_life": 3000, "memory": "64MB"}
TWO = SMALL | {"members": ["gbdt", "ftrl"]}
EVERY = SMALL | {
    "members": ["gbdt", "forest", "adaboost", "ftrl", "fm", "ffm", "probit"],
    "forest.trees": 3,
    "adaboost.trees": 3,
    "adaboost.min_rows": 20,
    "fm.factors": 4,
    "ffm.inputs": "both",
    "bags": 2,
    "features.crosses": [["site", "price"], ["campaign", "timestamp:weekday"]],
    "features.min_count": 5,
}


def with_clicks(random, rows, logits):
    return rows.assign(click=(random.logistic(size=len(rows)) < logits).astype(int))


def logs():
    random = np.random.default_rng(0)
    ads = frame(Simulation(rows=1700))
    ads["w"] = 1 + ads.id % 3
    wide = pd.DataFrame(random.integers(4, size=(600, 70)) / 2).add_prefix("x")
    ad = random.integers(20, size=(300, 4))
    winner = (ad / 8 + random.gumbel(size=ad.shape)).argmax(axis=1)
    requests = {"request_id": np.repeat(np.arange(300), 4), "ad_id": ad.ravel()}
    return {
        "ads": ads,
        "wide": with_clicks(random, wide, wide.x1 - wide.x69),
        "requests": pd.DataFrame(requests).assign(click=(np.arange(4) == winner[:, None]).ravel() * 1),
    }


def write_models(data):
    def train(name, settings):
        return ctr.train(data[name][:-200], settings, label="click", threads=1)

    models = {
        "every-member": ("ads", train("ads", EVERY)),
        "folds": ("ads", ctr.train_folds(data["ads"][:-200], TWO, label="click", folds=2).model),
        "recalibrated": (
            "ads",
            ctr.evaluation.recalibrate(train("ads", TWO), frame(Simulation(900, 1)).assign(w=1)),
        ),
        "down-sampled": ("ads", train("ads", TWO | {"negative_rate": 0.5, "columns.weight": "w"})),
        "no-trees": ("ads", train("ads", {"members": ["ftrl", "probit"], "search": False})),
        "wide": ("wide", train("wide", SMALL | {"members": ["gbdt", "ftrl", "ffm"], "features.bins": 2})),
        "requests": ("requests", train("requests", TWO)),
    }
    expected = {}
    for name, (log, model) in models.items():
        ctr.save(model, f"{name}.ctr")
        data[log][-200:].to_csv(rows := f"{log}.csv", index=False)
        expected[name] = {"rows": rows, "scores": model.predict(rows)[:50].tolist()}
        model.learn([rows] * 25)
        expected[name]["after_learning"] = model.predict(rows)[:50].tolist()
    return expected


def write_stream(name, source, write_start, write_all, **settings):
    """A folder that has read the start of a source, and the scores once it has read the rest."""
    first = "down-sampled.ctr" if name == "parquet" else "every-member.ctr"
    write_start()
    stream(first, source, name, StreamSettings(**settings))
    shutil.copytree(name, "finished")
    write_all()
    summary = stream(first, source, "finished", StreamSettings(**settings))
    scores = ctr.load("finished/model.ctr").predict("ads.csv")[:50].tolist()
    shutil.rmtree("finished")
    Path(name, "lock").unlink()
    return {"source": source, "settings": settings, "rows": summary.figures["rows"], "scores": scores}


def write_streams():
    write_events(Simulation(rows=500, start=1700), "all.jsonl")
    lines = Path("all.jsonl").read_text().splitlines(keepends=True)
    Path("all.jsonl").unlink()
    rows = frame(Simulation(rows=1150, start=1700)).assign(w=1)
    parts = frame(Simulation(rows=600, start=1700)).assign(w=1)
    os.mkdir("parts")

    def events(count):
        return lambda: Path("events.jsonl").write_text("".join(lines[:count]))

    def labelled(count):
        return lambda: rows[:count].to_csv("labelled.csv", index=False)

    return {
        "joining": write_stream(
            "joining", "events.jsonl", events(350), events(None), window=1800.0, refresh_rows=0
        ),
        # Stopped in the trial of a tree refresh, so the checkpoint holds a challenger.
        "refreshing": write_stream(
            "refreshing", "labelled.csv", labelled(900), labelled(None), refresh_rows=1000, guard=False
        ),
        "parquet": write_stream(
            "parquet",
            "parts",
            lambda: parts[:300].to_parquet("parts/1.parquet", index=False),
            lambda: parts[300:].to_parquet("parts/2.parquet", index=False),
            refresh_rows=0,
        ),
    }


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with patch.multiple("ctr.training.encoding", _SPARE_ENTRIES=512, _MOST_SPARE_SLOTS=16):
        expected = {"models": write_models(logs())}
    with patch("ctr.streaming.sources.files.os.path.abspath", os.fspath):
        expected["streams"] = write_streams()
    Path("expected.json").write_text(json.dumps(expected) + "\n")
