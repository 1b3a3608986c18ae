"""Train once, then let a stream of impressions and delayed clicks keep a served model fresh.

    python pipelines/streaming/run.py [--rows N] [--out FOLDER]

The events are synthetic, and drift. Needs the `serve` extra. For your own traffic, give `ctr stream`
your log or topic with --follow, and leave both commands running.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from ctr.evaluation.metrics import log_loss
from ctr.simulate import Simulation, frame, write, write_events

CTR = [sys.executable, "-m", "ctr"]
DRIFT = 1.0


def ask(url: str, body: str | None = None) -> dict:
    request = Request(url, body and body.encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000, help="impressions to stream")
    parser.add_argument("--out", type=Path, default=Path("out/streaming"))
    options = parser.parse_args()
    rows, out = options.rows, options.out
    past, first, events, state = out / "past.csv", out / "first.ctr", out / "events.jsonl", out / "state"
    if state.exists():
        parser.error(f"{state} holds an earlier run; remove it, or give another --out")
    out.mkdir(parents=True, exist_ok=True)

    write(Simulation(rows // 5, drift=DRIFT), past)
    write_events(Simulation(rows, start=rows // 5, drift=DRIFT), events)
    future = frame(Simulation(1000, start=rows // 5 + rows, drift=DRIFT))
    request = f'{{"rows": {future.drop(columns="click").to_json(orient="records")}}}'
    subprocess.run([*CTR, "train", past, "--label", "click", "--epochs", "1", "-o", first], check=True)

    # The server needs a model to start with, which a stream publishes even if it has nothing to read.
    stream = [*CTR, "stream", first, "--state", state, "--window", "30m"]
    subprocess.run([*stream, "-"], input=b"", stdout=subprocess.DEVNULL, check=True)
    serve = [*CTR, "serve", state / "model.ctr", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = address(server)
            before = log_loss(future.click, ask(f"{url}/predict", request)["probabilities"])
            subprocess.run([*stream, events, "--refresh-rows", str(max(rows // 3, 1000))], check=True)
            learned = json.loads((state / "status.json").read_text())["rows"]
            while ask(f"{url}/health")["model"]["rows_learned"] < learned:
                time.sleep(0.1)
            after = log_loss(future.click, ask(f"{url}/predict", request)["probabilities"])
        finally:
            server.terminate()
    print(f"Served log loss on the next {len(future):,} impressions: {before:.4f} before, {after:.4f} after")


def address(server: subprocess.Popen) -> str:
    """Where the server says that it is listening."""
    for line in server.stderr:
        print(line, end="", file=sys.stderr)
        if found := re.search(r" at (http://\S+)", line):
            return found[1]
    sys.exit("The server did not start.")


if __name__ == "__main__":
    main()
