"""Turns the models' choices on a log into estimates of their click rates, and a verdict if the log allows."""

from collections.abc import Sequence

import numpy as np

from ctr.evaluation import inputs
from ctr.evaluation.policy.actions import Actions
from ctr.evaluation.policy.choices import CHOSEN_REWARD, IMPORTANCE, LOGGED_REWARD
from ctr.evaluation.scoring import Scores
from ctr.evaluation.summary import PolicyEstimates, PolicyEvaluation
from ctr.metrics.estimates import MIN_POSITIVES, Difference, Estimate, Verdict
from ctr.metrics.intervals import verdict_of
from ctr.metrics.outcomes import Outcomes
from ctr.metrics.policy import Policy, logged_rate

_HIDDEN_ATTRIBUTE = "a feature that belongs to the action, such as its price, is missing from the candidates."


def evaluate_policy(
    scores: Scores, actions: Actions, names: Sequence[str], unit: str | None
) -> PolicyEvaluation:
    """Judge the first model's choices against the second's, or else against the log's own.

    `names` are those of the models, and `unit` is the column of clusters, if any.
    """
    assert scores.choices is not None
    count = len(scores.label)
    cluster = inputs.id_codes(scores.id_column(unit), unit, count) if unit else None
    weight = np.ones(count) if scores.weight is None else scores.weight
    outcomes, origin = Outcomes.of_rates(scores.label, weight, cluster, scores.are_counts)
    policies = [
        Policy(outcomes, *(own[origin, part] for part in (IMPORTANCE, LOGGED_REWARD, CHOSEN_REWARD)))
        for own in scores.choices.swapaxes(0, 1)
    ]
    has_learned = scores.learned_by
    verdict, difference, obstacle = judge(policies, names, has_learned)
    ours, *theirs = (_estimates(policy, has_reward_model=not has_learned[0]) for policy in policies)
    return PolicyEvaluation(
        **vars(ours),
        logged=logged_rate(outcomes).estimate(),
        verdict=verdict,
        difference=difference,
        obstacle=obstacle,
        against=theirs[0] if theirs else None,
        action=actions.action,
        attributes=actions.attributes,
        candidates=len(actions.keys),
    )


def judge(
    policies: Sequence[Policy], names: Sequence[str], has_learned_rows: Sequence[bool]
) -> tuple[Verdict | None, Difference, str | None]:
    """Compare the first policy with the second, or else with the log.

    Returns the verdict and the gain in click rate; or, in last place, why the log can give neither.
    """
    obstacles = list(filter(None, map(_obstacle, policies, names, has_learned_rows)))
    if obstacles:
        return None, Difference(), obstacles[0]
    ours, *others = policies
    gain = ours.doubly_robust().minus(others[0].doubly_robust() if others else logged_rate(ours.outcomes))
    clicks_lost = Difference(-gain.value, -gain.high, -gain.low)
    return verdict_of(clicks_lost, gain.p_value), gain, None


def _estimates(policy: Policy, has_reward_model: bool) -> PolicyEstimates:
    return PolicyEstimates(
        ips=policy.estimate(policy.inverse_propensity()),
        snips=policy.estimate(policy.self_normalised()),
        dr=policy.estimate(policy.doubly_robust()) if has_reward_model else Estimate(),
        effective_rows=policy.effective_rows,
        mean_importance=policy.mean_importance,
    )


def _obstacle(policy: Policy, name: str, has_learned_rows: bool) -> str | None:
    """Return why the log cannot judge a policy, or None if it can."""
    if has_learned_rows:
        return (
            f"{name} has learned these rows, or some of them, so it would choose what it knows was clicked. "
            "Give rows that it has not seen."
        )
    if policy.outcomes.too_few:
        return f"The log needs at least {MIN_POSITIVES} clicks and as many non-clicks, in as many clusters."
    if policy.effective_rows < policy.rows_needed:
        return (
            f"There is too little overlap: the log seldom chose as {name} would. This click rate needs "
            f"{policy.rows_needed:,.0f} effective rows, not {policy.effective_rows:,.0f}. "
            "Log more, or explore more."
        )
    if not policy.is_covered:
        causes = ["the propensities are wrong for this action", _HIDDEN_ATTRIBUTE]
        if policy.mean_importance < 1:
            causes.insert(0, "there is too little overlap, as it chooses what the log could not have shown")
        return (
            f"The importance weights of {name} average {policy.mean_importance:.2f}, not 1, so the estimates "
            f"are biased. Either {'; or '.join(causes)}"
        )
    if not policy.is_consistent:
        return f"The estimates disagree by more than chance. It seems that {_HIDDEN_ATTRIBUTE}"
    return None
