"""Writes the files of `v2/`. It needs release 0.2.0 (commit d287aa4): python write_v2.py FOLDER

The rows are synthetic. Spare table space is cut, to keep the files small, and paths are left relative.
Stream folders are archived, because each holds several near copies of a model.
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
from ctr.streaming import StreamSettings, rollback, stream

VERSION_1 = Path(__file__).resolve().with_name("v1")
TEST_ROWS = 100

SMALL = {"search": False, "leaves.trees": 4, "gbdt.trees": 6, "half_life": 3000, "memory": "64MB"}
TWO = SMALL | {"members": ["gbdt", "ftrl"]}
EVERY = SMALL | {
    "members": ["gbdt", "forest", "adaboost", "ftrl", "fm", "ffm", "probit", "net", "narrow"],
    "narrow": {"kind": "ffm", "factors": 8, "columns": ["site", "campaign"]},
    "forest.trees": 3,
    "adaboost.trees": 3,
    "adaboost.min_rows": 20,
    "fm.factors": 4,
    "ffm.inputs": "both",
    "net.hidden": 32,
    "net.numbers": True,
    "bags": 2,
    "features.crosses": [["site", "price"], ["campaign", "timestamp:weekday"]],
    "features.min_count": 5,
}
# The streams read few columns, because a hold needs thousands of rows.
STREAM_COLUMNS = ["timestamp", "click", "campaign", "device", "position", "scroll_depth"]


def with_clicks(random, rows, logits):
    return rows.assign(click=(random.logistic(size=len(rows)) < logits).astype(int))


def counted_log(random, size=500):
    """An ad platform's export: clicks out of impressions."""
    ad = random.integers(30, size=size)
    shown = random.integers(1, 200, size=size)
    return pd.DataFrame(
        {
            "ad_id": ad,
            "device": random.choice(["phone", "desktop", "tablet"], size),
            "shown": shown,
            "click": random.binomial(shown, 0.02 + ad / 300),
        }
    )


def requests_log(random, requests=400):
    """A timed log of three ads a request."""
    request = np.repeat(np.arange(requests), 3)
    ad = random.integers(20, size=len(request))
    time = pd.Timestamp("2025-01-06") + pd.to_timedelta(request * 3000, "s")
    rows = pd.DataFrame({"request_id": request, "timestamp": time, "ad_id": ad, "user_id": request % 37})
    return with_clicks(random, rows, ad / 8 - 2)


def every_kind_log(random, size=700):
    """A column of each kind and spelling that is new in this release, and a label with named classes."""
    words = ["cheap", "red", "shoes", "Hotel", "flight", "best", "café", "phone", "sale", "東京都", "🎉"]
    level = random.integers(40, size=size)
    item = random.integers(15, size=size)
    time = pd.Timestamp("2025-01-06") + pd.to_timedelta(np.arange(size) * 2000, "s")

    def cells(make):
        return [make() for _ in range(size)]

    def number(high):
        return int(random.integers(high))

    def phrase():
        return " ".join(random.choice(words, 3 + number(2)))

    def vector(length):
        return str(random.random(length).round(2).tolist())

    queries = [phrase() for _ in range(60)]
    rows = pd.DataFrame(
        {
            "timestamp": time,
            "published_at": time - pd.to_timedelta(random.integers(10**6, size=size), "s"),
            "launch": cells(lambda: f"2024-03-{10 + number(9)}"),
            "title": cells(phrase),
            "query": random.choice(queries, size),
            "embedding": cells(lambda: vector(3)),
            "readings": cells(lambda: vector(2 + number(3))),
            "price": [f"${100 * value + 0.5:,.2f}" for value in level],
            "discount": cells(lambda: f"{number(60)}%"),
            "dwell": cells(lambda: f"{1 + number(3)}h{number(60)}m"),
            "opens": cells(lambda: f"{number(24):02}:{number(60):02}:10"),
            "app_version": cells(lambda: f"4.{number(13)}"),
            "age_band": random.choice(["(0, 18]", "(18, 35]", "(35, 99]"], size),
            "height": cells(lambda: "?" if number(15) == 0 else f"{1.5 + number(50) / 100:.2f}"),
            "topics": cells(lambda: f"t{number(5)}:0.{1 + number(9)},t{5 + number(5)}:0.{1 + number(9)}"),
            "user": cells(
                lambda: json.dumps({"age": number(80), "city": f"c{number(5)}", "tag_id": number(6)})
            ),
            "sparse": cells(lambda: f"(5000,[{number(5)},{4990 + number(5)}],[0.5,{1 + number(3)}.0])"),
            "tags": cells(lambda: json.dumps([{"name": f"n{number(4)}"}, {"size": number(4)}])),
            "item_id": [f"i{value}" for value in item],
            "history": cells(lambda: "|".join(f"i{number(15)}" for _ in range(2 + number(4)))),
        }
    )
    is_opened = random.logistic(size=size) < level / 15 + item / 10 - 3
    return rows.assign(click=np.where(is_opened, "opened", random.choice(["ignored", "deleted"], size)))


