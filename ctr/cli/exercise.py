"""Runs every kernel on a small synthetic log. numba compiles a kernel for the types that it is first
given."""

import io
import json
from pathlib import Path

import numpy as np

import ctr
from ctr.export import export
from ctr.readers.formats.jsonlines import JsonObjects
from ctr.readers.values.times import find_clock
from ctr.simulate import Simulation, frame, write, write_events
from ctr.streaming import StreamSettings, stream

_MEMBERS = {"members": ["gbdt", "ftrl", "fm", "ffm", "probit", "net"], "search": False}
_SPARSE = {"svm": "{} {}:1 7:0.5", "ffm": "{} 0:{}:1 1:7:0.5", "vw": "{} |a f{} |b g:0.5"}


def exercise(folder: Path) -> None:
    log = frame(Simulation(rows=3000))
    log["title"] = [f"the {site} of {ad}" for site, ad in zip(log["site"], log["campaign"], strict=True)]
    log["vector"] = [f"[{price}, 0.5]" for price in log["price"]]
    plain = log.drop(columns=["timestamp", "interests", "title", "vector"])
    for rows, settings in (
        (log, {"columns.text": ["title"], "features.auto_crosses": 2, "net.numbers": True}),
        (plain, {"gbdt.leaves": 40, "gbdt.min_rows": 5}),
    ):
        rows.to_csv(folder / "log.csv", index=False)
        rows.to_json(folder / "log.jsonl", orient="records", lines=True, date_format="iso")
        rows.to_parquet(folder / "log.parquet")
        model = ctr.train(folder / "log.csv", _MEMBERS | settings, label="click")
        ctr.save(model, folder / "model.ctr")
        lines = (folder / "log.jsonl").read_bytes().splitlines()[:50]
        for each in (ctr.load(folder / "model.ctr", scoring_only=True), ctr.compact(model), model):
            for source in (rows, folder / "log.jsonl", folder / "log.parquet"):
                each.predict(source)
            each.predict_one(first := json.loads(lines[0]))
            each.rank(first, [{"ad_id": ad} for ad in rows["ad_id"]])
            each.rank({}, JsonObjects(lines))
            each.explanation().importance()
        ctr.evaluate(rows["click"], model.learn(rows), group=rows["user_id"])

    write_events(Simulation(rows=3000, start=3000), folder / "events.jsonl")
    for _ in range(2):  # the second run resumes
        stream(
            folder / "model.ctr",
            folder / "events.jsonl",
            folder / "live",
            StreamSettings(window=60, refresh_rows=1000),
        )
    export(model, folder / "log.csv", io.BytesIO(), "libffm", leaves=False)
    encoder = model.ensembles[0].encoder
    encoder.decay(0.5)
    encoder.merge(encoder.blank().state())  # as a cluster does
    write(Simulation(rows=10, shape="criteo"), folder / "criteo.csv")
    find_clock("hour", np.array([14102100.0]))
    ctr.LeafEncoder(objective="gbrank", trees=2).fit(log[["price"]], log["position"], groups=log["id"] // 10)
    for suffix, line in _SPARSE.items():
        path = folder / f"log.{suffix}"
        path.write_text("".join(line.format(int(at % 7 < 2), at % 5) + "\n" for at in range(300)))
        ctr.train(path, {"members": ["ftrl"], "search": False})
