"""Describes the ids of a dense log by which other ids they meet, as a user by the films that they rated.

Who meets whom says much about both, and takes no label. Each id's numbers are its place in the spectral
embedding of the graph of meetings: the leading singular vectors of the table of counts, scaled by degree.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ctr._core import progress
from ctr._core.threads import one_blas_thread
from ctr.dataset.base import evenly_spaced_sample
from ctr.dataset.rows import MISSING_KEY, NUMBER, Array, Rows
from ctr.errors import SettingError, suggest
from ctr.features.id_tables import IdTable
from ctr.model.plan import Plan
from ctr.training.data.loading import Loaded
from ctr.training.job import Job

_MOST_MEETINGS = 5_000_000  # a longer log is sampled, which keeps this step to seconds
# Added to each id's degree. Without it, the leading vectors would describe small islands of rare ids.
_EXTRA_DEGREE = 10


def with_co_occurrence(loaded: Loaded, job: Job, plan: Plan) -> tuple[Loaded, Job]:
    """Return the rows with tables for two columns of ids, if any are chosen, and the job that names them."""
    names = job.settings.features.co_occurrence
    if names is None:
        names = _chosen(loaded, job, plan)
        job = replace(job, settings=job.settings.changed({"features.co_occurrence": names}))
    if not names:
        return loaded, job
    id_columns = loaded.schema.names("category", "integer")
    for name in names:
        if name not in id_columns:
            raise SettingError(
                f"features.co_occurrence: {name!r} is no column of ids; {suggest(name, id_columns)}"
            )
    columns = [loaded.schema.key_names.index(name) for name in names]
    with progress.step("Describing ids"):
        sampled = partial(_meetings, columns=columns, share=_MOST_MEETINGS / loaded.data.size)
        meetings = np.concatenate(list(loaded.data.map(sampled)))
        tables = spectral_tables(meetings, columns, job.thresholds.co_occurrence_factors)
    return replace(loaded, id_tables=(*loaded.id_tables, *tables)), job


def spectral_tables(meetings: Array, columns: list[int], factors: int) -> list[IdTable]:
    """Return a table for each of two `columns`, whose keys met as the rows of `meetings` say."""
    from scipy.sparse import csr_array
    from sklearn.utils.extmath import randomized_svd

    sides = [np.unique(side, return_inverse=True, return_counts=True) for side in meetings.T]
    keys, places, degrees = zip(*sides, strict=True)
    # The first singular vectors only repeat the degrees, and are left out.
    vectors = min(factors + 1, *map(len, keys))
    if vectors < 2:
        return []
    scales = [(degree + _EXTRA_DEGREE) ** -0.5 for degree in degrees]
    scaled_counts = csr_array((scales[0][places[0]] * scales[1][places[1]], places))
    with one_blas_thread():
        left, _, right = randomized_svd(scaled_counts, vectors, random_state=0)
    tables = []
    for column, own_keys, scale, singular in zip(columns, keys, scales, (left, right.T), strict=True):
        values = singular[:, 1:] * scale[:, None]
        values /= np.sqrt(np.square(values).mean(axis=0))
        with_unseen = np.vstack((values, np.zeros(vectors - 1))).astype(NUMBER)
        tables.append(IdTable(column, "co-occurrence", own_keys, with_unseen))
    return tables


def _chosen(loaded: Loaded, job: Job, plan: Plan) -> tuple[str, ...]:
    """Return the two dense columns that have the most ids, if a network is added that can use them.

    In a causal log a row may know nothing of later meetings, which its own click may have caused.
    """
    if (
        "net" not in plan.added_members
        or loaded.profile.causal
        or not job.may_choose("features.co_occurrence")
    ):
        return ()
    keys = dict(zip(loaded.schema.key_names, loaded.data.sample.keys.T, strict=True))
    return tuple(sorted(plan.dense_ids, key=lambda name: -len(np.unique(keys[name])))[:2])


def _meetings(rows: Rows, columns: list[int], share: float) -> Array:
    pairs = evenly_spaced_sample(rows, share).keys[:, columns]
    return pairs[(pairs != MISSING_KEY).all(axis=1)]
