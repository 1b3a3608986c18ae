"""Off-policy evaluation: how often its intervals hold, what it says of real logs, and what it costs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

import ctr
from benchmarks.harness import datasets, megabytes, run_ctr, scratch, table
from ctr.evaluation import evaluate_model
from ctr.evaluation.policy.verdict import judge
from ctr.metrics.estimates import Estimate
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.policy import Policy
from ctr.simulate import Simulation, offers

ADS = 10
REQUESTS = 100_000  # the population that logs are drawn from
# The simulator's click rate, the rows of a log, and the logging policy's epsilon.
LOGS = ((0.2, 2000, 1.0), (0.2, 20_000, 1.0), (0.2, 20_000, 0.1), (0.02, 20_000, 1.0), (0.02, 100_000, 0.2))


def run(quick: bool) -> str:
    parts = [_coverage(50 if quick else 4000)]
    if (root := datasets()) and (root / "hillstrom").is_dir():
        parts.append(_real(root))
    return "\n\n".join([*parts, _cost(quick)])


def at_random(simulation: Simulation, ads: int) -> pd.DataFrame:
    """A log in which each request showed one of so many ads, at random."""
    shown = np.random.default_rng(simulation.start).integers(ads, size=(simulation.rows, 1))
    return offers(simulation, shown).drop(columns="true_probability").assign(propensity=1 / ads)


def _trained(simulation: Simulation, ads: int) -> ctr.Model:
    return ctr.train(at_random(simulation, ads), {"columns.propensity": "propensity"}, label="click")


@dataclass(frozen=True)
class Population:
    """For each request and ad: the true probability, that of a model, and that of an older model."""

    truth: np.ndarray
    scores: np.ndarray
    old_scores: np.ndarray

    @staticmethod
    def of(click_rate: float) -> "Population":
        world = Simulation(50_000, click_rate=click_rate)
        offered = offers(replace(world, start=world.rows, rows=REQUESTS), range(ADS))
        scores = (_trained(replace(world, rows=rows), ADS).predict(offered) for rows in (world.rows, 3000))
        return Population(*(each.reshape(-1, ADS) for each in (offered.true_probability.to_numpy(), *scores)))

    def rate(self, choice: np.ndarray, epsilon: float = 0.0) -> np.ndarray:
        """Each request's true click rate, under a policy that explores around this choice."""
        return (1 - epsilon) * self.truth[np.arange(REQUESTS), choice] + epsilon * self.truth.mean(axis=1)

    def equal_to(self, rate: float) -> np.ndarray:
        """Choices that earn this rate: the best ad in the first requests, and the worst in the others."""
        best, worst = self.truth.argmax(axis=1), self.truth.argmin(axis=1)
        gains = np.cumsum(self.rate(best) - self.rate(worst)) / REQUESTS
        return np.where(self.rate(worst).mean() + gains <= rate, best, worst)

    def policies(
        self, rows: int, epsilon: float, choices: list[np.ndarray], random: np.random.Generator
    ) -> list[Policy]:
        """Draw a log of the older model, and return each of the `choices` as that log shows it."""
        request = random.integers(REQUESTS, size=rows)
        usual = self.old_scores[request].argmax(axis=1)
        shown = np.where(random.random(rows) < epsilon, random.integers(ADS, size=rows), usual)
        propensity = epsilon / ADS + (1 - epsilon) * (shown == usual)
        outcomes = Outcomes(random.random(rows) < self.truth[request, shown])
        reward = self.scores[request, shown]
        return [
            Policy(
                outcomes, (each[request] == shown) / propensity, reward, self.scores[request, each[request]]
            )
            for each in choices
        ]


def _coverage(logs: int) -> str:
    populations = {click_rate: Population.of(click_rate) for click_rate in {log[0] for log in LOGS}}
    lines = []
    for click_rate, rows, epsilon in LOGS:
        figures = np.mean(list(_trials(populations[click_rate], rows, epsilon, logs)), axis=0)
        shares = (f"{share:.1%}" for share in figures[1:])
        lines.append((f"{click_rate:.0%}", f"{rows:,}", f"{epsilon:g}", f"{figures[0]:,.0f}", *shares))
    header = (
        "Click rate", "Rows", "Epsilon", "Effective rows", "Covered: IPS", "SNIPS", "DR",
        "Called different: equal model", "Equal to the log", "No verdict",
    )  # fmt: skip
    return f"Each line is {logs:,} synthetic logs of {ADS} ads.\n\n{table(header, lines, 0)}"


def _trials(population: Population, rows: int, epsilon: float, logs: int) -> Iterator[tuple[float, ...]]:
    ours = population.scores.argmax(axis=1)
    truth = population.rate(ours).mean()
    logged = population.rate(population.old_scores.argmax(axis=1), epsilon).mean()
    choices = [ours, population.equal_to(truth), population.equal_to(logged)]
    random = np.random.default_rng(0)
    for _ in range(logs):
        policy, equal, equal_to_log = population.policies(rows, epsilon, choices, random)
        statistics = policy.inverse_propensity(), policy.self_normalised(), policy.doubly_robust()
        covered = (each.low <= truth <= each.high for each in map(policy.estimate, statistics))
        verdicts = [judge(pair, "ab", (False, False))[0] for pair in ([policy, equal], [equal_to_log])]
        different = (verdict in ("better", "worse") for verdict in verdicts)
        yield policy.effective_rows, *covered, *different, verdicts[0] is None


def _real(root: Path) -> str:
    def with_interval(estimate: Estimate) -> str:
        return f"{estimate.value:.2%} ({estimate.low:.2%} to {estimate.high:.2%})"

    lines = []
    for name, label, action in (("hillstrom", "visit", "segment"), ("open-bandit", "click", "item_id")):
        train, test = (pd.read_csv(root / name / f"{part}.csv") for part in ("train", "test"))
        if name == "hillstrom":
            train, test = (rows.assign(propensity_score=1 / 3) for rows in (train, test))
        model = ctr.train(train, {"columns.propensity": "propensity_score"}, label=label)
        policy = evaluate_model(model, test, action=action).policy
        estimates = map(with_interval, (policy.logged, policy.dr))
        lines.append(
            (f"`{name}`", policy.candidates, *estimates, f"{policy.effective_rows:,.0f}", policy.verdict)
        )
    return table(("Log", "Actions", "As logged", "Doubly robust", "Effective rows", "Verdict"), lines)


def _cost(quick: bool) -> str:
    ads = 80
    lines = []
    with scratch() as folder:
        ctr.save(_trained(Simulation(50_000), ads), folder / "model.ctr")
        for rows in (2000,) if quick else (100_000, 1_000_000):
            at_random(Simulation(rows, start=50_000), ads).to_csv(folder / "log.csv", index=False)
            command = ("evaluate", folder / "model.ctr", folder / "log.csv", "--json")
            plain = run_ctr(*command)
            choosing = run_ctr(*command, "--action", "ad_id")
            memory = map(megabytes, (choosing.peak_memory, plain.peak_memory))
            lines.append((f"{rows:,}", f"{choosing.wall:.0f} s", f"{plain.wall:.1f} s", *memory))
    header = (f"Rows of {ads} candidates", "Time", "Without `--action`", "Peak memory", "Without `--action`")
    return table(header, lines, 0)
