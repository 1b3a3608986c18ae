from types import SimpleNamespace

import numpy as np
import pytest

import ctr
from ctr.simulate import Simulation, offers

QUICK = {"search": False, "gbdt.trees": 60, "columns.propensity": "propensity"}
ADS = 5
CHANCES = np.array([0.4, 0.25, 0.15, 0.1, 0.1])


def logged(requests):
    """Every ad for each request, and a log of one of them. Which ad is likeliest depends on the request."""
    offered = offers(requests, range(ADS))
    draw = np.random.default_rng(requests.start).choice(ADS, requests.rows, p=CHANCES)
    shown = (draw + offered.position[::ADS].to_numpy()) % ADS
    log = offered.iloc[ADS * np.arange(requests.rows) + shown].drop(columns="true_probability")
    return offered, log.assign(propensity=CHANCES[draw]).reset_index(drop=True), shown


@pytest.fixture(scope="session")
def market():
    """A synthetic log with propensities, and two models of an earlier one: a stack and a weak one."""
    past = logged(Simulation(8000))[1]
    offered, log, shown = logged(Simulation(6000, start=8000))
    model = ctr.train(past, QUICK, label="click")
    weak = ctr.train(past.head(300), {"members": ["ftrl"], "columns.propensity": "propensity"}, label="click")
    return SimpleNamespace(past=past, offered=offered, log=log, shown=shown, model=model, weak=weak, ads=ADS)
