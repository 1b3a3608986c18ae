"""Turns an evaluation into sentences and tables of text, which the terminal and the HTML report share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ctr.evaluation.gate import LOSS_METRICS, needs_only_order
from ctr.evaluation.summary import Comparison, Evaluation, NamedMetrics, Slice
from ctr.metrics.estimates import HARDLY_RANKS, LIFT_DEPTH, MIN_POSITIVES, Estimate

Tone = Literal["good", "bad", "plain", "muted"]

BLANK = "-"
NOTABLE_SHIFT = 0.05
"""A column is marked as shifted if its `Shift.change` is at least this."""
METRICS = {
    "log_loss": ("Log loss", "How far the probabilities are from what happened. Lower is better."),
    "normalized_entropy": (
        "Normalized entropy",
        "Log loss over that of always predicting the average. Below 1 is useful.",
    ),
    "auc": ("AUC", "The chance that a click outscores a non-click. 0.5 is guessing; 1 is perfect."),
    "pr_auc": ("PR-AUC", "Average precision. Guessing scores the click rate; higher is better."),
    "lift": (f"Lift, top {LIFT_DEPTH:.0%}", "The click rate of the best-scored rows, over the average."),
    "calibration": ("Calibration", "Predicted clicks over observed clicks. 1 is right."),
    "calibration_error": (
        "Calibration error",
        "The mean gap between predicted and observed rates. Chance alone puts it above 0.",
    ),
    "brier": ("Brier score", "The mean squared error of the probabilities. Lower is better."),
    "grouped_auc": ("Grouped AUC", "AUC within each group that has both a click and a non-click."),
    "ndcg": ("NDCG@{k}", "How near the top of its group each click is ranked. 1 is perfect."),
    "mrr": ("MRR", "One over the rank of a group's first click, on average. 1 is perfect."),
}
"""Each metric's title and explanation, in the order in which they are shown."""
_MAIN_METRICS = ("log_loss", "normalized_entropy", "auc", "calibration")
# The metrics that are always shown with the same number of decimal places.
_FIXED_DECIMALS = {"lift": 2, "calibration": 3}
VERDICT_TONES: dict[str, Tone] = {"better": "good", "worse": "bad", "tie": "plain", "too few": "muted"}
_COULD_BE_CHANCE = " A gap of that size could be chance."
_TOO_LITTLE_DATA = "Too little data for a verdict"


@dataclass(frozen=True)
class ReportCell:
    """A piece of text, with its confidence interval if it is a number, and a tone that sets its colour."""

    text: str
    interval: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class ReportTable:
    """A table whose first column names the rows. The rest are numbers, except the last if `ends_in_words`."""

    header: Sequence[str]
    rows: list[list[ReportCell]]
    ends_in_words: bool = False
    footnote: str = ""


@dataclass(frozen=True)
class Headline:
    """A verdict in words, and the figures that it rests on."""

    title: str
    tone: Tone
    reason: str


def headline(result: Evaluation) -> Headline:
    """Return the verdict against the baseline or, if there is none, against a model that knows nothing."""
    verdict = _verdict(result)
    within = result.metrics.get("grouped_auc")
    if within and within.has_interval and "grouped_auc" not in result.judged:
        return replace(verdict, reason=f"{verdict.reason} Its AUC within groups is {within.value:.3f}.")
    return verdict


def _verdict(result: Evaluation) -> Headline:
    if result.too_few:
        clusters = f"; clusters: {result.clusters:,}" if result.clusters else ""
        reason = f"Rows: {result.rows:,}; clicks: {result.positives:,}{clusters}. Evaluate on more data."
        return Headline(_TOO_LITTLE_DATA, "muted", reason)
    if result.comparison:
        return _comparison_headline(result, result.comparison)
    if _has_raw_scores(result):
        baseline = "a random order"
        auc = result.metrics["auc"]
        is_better = auc.low > 0.5
        is_worse = auc.high < 0.5
        reason = f"Its AUC is {auc.value:.3f}, where guessing scores 0.5."
    else:
        baseline = "always predicting the average"
        entropy = result.metrics["normalized_entropy"]
        change = Estimate(entropy.value - 1, entropy.low - 1, entropy.high - 1)
        is_better = change.high < -1e-6
        is_worse = change.low > 1e-6
        reason = _loss_sentence(result.name, "log loss", change)
    if is_better:
        return Headline(f"{result.name} is better than {baseline}", "good", reason)
    if is_worse:
        return Headline(f"{result.name} is worse than {baseline}", "bad", reason)
    return Headline(f"{result.name} shows no gain over {baseline}", "plain", reason + _COULD_BE_CHANCE)


