"""Renders an evaluation for a notebook: its verdict, its findings and one table."""

from ctr._core.notebook import html_summary
from ctr.evaluation.report import policy_wording, wording
from ctr.evaluation.summary import Evaluation


def render_notebook(result: Evaluation) -> str:
    """Return a small piece of HTML. Slices, windows and charts are left to the report."""
    html = ""
    if policy := result.policy:
        headline = policy_wording.headline(result, policy)
        html += _section(headline, [policy_wording.assumptions(policy)], policy_wording.table(result, policy))
    sentences = [*(finding.text for finding in wording.findings(result)), wording.data_summary(result)]
    return html + _section(wording.headline(result), sentences, wording.metric_table(result))


def _section(headline: wording.Headline, sentences: list[str], table: wording.ReportTable) -> str:
    table = wording.with_interval_column(table)
    rows = [[cell.text for cell in row] for row in table.rows]
    return html_summary(headline.title, [headline.reason, *sentences], table.header, rows)
