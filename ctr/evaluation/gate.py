"""Decides whether one model is better than another, from the paired differences of their metrics."""

from collections.abc import Mapping, Sequence

from ctr.errors import SettingError, suggest
from ctr.metrics.estimates import Difference, Verdict
from ctr.metrics.intervals import ALPHA

LOSS_METRICS = ("log_loss", "normalized_entropy", "brier")
"""The metrics for which lower is better."""
GROUPED_METRICS = ("grouped_auc", "ndcg", "mrr")
RANKING_METRICS = ("auc", "pr_auc", "lift", *GROUPED_METRICS)
"""The metrics that need only the order of the scores. Higher is better."""
_GUARD_METRICS = ("auc", "ndcg")
"""The metrics that must not be worse when the caller names none."""


def checked_metrics(given: str | Sequence[str], has_group: bool) -> tuple[str, ...]:
    """Return the distinct, canonical names in a `metric` option. Raise if one cannot be judged."""
    spellings = [given] if isinstance(given, str) else given
    names = tuple(dict.fromkeys(spelling.strip().lower().replace("-", "_") for spelling in spellings))
    known = [*LOSS_METRICS, *RANKING_METRICS]
    for name in names:
        if name not in known:
            raise SettingError(f"`metric` cannot be {name!r}; {suggest(name, known)}")
        if name in GROUPED_METRICS and not has_group:
            raise SettingError(f"{name} is measured within groups: give `group`")
    return names


def needs_only_order(metrics: Sequence[str]) -> bool:
    """Return whether there is at least one metric, and all of them are ranking metrics."""
    return bool(metrics) and set(metrics).issubset(RANKING_METRICS)


def judge(differences: Mapping[str, Difference], metrics: Sequence[str]) -> tuple[Verdict, tuple[str, ...]]:
    """Return the verdict on a model against a baseline, and the metrics that are significantly worse.

    The model is worse if any of `metrics` is significantly worse, and better if all are significantly
    better. If `metrics` is empty, log loss is judged, and the guard metrics must also not be worse.

    Equal models are called worse at most 5% of the time: the significance level is divided among the
    tests, and each counts only one side of its two-sided p-value.
    """
    judged = list(metrics) or ["log_loss"]
    guards = [] if metrics else [name for name in _GUARD_METRICS if name in differences]
    if not all(differences[name].has_interval for name in judged):
        return "too few", ()

    def gain(name: str) -> float:
        return -differences[name].value if name in LOSS_METRICS else differences[name].value

    levels = dict.fromkeys(judged, ALPHA / len(judged)) | dict.fromkeys(guards, ALPHA / (1 + len(guards)))
    worse = tuple(name for name in levels if gain(name) < 0 and differences[name].p_value < levels[name])
    if worse:
        return "worse", worse
    if all(gain(name) > 0 and differences[name].p_value < ALPHA for name in judged):
        return "better", ()
    return "tie", ()
