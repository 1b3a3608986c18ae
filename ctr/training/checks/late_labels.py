"""Finds the last rows of a timed log whose clicks had not arrived when the log was taken."""

from functools import partial

import numpy as np

from ctr.dataset.order import event_times
from ctr.dataset.rows import Rows
from ctr.schema import Decision
from ctr.training.data.loading import Loaded, click_rate

# The click rate of up to the last third of the rows is compared with that of the third before.
_LATE_SHARE = 1 / 3
# Some of the last rows must have under this share of that rate, as no night or weekend has.
_COLLAPSE = 1 / 3
_SIGNIFICANT = 3.5  # standard errors
_RECOVERED = 0.8  # The rows are left out as far back as their rate stays below this share of the usual one.


def without_unlabelled_rows(loaded: Loaded) -> Loaded:
    """Leave out the end of a log if its click rate collapses there. Those rows are not negatives."""
    sample = loaded.data.sample
    kept = sample
    while (end := _end_of_labels(kept)) is not None:  # once, unless over a third of the rows are late
        kept = _up_to(kept, end)
    if len(kept) == len(sample):
        return loaded
    end = float(event_times(kept).max())
    labelled = loaded.with_rows(loaded.data.reordered(partial(_up_to, end=end)))
    # A fingerprint takes later rows for new, so these can be learned once their labels have come.
    loaded.statistics.fingerprint.last_time = end
    late = sample.where(event_times(sample) > end)
    hours = (event_times(late).max() - end) / 3600
    decision = Decision(
        "labels",
        f"the last {loaded.data.size - labelled.data.size:,} rows ({hours:,.1f} hours) are left out",
        f"their click rate is {click_rate(late) / click_rate(kept):.0%} of the others', so their clicks have "
        "probably not arrived yet",
        "`late_labels=False`",
    )
    return labelled.with_decision(decision)


def _end_of_labels(sample: Rows) -> float | None:
    """Return the last time before the click rate collapses, or None if it does not."""
    instants, instant = np.unique(event_times(sample), return_inverse=True)
    # These three are totals from the latest instant back to each earlier one.
    rows, weight, clicks = (
        np.cumsum(np.bincount(instant, values)[::-1])
        for values in (None, sample.weights, sample.weights * sample.labels)
    )
    late = int(rows.searchsorted(_LATE_SHARE * len(sample), "right"))
    if not late:
        return None
    usual_end = max(int(rows.searchsorted(2 * _LATE_SHARE * len(sample))), late)
    usual_rate = (clicks[usual_end] - clicks[late - 1]) / (weight[usual_end] - weight[late - 1])
    expected = usual_rate * weight[:late]
    is_beyond_chance = expected - clicks[:late] > _SIGNIFICANT * np.sqrt(expected)
    if not (is_beyond_chance & (clicks[:late] < _COLLAPSE * expected)).any():
        return None
    return float(instants[-2 - np.argmax(_RECOVERED * expected - clicks[:late])])


def _up_to(rows: Rows, end: float) -> Rows:
    return rows.where(event_times(rows) <= end)
