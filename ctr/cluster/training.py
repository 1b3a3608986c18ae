"""`train` on a cluster."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ctr.cluster.backend import DaskBackend
from ctr.cluster.workers import Cluster
from ctr.dataset.stored import StoredDataset
from ctr.errors import SettingError
from ctr.model.model import Model
from ctr.model.plan import Plan
from ctr.model.spec import Spec
from ctr.readers import Data
from ctr.training.backend import LocalBackend
from ctr.training.data.loading import Loaded, Log
from ctr.training.fit import fit
from ctr.training.job import Job
from ctr.training.train import load_checked, reported_plan

USUAL_SHARDS = 8
MOST_SHARDS = 1024
_log = logging.getLogger("ctr")


def train(
    cluster: Cluster,
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    valid: Data | None = None,
    unlabelled: Data | None = None,
    group: str | None = None,
    shards: int | None = None,
) -> Model:
    """Train a model on a cluster.

    Args:
        cluster: The cluster, from `connect`.
        data, spec, label, valid, unlabelled, group: As for `ctr.train`. Every worker must be able to read
            the files.
        shards: How many copies of each learner work at once. By default it is 8, or one for each of the
            cluster's threads if that is more; and one worker alone trains on a small log.

    Returns:
        An ordinary model.

    Raises:
        DataError: As for `ctr.train`.
        SettingError: As for `ctr.train`, if `shards` is out of range, or if the spec has `lock_free`.
    """
    job = Job.of(spec, label, group)
    backend = DaskBackend(cluster, max(USUAL_SHARDS, cluster.threads) if shards is None else shards)
    if not 1 <= backend.shards <= MOST_SHARDS:
        raise SettingError(f"`shards` must be from 1 to {MOST_SHARDS}, not {backend.shards}")
    if job.settings.lock_free:
        raise SettingError("`lock_free` does not apply on a cluster, where each shard has its own learners")
    log = Log.open(data, job.settings, memory=job.given_memory).with_unlabelled(unlabelled, job.settings)
    loaded = load_checked(log, job, backend, log.validation_log(valid, job.settings))
    plan = reported_plan(loaded, job)
    if shards is None and loaded.data.in_memory and plan.rows < job.thresholds.least_rows_to_shard:
        _log.info(f"{plan.rows:,} rows are too few to share out, so one worker trains on them.")
        loaded = replace(loaded, data=StoredDataset.of(loaded.data.sample))
        return backend.start("Training", partial(_fit_alone, loaded, job, plan))()
    _log.info(f"Dealt {plan.rows:,} rows to {backend.shards} shards.")
    return fit(loaded, job, plan, backend)


def _fit_alone(loaded: Loaded, job: Job, plan: Plan, threads: int) -> Model:
    return fit(loaded, job, plan, LocalBackend(threads))