def _comparison_headline(result: Evaluation, comparison: Comparison) -> Headline:
    """Return the verdict of a comparison. Its reason gives the metrics that got worse first."""
    name = result.name
    baseline = comparison.against
    verdict = comparison.verdict
    if verdict == "too few":
        title = _TOO_LITTLE_DATA
    elif verdict == "tie":
        title = f"A tie between {name} and {baseline.name}"
    elif needs_only_order(comparison.worse):
        title = f"{name} ranks worse than {baseline.name}"
    else:
        title = f"{name} is {verdict} than {baseline.name}"
    sentences = []
    for metric in dict.fromkeys((*comparison.worse, *(result.judged or ["log_loss"]))):
        difference = comparison.differences[metric]
        before = baseline.metrics[metric].value
        metric_title = _metric_title(metric, result.k)
        if metric in LOSS_METRICS:
            change = Estimate(difference.value / before, difference.low / before, difference.high / before)
            loss_name = metric_title if metric == "brier" else metric_title.lower()  # Brier is a surname
            sentences.append(_loss_sentence(name, loss_name, change))
        elif difference.has_interval:
            moves = "falls" if difference.value < 0 else "rises"
            sentences.append(
                f"{metric_title} {moves} from {before:.3f} to {before + difference.value:.3f} "
                f"(95% interval of the change: {difference.low:+.4f} to {difference.high:+.4f})."
            )
    reason = " ".join(sentences)
    if verdict == "tie" and len(sentences) == 1:
        reason += _COULD_BE_CHANCE
    return Headline(title, VERDICT_TONES[verdict], reason)


def _loss_sentence(model_name: str, loss_name: str, change: Estimate) -> str:
    """Describe a relative change in a loss. The end of the interval that is nearer to 0 comes first."""
    near, far = (_relative_change(end) for end in sorted((change.low, change.high), key=abs))
    amount = _relative_change(change.value)
    return f"The {loss_name} of {model_name} is {amount} (95% interval: {near} to {far})."


def findings(result: Evaluation) -> Iterator[ReportCell]:
    """Yield the sentences that someone who decides on a release should read after the headline."""
    slices = [
        (f"{column} = {slice_.value}", slice_)
        for column, column_slices in result.slices.items()
        for slice_ in column_slices
    ]
    slices += [(f"the window from {window.value}", window) for window in result.windows]
    dead = [
        f"{printable(name, 30)} ({slice_.positives:,} of {slice_.predicted_rate * slice_.rows:,.0f})"
        for name, slice_ in slices
        if slice_.is_dead
    ]
    if dead:
        yield _bad(
            f"Hardly any predicted clicks happened for {_short_list(dead)}. Check that they are being logged."
        )
    ratio = result.metrics["calibration"]
    if result.training_rows:
        yield _bad("These look like its training rows, which flatter every figure. Give new rows.")
    elif ratio.has_interval and ratio.low <= 1 <= ratio.high:
        yield ReportCell("Predicted clicks match observed clicks in total, within chance.", tone="good")
    elif ratio.has_interval:
        amount = f"{abs(ratio.value - 1):.1%} {'more' if ratio.value > 1 else 'fewer'}"
        advice = "" if dead else " Recalibration can correct that."
        yield _bad(f"It predicts {amount} clicks than happened.{advice}")
    if result.comparison and result.metrics["normalized_entropy"].low > 1:
        yield _bad("It is worse than always predicting the average.")
    within = result.metrics.get("grouped_auc")
    if within and within.has_interval and within.value < HARDLY_RANKS:
        yield _bad(
            f"It hardly ranks: within a group its AUC is {within.value:.2f}, where guessing scores 0.5."
        )
    if worse := [name for name, slice_ in slices if slice_.verdict == "worse"]:
        yield _bad(f"It is worse than the other model for {_short_list(worse)}.")
    standing_out = [(name, slice_) for name, slice_ in slices if slice_.stands_out and not slice_.is_dead]
    for bias, amount in (("over", "many"), ("under", "few")):
        if biased := [name for name, slice_ in standing_out if slice_.bias == bias]:
            yield _bad(f"It predicts too {amount} clicks for {_short_list(biased)}.")
    if shifted := [f"column {shift.column}" for shift in result.shift if shift.change >= NOTABLE_SHIFT]:
        yield _bad(f"Unseen or missing values differ from training in {_short_list(shifted)}.")
    for note in result.notes:
        yield ReportCell(note, tone="muted")