def logs():
    random = np.random.default_rng(0)
    return {
        "ads": frame(Simulation(rows=1300)),
        "counts": counted_log(random),
        "requests": requests_log(random),
        "kinds": every_kind_log(random),
    }


def write_models(data):
    def train(name, settings):
        return ctr.train(data[name][:-TEST_ROWS], settings, label="click", threads=1)

    for name, rows in data.items():
        rows[-TEST_ROWS:].to_csv(f"{name}.csv", index=False)
    every = train("ads", EVERY)
    folds = ctr.train_folds(data["ads"][:-TEST_ROWS], TWO, label="click", folds=2, threads=1)
    models = {
        "every-member": ("ads.csv", every),
        # A copy, because in this release a compact model shares arrays with the model that it came from.
        "compact": ("ads.csv", ctr.compact(every.copy())),
        "position": ("ads.csv", train("ads", TWO | {"columns.position": "position"})),
        "counts": ("counts.csv", train("counts", TWO | {"columns.impressions": "shown"})),
        "kinds": (
            "kinds.csv",
            train("kinds", TWO | {"columns.positive": "opened", "columns.categorical": ["launch"]}),
        ),
        "timed": (
            "requests.csv",
            train("requests", TWO | {"features.lag": 86_400, "columns.group": "request_id"}),
        ),
        "folds": ("ads.csv", folds.model),
        "searched": ("ads.csv", train("ads", {})),
        "from-version-1": ("../v1/ads.csv", ctr.load(VERSION_1 / "recalibrated.ctr")),
    }
    expected = {}
    for name, (rows, model) in models.items():
        ctr.save(model, f"{name}.ctr")
        expected[name] = {"rows": rows, "scores": model.predict(rows)[:50].tolist()}
        if not model.is_compact:
            model.learn([rows] * 50)
            expected[name]["after_learning"] = model.predict(rows)[:50].tolist()
    return expected


def go_on(name, source, settings, roll_back_to=None):
    """Run a copy of a stream's folder to the end of its source, and return what happened."""
    shutil.copytree(name, "copy")
    outcome = {"settings": settings}
    if roll_back_to:
        rollback("copy", roll_back_to)
        served = ctr.load("copy/model.ctr").predict("ads.csv")[:50].tolist()
        outcome |= {"roll_back_to": roll_back_to, "served": served}
    reports = []
    summary = stream(
        "first.ctr", source, "copy", StreamSettings(**settings), threads=1, report=reports.append
    )
    outcome["reports"] = [{"event": report.event, **report.figures} for report in reports]
    outcome["summary"] = summary.figures
    outcome["scores"] = ctr.load("copy/model.ctr").predict("ads.csv")[:50].tolist()
    shutil.rmtree("copy")
    return outcome


