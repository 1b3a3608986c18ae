"""The verdict on one model against another, from their paired differences."""

from collections.abc import Mapping, Sequence

from ctr.errors import SettingError, suggest
from ctr.metrics.estimates import Difference, Verdict
from ctr.metrics.intervals import ALPHA

LOSSES = ("log_loss", "normalized_entropy", "brier")
GROUPED = ("grouped_auc", "ndcg", "mrr")
ORDERS = ("auc", "pr_auc", "lift", *GROUPED)
"""The metrics that need only the order of the scores. Higher is better."""
_GUARDS = ("auc", "ndcg")


def checked_metrics(given: str | Sequence[str], has_group: bool) -> tuple[str, ...]:
    words = [given] if isinstance(given, str) else given
    names = tuple(dict.fromkeys(word.strip().lower().replace("-", "_") for word in words))
    for name in names:
        if name not in (*LOSSES, *ORDERS):
            raise SettingError(f"`metric` cannot be {name!r}; {suggest(name, [*LOSSES, *ORDERS])}")
        if name in GROUPED and not has_group:
            raise SettingError(f"{name} is measured within groups: give `group`")
    return names


def needs_only_order(metrics: Sequence[str]) -> bool:
    return bool(metrics) and set(metrics).issubset(ORDERS)


def judge(differences: Mapping[str, Difference], metrics: Sequence[str]) -> tuple[Verdict, tuple[str, ...]]:
    """The verdict, and the metrics that are worse beyond chance.

    It is better if all of `metrics` are. With none, log loss is judged, and the ranking must not be worse.
    Equal models are called worse under 5% of the time: each test of a fall has one side of its share of that.
    """
    judged = list(metrics) or ["log_loss"]
    guards = [] if metrics else [name for name in _GUARDS if name in differences]
    if not all(differences[name].has_interval for name in judged):
        return "too few", ()

    def moved(name: str, direction: int, level: float) -> bool:
        gap = differences[name]
        return gap.p_value < level and gap.value * (-1 if name in LOSSES else 1) * direction > 0

    levels = dict.fromkeys(guards, ALPHA / (1 + len(guards))) | dict.fromkeys(judged, ALPHA / len(judged))
    if worse := tuple(name for name in (*judged, *guards) if moved(name, -1, levels[name])):
        return "worse", worse
    return "better" if all(moved(name, 1, ALPHA) for name in judged) else "tie", ()