def data_summary(result: Evaluation) -> str:
    """Return one line that counts the rows, clicks, groups and clusters."""
    parts = [
        f"{result.rows:,} rows",
        f"{result.positives:,} clicks",
        f"click rate {percent(result.click_rate)}",
    ]
    if result.groups:
        parts.append(f"{result.groups:,} groups")
    if result.clusters:
        parts.append(f"intervals allow for {result.clusters:,} clusters")
    return ", ".join(parts)


def metric_names(result: Evaluation) -> list[str]:
    """Return the names of the metrics to show, in order. Raw scores have only the ranking metrics."""
    names = [name for name in METRICS if name in result.metrics]
    return [name for name in names if needs_only_order([name])] if _has_raw_scores(result) else names


def metric_table(result: Evaluation) -> ReportTable:
    """Return the table of overall metrics. A comparison adds the baseline's, and the differences."""
    comparison = result.comparison
    header = ["Metric", result.name]
    if comparison:
        header += [comparison.against.name, "Difference"]
    rows = []
    for name in metric_names(result):
        row = [ReportCell(_metric_title(name, result.k)), _metric_cell(result, name)]
        if comparison:
            difference = comparison.differences.get(name, Estimate())
            row += [_metric_cell(comparison.against, name), _difference_cell(difference, name)]
        rows.append(row)
    return ReportTable(header, rows)


def bin_table(result: Evaluation) -> ReportTable:
    """Return the table of calibration bins."""
    rows = []
    for bin_ in result.bins:
        observed = bin_.observed
        rows.append(
            [
                ReportCell(f"{percent(bin_.lowest)} to {percent(bin_.highest)}"),
                *_count_cells(bin_.rows, bin_.positives),
                ReportCell(percent(bin_.predicted)),
                ReportCell(percent(observed.value), f"{percent(observed.low)} to {percent(observed.high)}"),
            ]
        )
    return ReportTable(["Scores", "Rows", "Clicks", "Predicted", "Observed"], rows)


def chosen_slices(slices: Sequence[Slice], limit: int) -> list[Slice]:
    """Return at most `limit` slices, in their original order.

    Slices with a finding are chosen first, and those with too few clicks last.
    """
    by_priority = sorted(
        range(len(slices)), key=lambda index: (not _remarks(slices[index]), slices[index].too_few)
    )
    return [slices[index] for index in sorted(by_priority[:limit])]


def slice_table(title: str, slices: Sequence[Slice], limit: int) -> ReportTable:
    """Return a table of at most `limit` slices. `title` heads the column of their names."""
    chosen = chosen_slices(slices, limit)
    is_comparison = slices[0].verdict is not None
    names = ("calibration", "normalized_entropy") if is_comparison else _MAIN_METRICS
    rows = []
    for slice_ in chosen:
        numbers = [_metric_cell(slice_, name) for name in names]
        if slice_.against and slice_.log_loss_difference:
            numbers.append(_metric_cell(slice_.against, "normalized_entropy"))
            numbers.append(_difference_cell(slice_.log_loss_difference))
        remarks = _remarks(slice_)
        finding = ReportCell(", ".join(remarks), tone="good" if remarks == ["better"] else "bad")
        if slice_.too_few:
            numbers = [ReportCell(BLANK, tone="muted")] * len(numbers)
            if not remarks:
                finding = ReportCell("too few", tone="muted")
        rows.append(
            [ReportCell(slice_.value), *_count_cells(slice_.rows, slice_.positives), *numbers, finding]
        )
    titles = [_metric_title(name) for name in names]
    if is_comparison:
        titles += ["The other model's", "Log loss difference"]
    footnote = ""
    if len(chosen) < len(slices):
        footnote = f"{len(chosen)} of {len(slices)} shown; the JSON form has all."
    header = [title, "Rows", "Clicks", *titles, "Finding"]
    return ReportTable(header, rows, ends_in_words=True, footnote=footnote)


def separate_thin(slices: Sequence[Slice]) -> tuple[list[Slice], list[Slice]]:
    """Return the informative slices, and the thin ones, which have too little data and no finding."""
    informative = []
    thin = []
    for slice_ in slices:
        if slice_.too_few and not _remarks(slice_):
            thin.append(slice_)
        else:
            informative.append(slice_)
    return informative, thin


def thin_note(title: str, thin: Sequence[Slice]) -> str:
    """Return a sentence that counts the thin slices of a column."""
    reason = f"under {MIN_POSITIVES} clicks, non-clicks or clusters"
    return f"Too few to judge in {printable(title, 40)} ({reason}): {len(thin)}."


