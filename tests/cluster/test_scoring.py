import socket

import numpy as np
import pandas as pd
import pytest

import ctr
from ctr import cluster as on
from ctr.evaluation import evaluate_model
from ctr.readers import open_source
from ctr.readers.io.files import find_files
from ctr.schema import ReadOptions


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
def test_scores_match_one_machine_in_order(cluster, stack_file, log, tmp_path, name):
    rows, path, model = pd.read_csv(log), tmp_path / name, ctr.load(stack_file)
    rows.to_parquet(path, row_group_size=500) if "parquet" in name else rows.to_csv(path, index=False)
    np.testing.assert_array_equal(on.predict(cluster, model, [path, log]), model.predict([path, log]))


def test_evaluation_matches_one_machine(cluster, stack_file, log):
    model, options = ctr.load(stack_file), {"by": ["device"], "group": "user_id", "time": "timestamp"}
    there = on.evaluate(cluster, model, log, against=model, **options)
    assert there.to_json() == evaluate_model(model, log, against=model, **options).to_json()


@pytest.mark.parametrize("in_memory", [False, True])
def test_skipped_rows_are_reported_once_as_on_one_machine(
    cluster, stack_file, log, tmp_path, caplog, in_memory
):
    rows, model = pd.read_csv(log), ctr.load(stack_file)
    rows.loc[100::700, "timestamp"] = "soon"
    rows.to_csv(path := tmp_path / "log.csv", index=False)
    here, there = (
        open_source(rows if in_memory else path, ReadOptions(skip_bad_rows=True)) for _ in range(2)
    )
    model.predict(here)
    told = caplog.messages
    caplog.clear()
    on.predict(cluster, model, there)
    assert there.skips == here.skips
    assert there.skips.rows == len(rows[100::700])
    assert [message for message in caplog.messages if message.startswith("Skip")] == told


@pytest.fixture
def bucket(monkeypatch):
    """A mock S3 server on loopback: its client, and the URL for a key."""
    server_module, boto3 = pytest.importorskip("moto.server"), pytest.importorskip("boto3")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(socket, "getfqdn", lambda name="": "localhost")  # the server would ask DNS
    server = server_module.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host = "{}:{}".format(*server.get_host_and_port())
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", endpoint_url=f"http://{host}", region_name="us-east-1", **keys)
    client.create_bucket(Bucket="logs")
    yield client, f"s3://dummy:dummy@logs/{{}}?scheme=http&endpoint_override={host}&region=us-east-1".format
    server.stop()


def test_workers_read_s3(cluster, bucket, log):
    client, url = bucket
    for day in (1, 2):
        client.put_object(Bucket="logs", Key=f"days/{day}.csv", Body=log.read_bytes())
    settings = {"members": ["ftrl"], "search": False}
    model = on.train(cluster, url("days"), settings, label="click", shards=3)
    assert model.summary.rows == 12_000
    np.testing.assert_array_equal(on.predict(cluster, model, url("days/2.csv")), model.predict(log))


def test_an_s3_folder_may_have_an_escape_in_its_name(bucket, log):
    client, url = bucket
    client.put_object(Bucket="logs", Key="site=x%2Fy/1.csv", Body=log.read_bytes())
    (file,) = find_files(url("site=x%2Fy"))
    with file.open() as stream:
        assert stream.read() == log.read_bytes()
