"""Do the intervals hold, and what do they cost beside scikit-learn's AUC?"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy.special import expit

from ctr._core.threads import default_threads
from ctr.evaluation import evaluate

# Click rate, the intercept that gives it, and the rows of one simulated test set.
SETTINGS = {"20%": (-1.65, 5_000), "0.5%": (-5.79, 40_000)}
GROUP_SIZE = 20


def simulate(rng: np.random.Generator, rows: int, intercept: float) -> dict[str, np.ndarray]:
    """Two equally good models, each the true logit plus its own noise, and users who differ."""
    user = np.arange(rows) // GROUP_SIZE
    seen = rng.normal(intercept, 0.87, rows)
    truth = expit(seen + rng.normal(0, 0.5, user[-1] + 1)[user])
    first, second = expit(seen + rng.normal(0, 0.5, (2, rows)))
    return {"label": rng.random(rows) < truth, "first": first, "second": second, "user": user}


def true_metrics(intercept: float, population: int) -> dict[str, float]:
    """Each metric on a far larger sample than any trial's."""
    data = simulate(np.random.default_rng(0), population, intercept)
    return {
        name: found.value
        for name, found in evaluate("label", "first", data=data, group="user").metrics.items()
    }


def trial(intercept: float, rows: int, truth: dict[str, float], number: int) -> dict[str, bool]:
    """Whether each interval holds the true value, and whether a gap is claimed."""
    rng = np.random.default_rng([1, number])
    data, by = simulate(rng, rows, intercept), {"site": rng.zipf(1.5, rows) % 12}
    result = evaluate("label", "first", data=data, against="second", group="user", by=by)
    return {
        f"`{name}` covered": found.low <= truth[name] <= found.high for name, found in result.metrics.items()
    } | {
        "Equal models called different": result.comparison.verdict != "tie",
        "... on AUC": result.comparison.differences["auc"].p_value < 0.05,
        "... in any of 12 slices": any(one.verdict in ("better", "worse") for one in result.slices["site"]),
    }


def coverage(pool: Executor, trials: int, population: int) -> list[dict[str, float]]:
    """For each setting, the share of trials with each outcome. Each trial has its own seed."""
    truths = [pool.submit(true_metrics, intercept, population) for intercept, _ in SETTINGS.values()]
    runs = [
        pool.map(partial(trial, *setting, truth.result()), range(trials), chunksize=20)
        for setting, truth in zip(SETTINGS.values(), truths, strict=True)
    ]
    return [tally(list(run)) for run in runs]


def tally(outcomes: list[dict[str, bool]]) -> dict[str, float]:
    return {name: np.mean([one[name] for one in outcomes]) for name in outcomes[0]}


def cost(tool: str, rows: int) -> tuple[float, float]:
    """CPU seconds, and the peak memory of the whole process in GB. Runs in a process of its own."""
    if tool == "roc_auc_score":
        from sklearn.metrics import roc_auc_score as measure
    else:
        measure = evaluate
    rng = np.random.default_rng(0)
    score = expit(rng.normal(SETTINGS["20%"][0], 1, rows))
    label = rng.random(rows) < score
    start = time.process_time()
    measure(label, score)
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak / 1e9


def run(quick: bool) -> str:
    trials, population, rows = (40, 1_000_000, 500_000) if quick else (2_000, 20_000_000, 10_000_000)
    # The fork server is started from a fresh interpreter, so its children inherit no peak from this one.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        costs = {tool: pool.submit(cost, tool, rows).result() for tool in ("evaluate", "roc_auc_score")}
    with ProcessPoolExecutor(default_threads(), context) as pool:
        shares = coverage(pool, trials, population)
    lines = [
        f"95% intervals on {trials:,} synthetic test sets, clustered by user. "
        f"Chance moves a share by up to {196 * (0.05 * 0.95 / trials) ** 0.5:.1f} points.",
        "",
        "| | " + " | ".join(f"{rate} clicks, {size:,} rows" for rate, (_, size) in SETTINGS.items()) + " |",
        "|---|---|---|",
        *(f"| {name} | " + " | ".join(f"{share[name]:.1%}" for share in shares) + " |" for name in shares[0]),
        "",
        f"| {rows:,} synthetic scores | CPU seconds | Against scikit-learn | Peak memory |",
        "|---|---|---|---|",
    ]
    titles = {"evaluate": "`evaluate`: 8 metrics with intervals", "roc_auc_score": "`roc_auc_score` alone"}
    for tool, (seconds, peak) in costs.items():
        ratio = seconds / costs["roc_auc_score"][0]
        lines.append(f"| {titles[tool]} | {seconds:.2f} | {ratio:.2f}x | {peak:.2f} GB |")
    return "\n".join(lines)
