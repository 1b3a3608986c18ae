"""The workload of `ctr compile`: it uses every kernel once, on a small synthetic log.

numba compiles a kernel when it is first called, for the types of that call's arguments.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

import ctr
from ctr.evaluation import replay
from ctr.export import export
from ctr.readers.formats.jsonlines import JsonObjects
from ctr.readers.inference.clocks import find_clock
from ctr.readers.values.addresses import part_keys
from ctr.readers.values.cells import Cells
from ctr.simulate import Simulation, frame, write, write_events
from ctr.streaming import StreamSettings, stream

_ALL_MEMBERS = {"members": ["gbdt", "ftrl", "fm", "ffm", "probit", "net"], "search": False}
# A line of each sparse format, by file suffix. The blanks take a label and a feature number.
_SPARSE_LINES = {"svm": "{} {}:1 7:0.5", "ffm": "{} 0:{}:1 1:7:0.5", "vw": "{} |a f{} |b g:0.5"}


def exercise(folder: Path) -> None:
    """Call every kernel, writing the files that this needs into `folder`."""
    log = frame(Simulation(rows=3000))
    log["title"] = [f"the {site} of {ad}" for site, ad in zip(log["site"], log["campaign"], strict=True)]
    log["vector"] = [f"[{price}, 0.5]" for price in log["price"]]
    _train_and_score(
        folder, log, {"columns.text": ["title"], "features.auto_crosses": 2, "net.numbers": True}
    )
    slates = log.assign(page=log["id"] // 4)
    settings = {
        "members": ["gbdt"],
        "search": False,
        "features.activity": [["ad_id"]],
        "columns.slate": "page",
    }
    later = frame(Simulation(rows=300, start=3000))
    later[["title", "vector"]] = log[["title", "vector"]][:300]
    compared = ctr.train(slates, settings, label="click")
    compared.rank(slates.iloc[0].to_dict(), [{"ad_id": ad} for ad in log["ad_id"][:4]])
    for explore in ({"epsilon": 0.1}, {"temperature": 0.1}):
        compared.choose(slates.iloc[0].to_dict(), [{"bid": 1}], value="bid", explore=explore)
    compared.predict(slates, live=True)
    replay(compared, later.assign(page=later["id"] // 4), delay=60)
    # A plain table, and trees of more than 32 leaves, take other kernels.
    plain = log.drop(columns=["timestamp", "interests", "title", "vector"])
    model = _train_and_score(folder, plain, {"gbdt.leaves": 40, "gbdt.min_rows": 5, "net.encodings": True})

    write_events(Simulation(rows=3000, start=3000), folder / "events.jsonl")
    stream_settings = StreamSettings(window=60, refresh_rows=1000)
    for _ in range(2):  # the second run resumes
        stream(folder / "model.ctr", folder / "events.jsonl", folder / "live", stream_settings)

    export(model, folder / "log.csv", io.BytesIO(), "libffm", leaves=False)
    encoder = model.ensembles[0].encoder
    encoder.decay(0.5)
    encoder.merge(encoder.blank().state())  # as a cluster does
    write(Simulation(rows=10, shape="criteo"), folder / "criteo.csv")
    find_clock("hour", np.array([14102100.0]))
    part_keys(Cells.of(["https://example.org/"]), "host")
    ctr.LeafEncoder(objective="gbrank", trees=2).fit(log[["price"]], log["position"], groups=log["id"] // 10)

    for suffix, line in _SPARSE_LINES.items():
        path = folder / f"log.{suffix}"
        path.write_text("".join(line.format(int(row % 7 < 2), row % 5) + "\n" for row in range(300)))
        ctr.train(path, {"members": ["ftrl"], "search": False})


def _train_and_score(folder: Path, rows: Any, settings: dict[str, Any]) -> ctr.Model:
    """Train on a frame and use the model in every way. Leaves log.csv and model.ctr in `folder`."""
    rows.to_csv(folder / "log.csv", index=False)
    rows.to_json(folder / "log.jsonl", orient="records", lines=True, date_format="iso")
    rows.to_parquet(folder / "log.parquet")
    model = ctr.train(folder / "log.csv", _ALL_MEMBERS | settings, label="click")
    ctr.save(model, folder / "model.ctr")
    lines = (folder / "log.jsonl").read_bytes().splitlines()[:50]
    first_row = json.loads(lines[0])
    for variant in (ctr.load(folder / "model.ctr", scoring_only=True), ctr.compact(model), model):
        for source in (rows, folder / "log.jsonl", folder / "log.parquet"):
            variant.predict(source)
        variant.predict_one(first_row)
        variant.rank(first_row, [{"ad_id": ad} for ad in rows["ad_id"]])
        variant.rank({}, JsonObjects(lines))
        variant.explanation().importance()
    model.fingerprint = None  # or it would skip these rows, which it has learned
    ctr.evaluate(rows["click"], model.learn(rows), group=rows["user_id"])
    return model
