"""Metrics within each value of a column or window of time, with tests corrected for the number of slices."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from ctr._core.durations import seconds
from ctr.errors import SettingError
from ctr.evaluation.inputs import MISSING, Coded
from ctr.evaluation.summary import Bias, NamedMetrics, Slice
from ctr.metrics import losses
from ctr.metrics.estimates import MIN_POSITIVES, Estimate
from ctr.metrics.intervals import ALPHA, Statistic, holm, verdict_of
from ctr.metrics.outcomes import Outcomes, partition
from ctr.metrics.ranking import Ranking
from ctr.metrics.reliability import bias_p_value, overall_corrections
from ctr.readers.inference.integers import is_quantity
from ctr.readers.inference.names import Hint

MAX_SLICES = 200
"""This many of a column's most frequent values get a slice each. The rest are pooled in one more."""
MAX_WINDOWS = 2000
# A column with at most this many distinct values is never cut into bins.
_MAX_UNBINNED_VALUES = 24
_BINS = 10
# At most this many rows are used to decide whether whole numbers are quantities or ids.
_SAMPLED_ROWS = 200_000

_MINUTE = 60
_HOUR = 3600
_DAY = 86400
_ROUND_WINDOWS = (1, 10, _MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR, _DAY)


@dataclass(frozen=True)
class Slicing:
    """A division of the rows into slices, which are reported in the order of their codes.

    Attributes:
        codes: The slice of each row, as uint8 or uint16.
        names: The name of each slice.
        starts: For windows of time, the start of each in epoch seconds.
    """

    codes: np.ndarray
    names: list[str]
    starts: list[float] | None = None


def by_column(name: str, column: Coded, label: np.ndarray) -> Slicing:
    """Slice rows by a column: into bins if it has many values of a quantity, and otherwise by value."""
    if len(column.names) <= _MAX_UNBINNED_VALUES or Hint.ID.ends(name):
        return _by_value(column)
    # Trying a few values first avoids converting every value of a column of text.
    if not np.isfinite(_distinct_numbers(column, _MAX_UNBINNED_VALUES)).all():
        return _by_value(column)
    distinct = _distinct_numbers(column, len(column.names))
    if np.isnan(distinct).any() or np.abs(distinct).max() >= 2**53:  # text, or too long for a float64
        return _by_value(column)
    values = np.append(distinct, np.nan)[column.codes]
    step = len(label) // _SAMPLED_ROWS + 1
    has_fractions = (distinct % 1).any()
    if has_fractions or Hint.QUANTITY.is_in(name) or is_quantity(values[::step], label[::step].astype(float)):
        return _by_quantile(values)
    return _by_value(column)


def _by_quantile(values: np.ndarray) -> Slicing:
    """Cut numbers into bins of about equal size, from the lowest. Rows with no number come last."""
    present = np.sort(values[~np.isnan(values)])
    if not len(present):
        return Slicing(np.zeros(len(values), np.uint8), [MISSING])
    highest = np.unique(present[np.arange(1, _BINS + 1) * (len(present) - 1) // _BINS])
    lowest = np.append(present[0], present[present.searchsorted(highest[:-1], "right")])
    # Show as many digits as it takes to tell the bins apart.
    digits = next((n for n in range(6, 17) if len({f"{end:.{n}g}" for end in highest}) == len(highest)), 17)
    names = [
        f"{low:.{digits}g} to {high:.{digits}g}" if low < high else f"{low:.{digits}g}"
        for low, high in zip(lowest.tolist(), highest.tolist(), strict=True)
    ]
    return Slicing(highest.searchsorted(values).astype(np.uint8), [*names, MISSING])


def _by_value(column: Coded) -> Slicing:
    """Give the most frequent values a slice each, followed by one for the rest and one for missing values.

    The choice does not look at the labels, so it biases no test.
    """
    counts = np.bincount(np.add(column.codes, 1, dtype=np.int64), minlength=len(column.names) + 1)[1:]
    value_count = np.count_nonzero(counts)
    kept = np.argsort(-counts, kind="stable")[: min(value_count, MAX_SLICES)]
    names = [_value_name(column.names[code]) for code in kept.tolist()]
    slice_of_code = np.full(len(counts) + 1, len(kept), np.uint8)
    slice_of_code[kept] = np.arange(len(kept))
    slice_of_code[-1] = len(kept) + 1  # the code of a missing value is -1
    pooled_name = f"({value_count - len(kept):,} rarer values)"
    return Slicing(slice_of_code[column.codes], [*names, pooled_name, MISSING])


def by_time(time: np.ndarray, window: float | str | timedelta | None, positives: int) -> Slicing:
    """Slice rows into windows of time that are aligned to the UTC epoch. Rows with no time come last.

    If `window` is None, its length is chosen from the span of the times and the number of `positives`.
    """
    first, last = float(np.fmin.reduce(time)), float(np.fmax.reduce(time))
    if math.isnan(first):
        return Slicing(np.zeros(len(time), np.uint8), [MISSING], [math.nan])
    width = _default_window(last - first, positives) if window is None else seconds(window)
    if not 1 <= width <= 1e10:
        raise SettingError(f"a window must be from a second to 300 years long, not {window!r}")
    if (last - first) / width >= MAX_WINDOWS:
        raise SettingError(
            f"a window of {width:g} s gives these rows over {MAX_WINDOWS:,} windows; raise `every`"
        )
    first_window = math.floor(first / width)
    starts = [index * width for index in range(first_window, math.floor(last / width) + 1)]
    codes = time / width
    np.floor(codes, out=codes)
    codes -= first_window
    codes[np.isnan(codes)] = len(starts)
    time_format = "%Y-%m-%d"
    if width % _DAY:
        time_format += " %H:%M"
    if width % _MINUTE:
        time_format += ":%S"
    names = [datetime.fromtimestamp(start, UTC).strftime(time_format) for start in starts]
    return Slicing(codes.astype(np.uint16), [*names, MISSING], [*starts, math.nan])


def evaluate_slices(
    outcomes: Outcomes,
    score: np.ndarray,
    against: np.ndarray | None,
    slicings: list[Slicing],
    is_raw: bool,
    calibration: Estimate,
) -> list[tuple[Slice, ...]]:
    """Return the slices of each slicing, each measured, and tested for bias and against any baseline.

    Holm's correction spans the slices of all the slicings, including those with too few clicks to test.
    If `calibration`, that of all the rows, shows a bias, each slice is also tested with that bias taken out.
    """
    is_biased = calibration.has_interval and not calibration.low <= 1 <= calibration.high
    corrections = overall_corrections(outcomes, score) if is_biased and slicings else []
    measured: list[tuple[int, Slice]] = []  # each slice, after the index of its slicing
    bias_p_values = []
    own_bias_p_values = []
    loss_p_values = []
    for index, slicing in enumerate(slicings):
        for code, rows in partition(slicing.codes):
            slice_outcomes = outcomes.take(rows)
            slice_score = score[rows]
            slice_against = None if against is None else against[rows]
            slice_ = _measure_slice(slicing.names[code], slice_outcomes, slice_score, slice_against, is_raw)
            if slicing.starts:
                slice_ = replace(slice_, start=slicing.starts[code])
            measured.append((index, slice_))
            bias_p_values.append(math.nan if is_raw else bias_p_value(slice_outcomes, slice_score))
            corrected_scores = [correct(slice_score) for correct in corrections]
            own_bias_p_values.append(_own_bias_p_value(slice_, slice_outcomes, corrected_scores))
            loss_p_values.append(slice_.log_loss_difference.p_value if slice_.log_loss_difference else 1)

    corrected_bias = holm(bias_p_values)
    corrected_own_bias = holm(own_bias_p_values)
    corrected_loss = holm(loss_p_values)
    judged: list[list[Slice]] = [[] for _ in slicings]
    for test, (index, slice_) in enumerate(measured):
        bias = "too few" if math.isnan(bias_p_values[test]) else _bias(slice_, corrected_bias[test])
        difference = slice_.log_loss_difference
        verdict = verdict_of(difference, corrected_loss[test]) if difference else None
        stands_out = bias in ("over", "under") and bool(corrected_own_bias[test] < ALPHA)
        judged[index].append(replace(slice_, bias=bias, verdict=verdict, stands_out=stands_out))
    return [tuple(slices) for slices in judged]


def main_metrics(loss: Statistic, score: np.ndarray) -> dict[str, Estimate]:
    """Return the four metrics that every slice and member has, given the log loss of `score`."""
    outcomes = loss.outcomes
    return {
        "log_loss": loss.estimate(),
        "normalized_entropy": losses.normalized_entropy(loss).estimate(),
        "auc": Ranking(outcomes, score).auc().estimate(),
        # Raw scores have no log loss, and no calibration either.
        "calibration": losses.calibration(outcomes, score).estimate() if loss.influence else Estimate(),
    }


def _measure_slice(
    name: str, outcomes: Outcomes, score: np.ndarray, against: np.ndarray | None, is_raw: bool
) -> Slice:
    """Return a slice with its metrics. Its bias and verdict are decided later, with all the other slices."""
    loss = Statistic(outcomes) if is_raw else losses.log_loss(outcomes, score)
    slice_ = Slice(
        metrics=main_metrics(loss, score),
        value=name,
        rows=outcomes.impressions,
        positives=outcomes.positives,
        click_rate=outcomes.click_rate,
        predicted_rate=math.nan if is_raw else outcomes.mean(lambda chunk: score[chunk]),
        too_few=outcomes.too_few,
    )
    if against is None or is_raw:
        return slice_
    baseline_loss = losses.log_loss(outcomes, against)
    baseline = {
        "log_loss": baseline_loss.estimate(),
        "normalized_entropy": losses.normalized_entropy(baseline_loss).estimate(),
    }
    return replace(slice_, against=NamedMetrics(baseline), log_loss_difference=loss.minus(baseline_loss))


def _own_bias_p_value(slice_: Slice, outcomes: Outcomes, corrected_scores: list[np.ndarray]) -> float:
    """Test whether a slice's bias remains, in the same direction, after every correction of all the rows."""
    p_values = [0.0]
    for score in corrected_scores:
        error = outcomes.mean(score.__getitem__) - slice_.click_rate
        remains = error * (slice_.predicted_rate - slice_.click_rate) > 0
        p_values.append(bias_p_value(outcomes, score) if remains else 1.0)
    return float(np.max(p_values))


def _bias(slice_: Slice, p_value: float) -> Bias:
    if p_value >= ALPHA:
        return "too few" if slice_.too_few else "none"
    return "over" if slice_.predicted_rate > slice_.click_rate else "under"


def _distinct_numbers(column: Coded, count: int) -> np.ndarray:
    """Return a column's first `count` distinct values as floats, with NaN for any that is not a number."""
    import pandas as pd

    names = pd.Series([column.names[code] for code in range(count)], dtype=object)
    return pd.to_numeric(names, errors="coerce").to_numpy(float)


def _value_name(value: object) -> str:
    """Return a value as text. An id that became a float, because its column has gaps, loses the ".0"."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _default_window(span: float, positives: int) -> float:
    """Return the shortest round window that gives a readable chart and leaves most windows enough clicks."""
    max_windows = min(max(positives // (5 * MIN_POSITIVES), 4), 36)
    min_width = span / max_windows
    whole_days = (min_width // _DAY + 1) * _DAY
    return next((width for width in _ROUND_WINDOWS if width > min_width), whole_days)
