"""A summary in words and tables of text, shared by the terminal and the report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal

from ctr.evaluation.gate import LOSSES, needs_only_order
from ctr.evaluation.summary import Comparison, Evaluation, Slice
from ctr.metrics.estimates import LIFT_DEPTH, MIN_POSITIVES, Estimate

Tone = Literal["good", "bad", "plain", "muted"]

BLANK = "-"
_CHANCE = " A gap of that size could be chance."
NOTABLE_SHIFT = 0.05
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
_MAIN = ("log_loss", "normalized_entropy", "auc", "calibration")
_DIGITS = {"lift": 2, "calibration": 3}
_VERDICT_TONES: dict[str, Tone] = {"better": "good", "worse": "bad", "tie": "plain", "too few": "muted"}


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    tone: Tone = "plain"


@dataclass(frozen=True)
class ReportTable:
    """The first column names the rows. The others hold numbers, but for a last one of words."""

    header: Sequence[str]
    rows: list[list[Cell]]
    ends_in_words: bool = False
    footnote: str = ""


@dataclass(frozen=True)
class Headline:
    title: str
    tone: Tone
    reason: str


def headline(result: Evaluation) -> Headline:
    """The verdict: against the other model if there is one, or else against predicting the average."""
    if result.too_few:
        among = f"; clusters: {result.clusters:,}" if result.clusters else ""
        reason = f"Rows: {result.rows:,}; clicks: {result.positives:,}{among}. Evaluate on more data."
        return Headline("Too little data for a verdict", "muted", reason)
    if comparison := result.comparison:
        return _compared(result, comparison)
    if math.isnan(result.log_loss):
        auc = result.metrics["auc"]
        verdict = "better" if auc.low > 0.5 else "worse" if auc.high < 0.5 else "tie"
        reason, rival = f"Its AUC is {auc.value:.3f}, where guessing scores 0.5.", "a random order"
    else:
        entropy = result.metrics["normalized_entropy"]
        change = (entropy.value - 1, entropy.low - 1, entropy.high - 1)
        verdict = "better" if change[2] < -1e-6 else "worse" if change[1] > 1e-6 else "tie"
        reason, rival = _loss_change(result.name, "log loss", change), "always predicting the average"
    relation = "shows no gain over" if verdict == "tie" else f"is {verdict} than"
    return Headline(
        f"{result.name} {relation} {rival}", _VERDICT_TONES[verdict], reason + _CHANCE * (verdict == "tie")
    )


def _compared(result: Evaluation, comparison: Comparison) -> Headline:
    """What got worse comes first."""
    name, other, verdict = result.name, comparison.against, comparison.verdict
    title = (
        f"A tie between {name} and {other.name}"
        if verdict == "tie"
        else f"{name} is {verdict} than {other.name}"
    )
    if verdict == "too few":
        title = "Too little data for a verdict"
    elif needs_only_order(comparison.worse):
        title = f"{name} ranks worse than {other.name}"
    reasons = []
    for metric in dict.fromkeys((*comparison.worse, *(result.judged or ["log_loss"]))):
        gap, before, words = (
            comparison.differences[metric],
            other.metrics[metric].value,
            METRICS[metric][0].format(k=result.k),
        )
        if metric in LOSSES:
            change = (gap.value / before, gap.low / before, gap.high / before)
            reasons.append(_loss_change(name, words if metric == "brier" else words.lower(), change))
        elif gap.has_interval:
            reasons.append(
                f"{words} {'falls' if gap.value < 0 else 'rises'} from {before:.3f} to "
                f"{before + gap.value:.3f} "
                f"(95% interval of the change: {gap.low:+.4f} to {gap.high:+.4f})."
            )
    is_chance = verdict == "tie" and len(reasons) == 1
    return Headline(title, _VERDICT_TONES[verdict], " ".join(reasons) + _CHANCE * is_chance)


def _loss_change(name: str, loss: str, change: tuple[float, float, float]) -> str:
    low, high = (_change(end) for end in sorted(change[1:], key=abs))
    return f"The {loss} of {name} is {_change(change[0])} (95% interval: {low} to {high})."


def findings(result: Evaluation) -> Iterator[Cell]:
    """What else someone who decides on a release should know."""
    ratio = result.metrics["calibration"]
    named = [(f"{column} = {one.value}", one) for column, found in result.slices.items() for one in found]
    named += [(f"the window from {one.value}", one) for one in result.windows]
    dead = [
        f"{printable(name, 30)} ({one.positives:,} of {one.predicted_rate * one.rows:,.0f})"
        for name, one in named
        if one.is_dead
    ]
    if dead:
        yield Cell(
            f"Hardly any predicted clicks happened for {_listed(dead)}. Check that they are being logged.",
            tone="bad",
        )
    if result.training_rows:
        yield Cell(
            "These look like its training rows, which flatter every figure. Give new rows.", tone="bad"
        )
    elif ratio.has_interval and ratio.low <= 1 <= ratio.high:
        yield Cell("Predicted clicks match observed clicks in total, within chance.", tone="good")
    elif ratio.has_interval:
        amount = f"{abs(ratio.value - 1):.1%} {'more' if ratio.value > 1 else 'fewer'}"
        advice = "" if dead else " Recalibration can correct that."
        yield Cell(f"It predicts {amount} clicks than happened.{advice}", tone="bad")
    if result.comparison and result.metrics["normalized_entropy"].low > 1:
        yield Cell("It is worse than always predicting the average.", tone="bad")
    if worse := [name for name, one in named if one.verdict == "worse"]:
        yield Cell(f"It is worse than the other model for {_listed(worse)}.", tone="bad")
    for bias, amount in (("over", "many"), ("under", "few")):
        if biased := [name for name, one in named if one.bias == bias and not one.is_dead]:
            yield Cell(f"It predicts too {amount} clicks for {_listed(biased)}.", tone="bad")
    if moved := [f"column {shift.column}" for shift in result.shift if shift.change >= NOTABLE_SHIFT]:
        yield Cell(f"Unseen or missing values differ from training in {_listed(moved)}.", tone="bad")
    yield from (Cell(note, tone="muted") for note in result.notes)


def extent(result: Evaluation) -> str:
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
    is_raw = math.isnan(result.log_loss)
    return [name for name in METRICS if name in result.metrics and (not is_raw or needs_only_order([name]))]


def metric_table(result: Evaluation) -> ReportTable:
    comparison, rows = result.comparison, []
    for name in metric_names(result):
        row = [Cell(METRICS[name][0].format(k=result.k)), _estimate(result.metrics[name], name)]
        if comparison:
            gap = comparison.differences.get(name, Estimate())
            row += [_estimate(comparison.against.metrics[name], name), _difference(gap, name)]
        rows.append(row)
    others = [comparison.against.name, "Difference"] if comparison else []
    return ReportTable(["Metric", result.name, *others], rows)


def bin_table(result: Evaluation) -> ReportTable:
    rows = [
        [
            Cell(f"{percent(one.lowest)} to {percent(one.highest)}"),
            *_counts(one.rows, one.positives),
            Cell(percent(one.predicted)),
            Cell(percent(one.observed.value), f"{percent(one.observed.low)} to {percent(one.observed.high)}"),
        ]
        for one in result.bins
    ]
    return ReportTable(["Scores", "Rows", "Clicks", "Predicted", "Observed"], rows)


def chosen_slices(slices: Sequence[Slice], limit: int) -> list[Slice]:
    """At most `limit` slices, in their own order. Those with a finding are chosen first, too few last."""
    chosen = sorted(range(len(slices)), key=lambda at: (not _remarks(slices[at]), slices[at].too_few))[:limit]
    return [slices[at] for at in sorted(chosen)]


def slice_table(title: str, slices: Sequence[Slice], limit: int) -> ReportTable:
    chosen = chosen_slices(slices, limit)
    compared = slices[0].verdict is not None
    names = ("calibration", "normalized_entropy") if compared else _MAIN
    rows = []
    for one in chosen:
        numbers = [_estimate(one.metrics[name], name) for name in names]
        if one.against and one.log_loss_difference:
            theirs = _estimate(one.against.metrics["normalized_entropy"], "normalized_entropy")
            numbers += [theirs, _difference(one.log_loss_difference)]
        remarks = _remarks(one)
        finding = Cell(", ".join(remarks), tone="good" if remarks == ["better"] else "bad")
        if one.too_few:
            numbers = [Cell(BLANK, tone="muted")] * len(numbers)
            finding = finding if remarks else Cell("too few", tone="muted")
        rows.append([Cell(one.value), *_counts(one.rows, one.positives), *numbers, finding])
    titles = [METRICS[name][0] for name in names] + ["The other model's", "Log loss difference"] * compared
    notes = [f"{len(chosen)} of {len(slices)} shown; the JSON form has all."] * (len(chosen) < len(slices))
    return ReportTable([title, "Rows", "Clicks", *titles, "Finding"], rows, True, " ".join(notes))


def by_thinness(slices: Sequence[Slice]) -> tuple[list[Slice], list[Slice]]:
    """Those that say something, and those that are too thin to."""
    is_thin = [one.too_few and not _remarks(one) for one in slices]
    return [one for one, thin in zip(slices, is_thin, strict=True) if not thin], list(
        compress(slices, is_thin)
    )


def thin_note(title: str, thin: Sequence[Slice]) -> str:
    reason = f"under {MIN_POSITIVES} clicks, non-clicks or clusters"
    return f"Too few to judge in {printable(title, 40)} ({reason}): {len(thin)}."


def member_table(result: Evaluation) -> ReportTable:
    rows = [
        [
            Cell(member.name),
            Cell(f"{member.stack_weight:.3f}"),
            *(_estimate(member.metrics[name], name) for name in _MAIN),
            _difference(member.log_loss_difference),
        ]
        for member in result.members
    ]
    rows.append(
        [Cell("stack"), Cell(""), *(_estimate(result.metrics[name], name) for name in _MAIN), Cell("")]
    )
    titles = [METRICS[name][0] for name in _MAIN]
    return ReportTable(["Member", "Stack weight", *titles, "Log loss above stack"], rows)


def shift_table(result: Evaluation, limit: int) -> ReportTable:
    rows = [
        [
            Cell(one.column),
            *(
                Cell(BLANK if math.isnan(share) else f"{share:.1%}")
                for share in (one.unseen, one.training_unseen, one.missing, one.training_missing)
            ),
            Cell("shifted" if one.change >= NOTABLE_SHIFT else "", tone="bad"),
        ]
        for one in result.shift[:limit]
    ]
    header = ["Column", "Unseen here", "Unseen in training", "Missing here", "Missing in training", "Finding"]
    note = f"{limit} of {len(result.shift)} columns, by rise in unseen values or change in missing ones."
    return ReportTable(header, rows, True, note * (len(result.shift) > limit))


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share == 0 or share >= 1e-6 else "<0.0001%"


def printable(text: str, limit: int = 200) -> str:
    """Users' text, cut to length, with control characters spelt out so that they command nothing."""
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:limit])
    return shown + "..." * (len(text) > limit)


