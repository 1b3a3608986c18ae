"""A synthetic log of requests, in which articles come and go and readers tire of what they have seen."""

import numpy as np
import pandas as pd

START = 1_736_121_600
SHOWN = 5
KEYS = [["article"], ["user", "article"]]
SMALL = {"search": False, "members": ["gbdt", "ftrl"], "gbdt.trees": 60, "leaves.trees": 8, "memory": "64MB"}


def news(requests, seed=0):
    """Each request shows five of the last ten articles, and one of them is clicked: the new, the unseen,
    the appealing and the cheapest are likelier. A request's prices share a level that says nothing."""
    random = np.random.default_rng(seed)
    second = np.cumsum(random.integers(1, 60, requests))
    newest = second // 900 + 10
    age = random.random((requests, 10)).argsort(axis=1)[:, :SHOWN]
    article = newest[:, None] - age
    user = np.broadcast_to(random.integers(60, size=(requests, 1)), article.shape)
    seen = pd.DataFrame({"user": user.ravel(), "article": article.ravel()}).duplicated().to_numpy()
    discount = random.normal(0, 0.1, article.shape)
    appeal = random.normal(0, 0.7, article.max() + 1)[article] - 0.25 * age - 1.5 * seen.reshape(age.shape)
    chosen = (appeal + 8 * discount + random.gumbel(size=age.shape)).argmax(axis=1)
    return pd.DataFrame(
        {
            "click": (np.arange(SHOWN) == chosen[:, None]).ravel().astype(int),
            "request": [f"r{number}" for number in np.arange(requests).repeat(SHOWN)],
            "time": pd.to_datetime(START + second.repeat(SHOWN), unit="s").astype(str),
            "user": [f"u{number}" for number in user.ravel()],
            "article": [f"a{number}" for number in article.ravel()],
            "price": np.exp(random.normal(3, 1, (requests, 1)) - discount).ravel().round(2),
        }
    )


def as_events(log):
    """Impressions, and clicks that come half a minute later, in order of time."""
    shown = log.drop(columns="click").assign(event="impression", id=[f"i{row}" for row in log.index])
    clicks = shown.loc[log.click == 1, ["id", "time"]].assign(event="click")
    clicks["time"] = (pd.to_datetime(clicks.time) + pd.Timedelta("30s")).astype(str)
    return pd.concat([shown, clicks]).sort_values("time", kind="stable")