def member_table(result: Evaluation) -> ReportTable:
    """Return a table with a row for each member, and a last row for the whole stack."""
    rows = [
        [
            ReportCell(member.name),
            ReportCell(f"{member.stack_weight:.3f}"),
            *(_metric_cell(member, name) for name in _MAIN_METRICS),
            _difference_cell(member.log_loss_difference),
        ]
        for member in result.members
    ]
    stack_metrics = [_metric_cell(result, name) for name in _MAIN_METRICS]
    rows.append([ReportCell("stack"), ReportCell(""), *stack_metrics, ReportCell("")])
    titles = [_metric_title(name) for name in _MAIN_METRICS]
    return ReportTable(["Member", "Stack weight", *titles, "Log loss above stack"], rows)


def shift_table(result: Evaluation, limit: int) -> ReportTable:
    """Return a table of the `limit` columns that have shifted most since training."""
    rows = []
    for shift in result.shift[:limit]:
        shares = (shift.unseen, shift.training_unseen, shift.missing, shift.training_missing)
        numbers = [ReportCell(BLANK if math.isnan(share) else f"{share:.1%}") for share in shares]
        finding = _bad("shifted" if shift.change >= NOTABLE_SHIFT else "")
        rows.append([ReportCell(shift.column), *numbers, finding])
    header = ["Column", "Unseen here", "Unseen in training", "Missing here", "Missing in training", "Finding"]
    total = len(result.shift)
    footnote = ""
    if total > limit:
        footnote = f"{limit} of {total} columns, by rise in unseen values or change in missing ones."
    return ReportTable(header, rows, ends_in_words=True, footnote=footnote)


def with_interval_column(table: ReportTable) -> ReportTable:
    """Return a table with one more column, which holds the interval of each row's last number.

    A line has room for only one interval: that of the metric or, in a comparison, of the difference.
    """
    rows = [[*row, ReportCell(row[-1].interval, tone="muted")] for row in table.rows]
    return ReportTable([*table.header, "95% interval"], rows, ends_in_words=True)


def percent(share: float) -> str:
    """Format a share as a percentage with three significant digits."""
    return f"{100 * share:.3g}%" if share == 0 or share >= 1e-6 else "<0.0001%"


def printable(text: str, limit: int = 200) -> str:
    """Return a user's text cut to `limit` characters, with control characters escaped for safe display."""
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:limit])
    return f"{shown}..." if len(text) > limit else shown


def _has_raw_scores(result: Evaluation) -> bool:
    """Return whether the scores were not probabilities, which leaves the log loss undefined."""
    return math.isnan(result.log_loss)


def _metric_title(name: str, k: int | None = None) -> str:
    title, _ = METRICS[name]
    return title.format(k=k)


def _remarks(slice_: Slice) -> list[str]:
    """Return a slice's findings as short phrases: first its verdict, and then its bias."""
    remarks: list[str] = []
    if slice_.verdict in ("better", "worse"):
        remarks.append(slice_.verdict)
    if slice_.is_dead:
        remarks.append(f"dead: {slice_.predicted_rate * slice_.rows:,.0f} predicted")
    elif slice_.stands_out:
        remarks.append("predicts high" if slice_.bias == "over" else "predicts low")
    return remarks


def _bad(text: str) -> ReportCell:
    return ReportCell(text, tone="bad")


def _count_cells(*counts: int) -> list[ReportCell]:
    return [ReportCell(f"{count:,}") for count in counts]


def _metric_cell(measured: NamedMetrics, name: str) -> ReportCell:
    estimate = measured.metrics[name]
    decimals = _FIXED_DECIMALS.get(name, 5 if estimate.value < 0.1 else 4)
    return _estimate_cell(estimate, f".{decimals}f")


def _difference_cell(difference: Estimate, name: str = "log_loss") -> ReportCell:
    decimals = _FIXED_DECIMALS.get(name, 6 if 0 < difference.high - difference.low < 1e-4 else 5)
    return _estimate_cell(difference, f"+z.{decimals}f")  # "z" shows a negative zero as +0


def _estimate_cell(estimate: Estimate, format_spec: str) -> ReportCell:
    if math.isnan(estimate.value):
        return ReportCell(BLANK, tone="muted")
    interval = (
        f"{estimate.low:{format_spec}} to {estimate.high:{format_spec}}" if estimate.has_interval else ""
    )
    return ReportCell(f"{estimate.value:{format_spec}}", interval)


def _relative_change(share: float) -> str:
    return f"{abs(share):.2%} {'lower' if share < 0 else 'higher'}"


def _short_list(names: list[str]) -> str:
    """Join the first three names, and count the rest."""
    shown = "; ".join(printable(name, 60) for name in names[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown
