"""Metrics within the values of a column or windows of time, with claims corrected for their number."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from ctr._core.durations import seconds
from ctr.errors import SettingError
from ctr.evaluation.inputs import MISSING, Coded
from ctr.evaluation.summary import Bias, Scored, Slice
from ctr.metrics import losses
from ctr.metrics.estimates import MIN_POSITIVES, Estimate
from ctr.metrics.intervals import ALPHA, Statistic, holm, verdict_of
from ctr.metrics.outcomes import Outcomes, partition
from ctr.metrics.ranking import Ranking
from ctr.metrics.reliability import bias_p_value
from ctr.readers.inference.integers import is_quantity
from ctr.readers.inference.names import named_as_id, named_as_quantity

MAX_SLICES = 200
"""A column's rarer values are pooled, beyond this many."""
MAX_WINDOWS = 2000
_MOST_NUMBERS, _BINS, _SAMPLED_ROWS = 24, 10, 200_000

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_ROUND_WINDOWS = (1, 10, _MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR, _DAY)


@dataclass(frozen=True)
class Slicing:
    """A way to divide rows. Slices are reported in the order of their codes."""

    codes: np.ndarray  # (rows,) uint8 or uint16
    names: list[str]
    starts: list[float] | None = None


def by_column(name: str, column: Coded, label: np.ndarray) -> Slicing:
    """Numbers that measure something are cut into bins; anything else goes by its values."""
    if (
        len(column.names) <= _MOST_NUMBERS
        or named_as_id(name)
        or not np.isfinite(_numbers(column, _MOST_NUMBERS)).all()
    ):
        return by_value(column)
    distinct = _numbers(column, len(column.names))
    values, step = np.append(distinct, np.nan)[column.codes], len(label) // _SAMPLED_ROWS + 1
    if np.isnan(distinct).any() or np.abs(distinct).max() >= 2**53:
        return by_value(column)
    return (
        by_bins(values)
        if (distinct % 1).any() or _measures(name, values[::step], label[::step])
        else by_value(column)
    )


