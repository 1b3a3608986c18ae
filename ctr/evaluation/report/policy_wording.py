"""Turns an off-policy evaluation into the sentences and the table that the terminal and the report share."""

import math

from ctr.evaluation.report.wording import (
    BLANK,
    VERDICT_TONES,
    Headline,
    ReportCell,
    ReportTable,
    percent,
    printable,
)
from ctr.evaluation.summary import Evaluation, PolicyEvaluation
from ctr.metrics.estimates import Estimate

_ESTIMATES = {"dr": "Doubly robust", "snips": "Self-normalised", "ips": "Inverse propensity"}
_MOST_ATTRIBUTES = 12


def headline(result: Evaluation, policy: PolicyEvaluation) -> Headline:
    """Return the verdict on the model's choices, or why there is none."""
    if policy.verdict is None:
        return Headline(f"No verdict on what {result.name} would earn", "muted", policy.obstacle or "")
    baseline = result.comparison.against.name if result.comparison else "the logged policy"
    titles = {
        "better": f"{result.name} would get more clicks than {baseline}",
        "worse": f"{result.name} would get fewer clicks than {baseline}",
        "tie": f"The log shows no difference in clicks between {result.name} and {baseline}",
    }
    before = policy.against.dr if policy.against else policy.logged
    gain = policy.difference
    reason = (
        f"The click rate would go from {_rate(before.value)} to {_rate(policy.dr.value)} "
        f"(95% interval of the change: {100 * gain.low:+.3g} to {100 * gain.high:+.3g} points)."
    )
    return Headline(titles[policy.verdict], VERDICT_TONES[policy.verdict], reason)


def assumptions(policy: PolicyEvaluation) -> str:
    """Say what the model chose among, and which columns were taken to change with its choice."""
    shown = ", ".join(printable(name, 30) for name in policy.attributes[:_MOST_ATTRIBUTES])
    more = " and more" * (len(policy.attributes) > _MOST_ATTRIBUTES)
    with_it = f", each with its own {shown}{more}" if shown else ""
    return (
        f"In every row the model chose among {policy.candidates:,} values of {printable(policy.action, 60)}"
        f"{with_it}. All other columns stayed as they were logged."
    )


def table(result: Evaluation, policy: PolicyEvaluation) -> ReportTable:
    """Return the estimated click rates. The model's are in the last column."""
    header = ["Click rate", result.name]
    policies = [policy.against, policy] if policy.against else [policy]
    if result.comparison:
        header.insert(1, result.comparison.against.name)
    rows = [[ReportCell("As logged"), *(_cell(policy.logged) for _ in policies)]]
    for name, title in _ESTIMATES.items():
        rows.append([ReportCell(title), *(_cell(getattr(each, name)) for each in policies)])
    rows.append(
        [ReportCell("Effective rows"), *(ReportCell(f"{each.effective_rows:,.0f}") for each in policies)]
    )
    return ReportTable(header, rows)


def _cell(estimate: Estimate) -> ReportCell:
    if math.isnan(estimate.value):
        return ReportCell(BLANK, tone="muted")
    interval = f"{_rate(estimate.low)} to {_rate(estimate.high)}" if estimate.has_interval else ""
    return ReportCell(_rate(estimate.value), interval)


def _rate(share: float) -> str:
    """A doubly robust estimate from few rows may be below 0."""
    return "-" * (share < 0) + percent(abs(share))
