"""Checks that a model gives the same scores however the rows reach it."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa

import ctr
from ctr.readers import LineParser
from ctr.readers.rows.stream_batches import BatchParser
from ctr.schema import ReadOptions
from ctr.serving.calls import parse


def write_lines(records, path):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def assert_scores_alike(model, records, folder):
    """Score the records with a saved copy of the model, from every kind of input. Return the scores."""
    expected = model.predict(records)
    ctr.save(model, folder / "model.ctr")
    model = ctr.load(folder / "model.ctr")
    frame = pd.DataFrame(records)
    frame.to_csv(folder / "rows.csv", index=False)
    frame.to_parquet(folder / "rows.parquet")
    messages = [json.dumps(record).encode() for record in records]
    header, *lines = (folder / "rows.csv").read_bytes().splitlines(keepends=True)
    batch = pa.RecordBatch.from_pandas(frame)

    def streamed(parser, head, parts):
        rows, faults = parser(model.schema, ReadOptions(), head, "topic").parse(parts, labelled=False)
        assert not faults
        return model.predict_rows(rows)

    scores = {
        "frame": model.predict(frame),
        "CSV": model.predict(folder / "rows.csv"),
        "Parquet": model.predict(folder / "rows.parquet"),
        "JSON Lines": model.predict(write_lines(records, folder / "rows.jsonl")),
        "predict_one": [model.predict_one(record) for record in records],
        "rank": model.rank({}, records),
        "context": [model.rank(record, [{}])[0] for record in records],
        "request": parse("predict", json.dumps({"rows": records}).encode()).score(model).probabilities,
        "messages": streamed(LineParser, messages[0], messages),
        "lines": streamed(LineParser, header + lines[0], lines),
        "batches": streamed(BatchParser, batch, batch),
    }
    for name, found in scores.items():
        np.testing.assert_allclose(found, expected, rtol=1e-5, err_msg=name)
    return expected
