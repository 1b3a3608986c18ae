"""The stream's alerts, evaluated by Prometheus's own promtool."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

ALERTS = Path(__file__).parents[2] / "pipelines/streaming/alerts.yml"
pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


@pytest.mark.parametrize("counter", ["lost_events", "bad_files", "overflow_impressions"])
@pytest.mark.parametrize(
    ("values", "fires"),
    [
        pytest.param("0x60 stale _x119 500x100", True, id="lost in an outage"),
        pytest.param("500x60 stale _x119 500x100", False, id="an outage with no new loss"),
        pytest.param("0x180 500x100", True, id="lost while running"),
        pytest.param("500x170 0x9 20x100", True, id="lost after the state was reset"),
    ],
)
def test_lost_events_raise_an_alert_for_an_hour(counter, values, fires, tmp_path):
    count = 'count(ALERTS{alertname="CtrEventsLost", alertstate="firing"}) or vector(0)'
    checks = [
        {"expr": count, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": int(expected)}]}
        for minute, expected in ((50, False), (185, fires), (230, fires), (250, False))
    ]
    series = {"series": f'ctr_stream_{counter}_total{{job="ctr-stream"}}', "values": values}
    test = {"interval": "1m", "input_series": [series], "promql_expr_test": checks}
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    done = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "test.json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