def write_stream(name, source, write_until, stops, settings, runs, roll_back_to=None):
    """Archive a folder that has read a source up to each of `stops`, and return what `runs` then give.

    `write_until` writes the source up to a stop, or whole for `None`. A run is its further settings, and
    perhaps a version to roll back to first.
    """
    settings = {"report_rows": 400} | settings
    for stop in stops:
        write_until(stop)
        stream("first.ctr", source, name, StreamSettings(**settings), threads=1)
    if roll_back_to:
        rollback(name, roll_back_to)
    write_until(None)
    outcomes = {run: go_on(name, source, settings | more, to) for run, (more, to) in runs.items()}
    shutil.make_archive(name, "xztar", name)
    shutil.rmtree(name)
    return {"source": source, "runs": outcomes}


def write_streams():
    past = frame(Simulation(rows=4000))[STREAM_COLUMNS]
    settings = SMALL | {"members": ["gbdt", "ftrl", "fm"], "fm.factors": 4}
    ctr.save(ctr.train(past, settings, label="click", threads=1), "first.ctr")
    live = frame(Simulation(rows=13_000, start=4000))[STREAM_COLUMNS]

    labelled = live[:3000].astype({"click": object})
    labelled.loc[[100, 2900], "click"] = "maybe"

    def write_labelled(stop):
        labelled[:stop].to_csv("labelled.csv", index=False)

    def write_parts(stop):
        os.makedirs("parts", exist_ok=True)
        for start in range(0, stop or 1200, 300):
            live[start : start + 300].to_parquet(f"parts/{start}.parquet", index=False)

    # A leak that has ended, and then clicks that have stalled.
    broken = live.copy()
    broken.loc[1500:4000, "scroll_depth"] = np.where(broken.click, 1.0, broken.scroll_depth / 2)[1500:4001]
    broken.loc[7000:10_500, "click"] = 0

    def write_broken(stop):
        broken[:stop].to_csv("broken.csv.gz", index=False, compression={"method": "gzip", "mtime": 0})

    write_events(Simulation(rows=500, start=4000), "events.jsonl")
    lines = Path("events.jsonl").read_text().splitlines(keepends=True)

    def write_lines(stop):
        Path("events.jsonl").write_text("".join(lines[:stop]))

    plain = {"on": ({}, None)}
    no_refresh = {"refresh_rows": 0}
    return {
        "published": write_stream(
            "published",
            "labelled.csv",
            write_labelled,
            [700, 1400, 2100],
            no_refresh | {"compact": True},
            plain | {"rollback": ({}, 2)},
        ),
        # The stream has not yet taken up the rollback.
        "rolled-back": write_stream("rolled-back", "parts", write_parts, [300, 600], no_refresh, plain, 2),
        "holding": write_stream(
            "holding",
            "broken.csv.gz",
            write_broken,
            [9500],
            no_refresh | {"report_rows": 2000},
            plain | {"accept-past": ({"accept": 1}, None), "accept-present": ({"accept": 2}, None)},
        ),
        # The checkpoint holds only six digits of this window.
        "joining": write_stream(
            "joining",
            "events.jsonl",
            write_lines,
            [350],
            no_refresh | {"window": 900.03125},
            plain | {"complete": ({"complete": True}, None), "rollback": ({"complete": True}, 1)},
        ),
        # Stopped in the trial of new trees, and the source ends before the next are grown.
        "trial": write_stream(
            "trial", "labelled.csv", write_labelled, [1900], {"refresh_rows": 2000, "guard": False}, plain
        ),
    }


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with patch.multiple("ctr.training.encoding", _SPARE_ENTRIES=512, _MOST_SPARE_SLOTS=16):
        expected = {"models": write_models(logs())}
        with (
            patch("ctr.streaming.sources.files.os.path.abspath", os.fspath),
            patch("ctr.streaming.schedule.Schedule.is_due", return_value=False),
        ):
            expected["streams"] = write_streams()
    Path("expected.json").write_text(json.dumps(expected) + "\n")
