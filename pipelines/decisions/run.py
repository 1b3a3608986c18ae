"""Close the loop: serve with exploration, log, keep learning, and judge a challenger without serving it.

    python pipelines/decisions/run.py [--requests N] [--out FOLDER]

The requests are synthetic, so the estimate can be set beside the challenger's true click rate, which no real
log could give. Needs the `serve` extra.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd

import ctr
from ctr.simulate import Simulation, offers

CTR = [sys.executable, "-m", "ctr"]
ADS = 10
AD_COLUMNS = ["ad_id", "campaign", "price"]
HIDDEN = ["click", "true_probability"]  # what the server must not be told
PERIODS = 3


def ask(server: HTTPConnection, path: str, body: dict | None = None) -> dict:
    server.request("POST" if body else "GET", path, body and json.dumps(body).encode())
    return json.load(server.getresponse())


def serve_requests(server: HTTPConnection, offered: pd.DataFrame) -> pd.DataFrame:
    """Have the server choose one ad for each request, and return the log that an ad server would keep."""
    candidates = offered[AD_COLUMNS].head(ADS).to_dict("records")
    contexts = json.loads(offered[::ADS].drop(columns=AD_COLUMNS + HIDDEN).to_json(orient="records"))
    choosing = {"candidates": candidates, "top": 1, "explore": {"epsilon": 0.3}}
    replies = [ask(server, "/rank", {"context": each, "seed": each["id"], **choosing}) for each in contexts]
    shown = offered.iloc[[ADS * request + reply["order"][0] for request, reply in enumerate(replies)]]
    return shown.drop(columns="true_probability").assign(
        propensity=[reply["propensities"][0] for reply in replies],
        model_version=[reply["model_version"] for reply in replies],
    )


def train(logs: list[Path], model: Path, *options: str) -> None:
    roles = ["--label", "click", "--propensity", "propensity", "--ignore", "model_version"]
    subprocess.run([*CTR, "train", *logs, *roles, *options, "-o", model], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=15_000, help="requests in each of three periods")
    parser.add_argument("--out", type=Path, default=Path("out/decisions"))
    options = parser.parse_args()
    requests, out = options.requests, options.out
    state = out / "state"
    if state.exists():
        parser.error(f"{state} holds an earlier run; remove it, or give another --out")
    served = out / "served"
    served.mkdir(parents=True, exist_ok=True)
    logs = [out / "random.csv", *(served / f"{period}.csv" for period in range(1, PERIODS + 1))]

    # The first model is a linear one, from a short log of ads that were shown at random.
    random_ads = np.random.default_rng(0).integers(ADS, size=(1000, 1))
    first_log = offers(Simulation(1000), random_ads).drop(columns="true_probability")
    first_log.assign(propensity=1 / ADS, model_version="random").to_csv(logs[0], index=False)
    train(logs[:1], out / "first.ctr", "--members", "ftrl")

    stream = [*CTR, "stream", out / "first.ctr", "--state", state]
    subprocess.run([*stream, "-"], input=b"", stdout=subprocess.DEVNULL, check=True)
    serve = [*CTR, "serve", state / "model.ctr", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found for line in process.stderr if (found := re.search(r":(\d+) \(see", line)))[1]
            for period in range(1, PERIODS + 1):
                server = HTTPConnection("127.0.0.1", int(port))
                while ask(server, "/health")["model_version"] != ctr.load(state / "model.ctr").version:
                    time.sleep(0.1)
                offered = offers(Simulation(requests, start=1000 + (period - 1) * requests), range(ADS))
                log = serve_requests(server, offered)
                log.to_csv(logs[period], index=False)
                version = log.model_version.iloc[0]
                print(f"Period {period}: {log.click.mean():.2%} clicked, served by {version}")
                subprocess.run([*stream, served], stdout=subprocess.DEVNULL, check=True)
        finally:
            process.terminate()

    # The challenger must not learn the log that judges it.
    challenger = out / "challenger.ctr"
    train(logs[:-1], challenger)
    evaluate = [*CTR, "evaluate", challenger, logs[-1], "--action", "ad_id", "--json"]
    policy = json.loads(subprocess.run(evaluate, stdout=subprocess.PIPE, check=True).stdout)["policy"]
    chosen = ctr.load(challenger).predict(offered).reshape(-1, ADS).argmax(axis=1)
    truth = offered.true_probability.to_numpy()[ADS * np.arange(requests) + chosen].mean()
    print(f"The challenger against the log: {policy['verdict'] or policy['obstacle']}")
    print(
        "Estimated {value:.2%} ({low:.2%} to {high:.2%}), true {truth:.2%}".format(
            **policy["dr"], truth=truth
        )
    )


if __name__ == "__main__":
    main()