def _remarks(one: Slice) -> list[str]:
    words = {"better": "better", "worse": "worse", "over": "predicts high", "under": "predicts low"}
    remarks = [words[claim] for claim in (one.verdict, one.bias) if claim in words]
    return (
        [*remarks[:-1], f"dead: {one.predicted_rate * one.rows:,.0f} predicted"] if one.is_dead else remarks
    )


def _counts(*counts: int) -> list[Cell]:
    return [Cell(f"{count:,}") for count in counts]


def _estimate(estimate: Estimate, name: str) -> Cell:
    if math.isnan(estimate.value):
        return Cell(BLANK, tone="muted")
    return _cell(estimate, f".{_DIGITS.get(name, 5 if estimate.value < 0.1 else 4)}f")


def _difference(gap: Estimate, name: str = "log_loss") -> Cell:
    if math.isnan(gap.value):
        return Cell(BLANK, tone="muted")
    return _cell(gap, f"+z.{_DIGITS.get(name, 6 if 0 < gap.high - gap.low < 1e-4 else 5)}f")


def _cell(estimate: Estimate, shape: str) -> Cell:
    interval = f"{estimate.low:{shape}} to {estimate.high:{shape}}" if estimate.has_interval else ""
    return Cell(f"{estimate.value:{shape}}", interval)


def _change(share: float) -> str:
    return f"{abs(share):.2%} {'lower' if share < 0 else 'higher'}"


def _listed(names: list[str]) -> str:
    return "; ".join(printable(name, 60) for name in names[:3]) + f" and {len(names) - 3} more" * (
        len(names) > 3
    )
