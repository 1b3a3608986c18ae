"""Choosing: what exploring earns as new ads arrive, what it adds to `/rank`, and how uncertainty falls."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit, logit

import ctr
from benchmarks.harness import scratch, table
from benchmarks.loopback import Client, post, server
from ctr.model.choosing import ChoiceRule
from ctr.simulate import Simulation, frame, offers

AD_COLUMNS = ["ad_id", "campaign", "price"]
FIRST_ADS = 4
FIRST_ROWS = 10_000
BATCH = 2000  # requests between two rounds of learning
BATCHES_AN_AD = 5  # between two arrivals
APPEAL_SPREAD = 0.5  # in logits
EXPLORATIONS = (None, {"epsilon": 0.05}, {"temperature": 0.1})
OPTIONS = {
    "`top`, `value`": {"top": 3, "value": "bid"},
    "And epsilon": {"top": 3, "value": "bid", "explore": {"epsilon": 0.05}, "seed": 7},
    "And temperature": {"top": 3, "value": "bid", "explore": {"temperature": 0.1}, "seed": 7},
}

Market = Callable[[Simulation, ArrayLike], pd.DataFrame]


def run(quick: bool) -> str:
    model = ctr.train(frame(Simulation(50_000)), label="click")
    return "\n\n".join(
        [_earnings(1 if quick else 8, 3 if quick else 60), _overhead(model, quick), _errors(model)]
    )


def _records(rows: pd.DataFrame) -> list[dict]:
    return json.loads(rows.to_json(orient="records"))


def creatives(requests: Simulation, ads: ArrayLike) -> pd.DataFrame:
    """Like `offers`, for versions of one ad. They differ only by an appeal that no column shows."""
    ad = np.broadcast_to(ads, (requests.rows, np.shape(ads)[-1]))
    offered = offers(requests, np.zeros(ad.shape))
    appeal = np.random.default_rng(requests.world).normal(0, APPEAL_SPREAD, 100)
    truth = expit(logit(offered.true_probability) + appeal[ad.ravel()])
    draw = np.random.default_rng((requests.world, requests.start)).random(len(truth))
    return offered.assign(
        ad_id=np.char.add("ad", ad.ravel().astype(str)), true_probability=truth, click=1 * (draw < truth)
    )


def _earnings(worlds: int, batches: int) -> str:
    lines = []
    for name, market in (("Versions of one ad", creatives), ("The simulator's", offers)):
        rates = np.array([_click_rates(market, world, batches) for world in range(worlds)])
        for explore, own in zip(EXPLORATIONS, rates.T, strict=True):
            gains = own / rates[:, 0] - 1
            summary = f"{own.sum() / rates[:, 0].sum() - 1:+.1%} ({gains.min():+.1%} to {gains.max():+.1%})"
            gain = (summary, f"{np.count_nonzero(gains > 0)} of {worlds}") if explore else ("", "")
            lines.append(
                (name, f"`{json.dumps(explore)}`" if explore else "None", f"{own.mean():.2%}", *gain)
            )
    return table(("Ads", "`explore`", "True click rate", "Gain", "Worlds that gain"), lines, 2)


def _click_rates(market: Market, number: int, batches: int) -> list[float]:
    """For each way to explore, the mean true probability of what a model shows while it learns from that."""
    world = Simulation(FIRST_ROWS, world=number, seed=number, click_rate=0.1)
    first_log = market(world, np.random.default_rng(0).integers(FIRST_ADS, size=(FIRST_ROWS, 1)))
    first = ctr.train(first_log.drop(columns="true_probability"), label="click")
    models = [first.copy() for _ in EXPLORATIONS]
    earned = np.zeros(len(models))
    for batch in range(batches):
        ads = FIRST_ADS + batch // BATCHES_AN_AD
        offered = market(replace(world, rows=BATCH, start=FIRST_ROWS + batch * BATCH), range(ads))
        for index, (model, explore) in enumerate(zip(models, EXPLORATIONS, strict=True)):
            # This is `Model.choose`, with a whole batch scored at once.
            chosen = [
                ChoiceRule.of(top=1, explore=explore, seed=f"{batch} {request}")
                .choose(scores, {}, [], "")
                .order[0]
                for request, scores in enumerate(model.predict(offered).reshape(BATCH, ads))
            ]
            shown = offered.iloc[ads * np.arange(BATCH) + chosen]
            model.learn(shown)
            earned[index] += shown.true_probability.mean() / batches
    return earned.tolist()


def _overhead(model: ctr.Model, quick: bool) -> str:
    """The kinds of request take turns on one connection, so that a slow spell of the machine hits all."""
    rows = frame(Simulation(1000, start=50_000))
    context = _records(rows.drop(columns=AD_COLUMNS))[0]
    lines = []
    with scratch() as folder:
        ctr.save(model, folder / "model.ctr")
        with server(folder / "model.ctr") as (port, _):
            for count in (10, 100, 1000):
                candidates = _records(rows[AD_COLUMNS].assign(bid=rows.scroll_depth).head(count))
                kinds = [
                    post("rank", context=context, candidates=candidates, **own)
                    for own in ({}, *OPTIONS.values())
                ]
                client = Client(port)
                asyncio.run(client.send(iter(kinds * (20 if quick else 1500))))
                assert not client.failed
                plain, *others = np.median(np.reshape(client.seconds, (-1, len(kinds))), axis=0)
                lines.append(
                    (f"{count:,}", f"{1e3 * plain:.2f} ms", *(f"{each / plain - 1:+.1%}" for each in others))
                )
    return table(("Candidates", "`/rank` with no options", *OPTIONS), lines, 0)


def _errors(model: ctr.Model) -> str:
    shown = frame(Simulation(50_000)).ad_id.value_counts()
    later = frame(Simulation(50_000, start=50_000, truth=True))
    later["probability"] = model.predict(later)
    later["uncertainty"] = model.uncertainty(later)
    later["error"] = abs(later.probability - later.true_probability)
    bands = pd.cut(
        later.ad_id.map(shown).fillna(0), (-1, 0, 9, 99, np.inf), labels=("0", "1 to 9", "10 to 99", "100 up")
    )
    lines = [
        (
            band,
            f"{rows.uncertainty.mean():.3f}",
            f"{rows.error.mean():.3f}",
            f"{(rows.error < rows.uncertainty).mean():.0%}",
        )
        for band, rows in later.groupby(bands, observed=True)
    ]
    return table(("Times the ad was seen", "Mean uncertainty", "Mean error", "Errors within it"), lines)