def by_bins(values: np.ndarray) -> Slicing:
    """About as many rows in each, from the lowest. Rows with no number come last."""
    filled = np.sort(values[~np.isnan(values)])
    if not len(filled):
        return Slicing(np.zeros(len(values), np.uint8), [MISSING])
    highest = np.unique(filled[np.arange(1, _BINS + 1) * (len(filled) - 1) // _BINS])
    lowest = np.append(filled[0], filled[filled.searchsorted(highest[:-1], "right")])
    digits = next((n for n in range(6, 17) if len({f"{end:.{n}g}" for end in highest}) == len(highest)), 17)
    names = [
        f"{low:.{digits}g}" + f" to {high:.{digits}g}" * (low < high)
        for low, high in zip(lowest.tolist(), highest.tolist(), strict=True)
    ]
    return Slicing(highest.searchsorted(values).astype(np.uint8), [*names, MISSING])


def by_value(column: Coded) -> Slicing:
    """The most frequent values first. The choice does not look at labels, so it biases no test."""
    counts = np.bincount(np.add(column.codes, 1, dtype=np.int64), minlength=len(column.names) + 1)[1:]
    present = np.count_nonzero(counts)
    kept = np.argsort(-counts, kind="stable")[: min(present, MAX_SLICES)]
    names = [_name(column.names[code]) for code in kept.tolist()]
    recoded = np.full(len(counts) + 1, len(kept), np.uint8)
    recoded[kept] = np.arange(len(kept))
    recoded[-1] = len(kept) + 1
    return Slicing(recoded[column.codes], [*names, f"({present - len(kept):,} rarer values)", MISSING])


def by_time(time: np.ndarray, window: float | str | timedelta | None, positives: int) -> Slicing:
    """Windows aligned to the UTC epoch. Rows with no time come last."""
    first, last = float(np.fmin.reduce(time)), float(np.fmax.reduce(time))
    if math.isnan(first):
        return Slicing(np.zeros(len(time), np.uint8), [MISSING], [math.nan])
    width = _round_window(last - first, positives) if window is None else seconds(window)
    if not 1 <= width <= 1e10:
        raise SettingError(f"a window must be from a second to 300 years long, not {window!r}")
    if (last - first) / width >= MAX_WINDOWS:
        raise SettingError(
            f"a window of {width:g} s gives these rows over {MAX_WINDOWS:,} windows; raise `every`"
        )
    offset = math.floor(first / width)
    starts = [index * width for index in range(offset, math.floor(last / width) + 1)]
    codes = time / width
    np.floor(codes, out=codes)
    codes -= offset
    codes[np.isnan(codes)] = len(starts)
    shape = "%Y-%m-%d" + (" %H:%M" if width % _DAY else "") + (":%S" if width % _MINUTE else "")
    names = [datetime.fromtimestamp(start, UTC).strftime(shape) for start in starts]
    return Slicing(codes.astype(np.uint16), [*names, MISSING], [*starts, math.nan])


def evaluate_slices(
    sample: Outcomes, score: np.ndarray, against: np.ndarray | None, splits: list[Slicing], is_raw: bool
) -> list[tuple[Slice, ...]]:
    """The slices of each split. Holm's correction spans them all, including those with too few clicks."""
    found = []
    for number, split in enumerate(splits):
        for code, rows in partition(split.codes):
            inside, scores = sample.take(rows), score[rows]
            one = _measure(
                split.names[code], inside, scores, None if against is None else against[rows], is_raw
            )
            one = replace(one, start=split.starts[code] if split.starts else None)
            found.append((number, one, math.nan if is_raw else bias_p_value(inside, scores)))
    biases = holm([p_value for _, _, p_value in found])
    gaps = holm([one.log_loss_difference.p_value if one.log_loss_difference else 1 for _, one, _ in found])
    judged: list[list[Slice]] = [[] for _ in splits]
    for (number, one, p_value), bias, gap in zip(found, biases, gaps, strict=True):
        verdict = verdict_of(one.log_loss_difference, gap) if one.log_loss_difference else None
        judged[number].append(
            replace(one, bias="too few" if math.isnan(p_value) else _bias(one, bias), verdict=verdict)
        )
    return [tuple(slices) for slices in judged]


def main_metrics(loss: Statistic, score: np.ndarray) -> dict[str, Estimate]:
    """The four metrics that are given for every slice and member."""
    return {
        "log_loss": loss.estimate(),
        "normalized_entropy": losses.normalized_entropy(loss).estimate(),
        "auc": Ranking(loss.sample, score).auc().estimate(),
        "calibration": losses.calibration(loss.sample, score).estimate() if loss.influence else Estimate(),
    }


def _measure(
    name: str, sample: Outcomes, score: np.ndarray, against: np.ndarray | None, is_raw: bool
) -> Slice:
    loss = Statistic(sample) if is_raw else losses.log_loss(sample, score)
    one = Slice(
        main_metrics(loss, score),
        name,
        sample.impressions,
        sample.positives,
        sample.click_rate,
        math.nan if is_raw else sample.mean(lambda part: score[part]),
        sample.too_few,
    )
    if against is None or is_raw:
        return one
    other = losses.log_loss(sample, against)
    theirs = {"log_loss": other.estimate(), "normalized_entropy": losses.normalized_entropy(other).estimate()}
    return replace(one, against=Scored(theirs), log_loss_difference=loss.minus(other))


def _bias(one: Slice, p_value: float) -> Bias:
    if p_value >= ALPHA:
        return "too few" if one.too_few else "none"
    return "over" if one.predicted_rate > one.click_rate else "under"


def _numbers(column: Coded, count: int) -> np.ndarray:
    """Its first distinct values as numbers, NaN where they are none."""
    import pandas as pd

    return pd.to_numeric(
        pd.Series([column.names[at] for at in range(count)], dtype=object), errors="coerce"
    ).to_numpy(float)


def _measures(name: str, whole_numbers: np.ndarray, label: np.ndarray) -> bool:
    return named_as_quantity(name) or is_quantity(whole_numbers, label.astype(float))


def _name(value: object) -> str:
    """An id that became a float, because its column has gaps, is shown as it was written."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _round_window(span: float, positives: int) -> float:
    """The shortest round window that gives a readable chart and leaves most windows enough clicks."""
    least = span / min(max(positives // (5 * MIN_POSITIVES), 4), 36)
    return next((width for width in _ROUND_WINDOWS if width > least), (least // _DAY + 1) * _DAY)
