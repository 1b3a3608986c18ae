"""The recipes for MLflow, on a local database, and for Spark, in local mode. They need the recipes extra."""

import shutil
import sqlite3
import sys
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import ctr
from tests.pipelines.running import RECIPES, run


@pytest.mark.skipif(not find_spec("mlflow"), reason="needs MLflow")
def test_mlflow_gives_back_the_model_its_scores_and_its_metrics(ads, stack_file, tmp_path):
    test = ads[1]
    test.to_csv(tmp_path / "test.csv", index=False)
    command = [sys.executable, RECIPES / "mlflow/run.py", stack_file, "test.csv"]
    printed = run(
        *command, cwd=tmp_path, MLFLOW_TRACKING_URI="sqlite:///runs.db", MLFLOW_DISABLE_TELEMETRY="true"
    )

    model = ctr.load(stack_file)
    scores = model.predict(test)
    *_, first_scores, version = printed.splitlines()
    assert list(map(float, first_scores.split()[2:])) == scores[:3].tolist()
    assert version.endswith(model.version)
    with closing(sqlite3.connect(tmp_path / "runs.db")) as runs:
        metrics, params = (
            dict(runs.execute(f"SELECT key, value FROM {name}")) for name in ("metrics", "params")
        )
    assert metrics["log_loss"] == pytest.approx(log_loss(test.click, scores))
    assert params["gbdt.trees"] == "40"


@pytest.mark.skipif(not (find_spec("pyspark") and shutil.which("java")), reason="needs Spark and Java")
@pytest.mark.parametrize("slate", [None, "page"])
def test_spark_gives_the_models_own_scores(ads, tmp_path, slate):
    def as_in_a_warehouse(log):
        """Ids that a float would round, with gaps; native times and lists; and slates that lie apart."""
        ad = log.ad_id.str.removeprefix("ad").astype("Int64") + 2**62
        return log.assign(
            ad_id=ad.where(log.id % 50 > 0),
            timestamp=pd.to_datetime(log.timestamp).dt.as_unit("us"),
            interests=log.interests.str.split("|"),
            page=log.id // 4,
        ).sample(frac=1, random_state=0)

    train, test = map(as_in_a_warehouse, ads)
    spec = {"members": ["gbdt", "ftrl"], "search": False, "gbdt.trees": 40, "columns.slate": slate}
    model = ctr.train(train, spec, label="click")
    ctr.save(model, tmp_path / "model.ctr")
    test.to_parquet(tmp_path / "rows.parquet", index=False)
    settings = ["spark.ui.enabled=false", "spark.sql.execution.arrow.maxRecordsPerBatch=1000"]
    command = [
        "spark-submit",
        "--master",
        "local[1]",
        *(word for each in settings for word in ("--conf", each)),
    ]
    command += [RECIPES / "spark/run.py", "model.ctr", "rows.parquet", "scored.parquet"]
    run(*command, cwd=tmp_path, SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost")

    scored = pd.read_parquet(tmp_path / "scored.parquet").set_index("id")
    assert len(scored) == len(test)
    np.testing.assert_array_equal(scored.probability[test.id], model.predict(test))
