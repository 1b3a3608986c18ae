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
from ctr.metrics.ranking import Ranking
from ctr.metrics.reliability import bias_p_value
from ctr.metrics.sample import Sample, partition

MAX_SLICES = 200
"""A column's rarer values are pooled, beyond this many."""
MAX_WINDOWS = 2000

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_ROUND_WINDOWS = (1, 10, _MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR, _DAY)


@dataclass(frozen=True)
class Split:
    """A way to divide rows. Slices are reported in the order of their codes."""

    codes: np.ndarray  # (rows,) uint8 or uint16
    names: list[str]
    starts: list[float] | None = None


def by_value(column: Coded) -> Split:
    """The most frequent values first. The choice does not look at labels, so it biases no test."""
    counts = np.bincount(np.add(column.codes, 1, dtype=np.int64), minlength=len(column.names) + 1)[1:]
    present = np.count_nonzero(counts)
    kept = np.argsort(-counts, kind="stable")[: min(present, MAX_SLICES)]
    names = [_name(column.names[code]) for code in kept.tolist()]
    recoded = np.full(len(counts) + 1, len(kept), np.uint8)
    recoded[kept] = np.arange(len(kept))
    recoded[-1] = len(kept) + 1
    return Split(recoded[column.codes], [*names, f"({present - len(kept):,} rarer values)", MISSING])


def by_time(time: np.ndarray, window: float | str | timedelta | None, positives: int) -> Split:
    """Windows aligned to the UTC epoch. Rows with no time come last."""
    first, last = float(np.fmin.reduce(time)), float(np.fmax.reduce(time))
    if math.isnan(first):
        return Split(np.zeros(len(time), np.uint8), [MISSING], [math.nan])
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
    return Split(codes.astype(np.uint16), [*names, MISSING], [*starts, math.nan])


def evaluate_slices(
    sample: Sample, score: np.ndarray, against: np.ndarray | None, splits: list[Split]
) -> list[tuple[Slice, ...]]:
    """The slices of each split. Holm's correction spans them all, including those with too few clicks."""
    found = []
    for number, split in enumerate(splits):
        for code, rows in partition(split.codes):
            inside, scores = sample.take(rows), score[rows]
            one = _measure(split.names[code], inside, scores, None if against is None else against[rows])
            one = replace(one, start=split.starts[code] if split.starts else None)
            found.append((number, one, bias_p_value(inside, scores)))
    biases = holm([p_value for _, _, p_value in found])
    gaps = holm([one.log_loss_difference.p_value if one.log_loss_difference else 1 for _, one, _ in found])
    judged: list[list[Slice]] = [[] for _ in splits]
    for (number, one, _), bias, gap in zip(found, biases, gaps, strict=True):
        verdict = verdict_of(one.log_loss_difference, gap) if one.log_loss_difference else None
        judged[number].append(replace(one, bias=_bias(one, bias), verdict=verdict))
    return [tuple(slices) for slices in judged]


def main_metrics(loss: Statistic, score: np.ndarray) -> dict[str, Estimate]:
    """The four metrics that are given for every slice and member."""
    return {
        "log_loss": loss.estimate(),
        "normalized_entropy": losses.normalized_entropy(loss).estimate(),
        "auc": Ranking(loss.sample, score).auc().estimate(),
        "calibration": losses.calibration(loss.sample, score).estimate(),
    }


def _measure(name: str, sample: Sample, score: np.ndarray, against: np.ndarray | None) -> Slice:
    loss = losses.log_loss(sample, score)
    one = Slice(
        main_metrics(loss, score),
        name,
        sample.impressions,
        sample.positives,
        sample.click_rate,
        sample.too_few,
    )
    if against is None:
        return one
    other = losses.log_loss(sample, against)
    theirs = {"log_loss": other.estimate(), "normalized_entropy": losses.normalized_entropy(other).estimate()}
    return replace(one, against=Scored(theirs), log_loss_difference=loss.minus(other))


def _bias(one: Slice, p_value: float) -> Bias:
    if one.too_few:
        return "too few"
    if p_value >= ALPHA:
        return "none"
    return "over" if one.calibration > 1 else "under"


def _name(value: object) -> str:
    """An id that became a float, because its column has gaps, is shown as it was written."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _round_window(span: float, positives: int) -> float:
    """The shortest round window that gives a readable chart and leaves most windows enough clicks."""
    least = span / min(max(positives // (5 * MIN_POSITIVES), 4), 36)
    return next((width for width in _ROUND_WINDOWS if width > least), (least // _DAY + 1) * _DAY)
