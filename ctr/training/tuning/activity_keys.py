"""Chooses the keys whose recent activity is counted, by what each adds to an online linear model."""

from itertools import combinations

import numpy as np

from ctr.dataset.label_times import with_labels_apart
from ctr.dataset.rows import Array, Rows
from ctr.dataset.stored import StoredDataset
from ctr.features.activity import CLICKED_STATISTICS, SHOWN_STATISTICS, Activity, Keys, activity_features
from ctr.features.bins import find_bins, fit_edges
from ctr.features.dependence import is_redundant
from ctr.training.data.profile import Profile
from ctr.training.tuning.residuals import Residuals

MOST_KEYS = 4
_MOST_COLUMNS = 10  # those with the most distinct ids are tried alone
_MOST_PAIRED_COLUMNS = 5  # and the first of those in pairs
_DEPENDENCE_ROWS = 10_000
# A key costs memory and time for every row. On a video feed, keys that saved 0.1% here made the frozen model
# worse by as much, so a key must save this share of the loss.
_LEAST_GAIN = 0.002
_BINS = 6  # more were too noisy to show a gain of 0.5% on 24,000 rows
_EDGE_ROWS = 5000
_TRIED = (SHOWN_STATISTICS[1], *SHOWN_STATISTICS[-2:], CLICKED_STATISTICS[-1], CLICKED_STATISTICS[1])


def choose_keys(profile: Profile, residuals: Residuals) -> Keys:
    """Return the keys that pay, the best first. Each is measured after the corrections of those before."""
    rows = residuals.rows
    events = with_labels_apart(StoredDataset.of(rows)).sample
    bins = {key: _binned_activity(profile, key, rows, events) for key in _candidates(profile, rows)}
    chosen: list[tuple[str, ...]] = []
    while bins and len(chosen) < MOST_KEYS:
        gains, corrected = {}, {}
        for key, (shown, lasting_rate, recent_rate) in bins.items():
            # Target encodings that learn have a key's lasting rate already, so it earns nothing here.
            learning = residuals.corrected(lasting_rate)
            corrected[key] = learning.corrected(np.concatenate((recent_rate, shown)))
            without_labels = residuals.corrected(shown).gain_over(residuals)
            with_labels = min(corrected[key].gain_over(learning), corrected[key].gain_over(residuals))
            gains[key] = max(with_labels, without_labels)
        best = max(gains, key=gains.__getitem__)
        if gains[best] >= _LEAST_GAIN:
            chosen.append(best)
            residuals = corrected[best]
        bins = {key: bins[key] for key in bins if key != best and gains[key] >= _LEAST_GAIN}
    return tuple(chosen)


def _candidates(profile: Profile, rows: Rows) -> list[tuple[str, ...]]:
    """Return the columns with the most ids, and the pairs in which neither column follows from the other."""
    schema = profile.schema
    names = [name for name in schema.names("category", "integer") if name not in profile.unused]
    columns = {name: rows.keys[-_DEPENDENCE_ROWS:, schema.key_names.index(name)] for name in names}
    distinct = {name: len(np.unique(keys)) for name, keys in columns.items()}
    most = sorted((name for name in names if distinct[name] > 1), key=lambda name: -distinct[name])
    pairs = combinations(most[:_MOST_PAIRED_COLUMNS], 2)
    independent = [pair for pair in pairs if not is_redundant(np.stack([columns[name] for name in pair]))]
    return [*combinations(most[:_MOST_COLUMNS], 1), *independent]


def _binned(features: Array) -> Array:
    """Return the quantile bins of features of shape (rows, features), as `Residuals.corrected` takes them."""
    features = np.ascontiguousarray(features)
    edges = fit_edges(features[:: len(features) // _EDGE_ROWS + 1], _BINS)
    return np.ascontiguousarray(find_bins(features, edges).T, np.int64)


def _binned_activity(profile: Profile, key: tuple[str, ...], rows: Rows, events: Rows) -> list[Array]:
    """Return the bins of three features of a key's impressions, of its lasting rate and of a recent rate.

    `events` are the rows themselves, or if their labels come late, their impressions and labels apart.
    """
    assert profile.period
    activity = Activity.empty(profile.schema, (key,), [len(rows)], profile.period, profile.base_rate)
    statistics = [statistic for _, statistic in activity_features(profile.schema, (key,))]
    tried = [statistics.index(statistic) for statistic in _TRIED]
    if events is rows:
        features = activity.features(rows, counting=True, learning=True)
    else:
        features = activity.features_as_of(rows, events, events.ranks.searchsorted(rows.ranks))
    return np.split(_binned(features[:, tried]), [3, 4])
