"""`train` on a cluster."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctr._core.threads import default_threads
from ctr.cluster.backend import DaskBackend
from ctr.cluster.workers import Cluster
from ctr.dataset.rows import Rows
from ctr.dataset.stored import StoredDataset
from ctr.errors import SettingError
from ctr.model.model import Model
from ctr.model.spec import Spec, as_spec
from ctr.readers import Data
from ctr.training.backend import LocalBackend
from ctr.training.fit import fit
from ctr.training.loading import Loaded, Log
from ctr.training.train import load_checked, validation_log, validation_rows

USUAL_SHARDS, MOST_SHARDS = 8, 1024
_LEAST_ROWS_TO_SHARD = 30_000  # on fewer, mixing costs accuracy and saves no time
_log = logging.getLogger("ctr")


def train(
    cluster: Cluster,
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    valid: Data | None = None,
    group: str | None = None,
    shards: int | None = None,
) -> Model:
    """Like `ctr.train`. `shards` copies of each learner work at once: by default 8, or one a thread."""
    spec, asked = as_spec(spec, label, group), shards
    shards = max(USUAL_SHARDS, cluster.threads) if asked is None else asked
    if not 1 <= shards <= MOST_SHARDS:
        raise SettingError(f"`shards` must be from 1 to {MOST_SHARDS}, not {shards}")
    if spec.lock_free:
        raise SettingError("`lock_free` does not apply on a cluster, where each shard has its own learners")
    log, backend = Log.open(data, spec), DaskBackend(cluster, shards)
    valid_log = validation_log(valid, log, spec)
    loaded = load_checked(log, spec, backend)
    given, size = validation_rows(valid_log, loaded, spec, default_threads()), loaded.data.size
    if asked is None and loaded.data.in_memory and size < _LEAST_ROWS_TO_SHARD:
        _log.info(f"{size:,} rows are too few to share out, so one worker trains on them.")
        loaded = replace(loaded, data=StoredDataset.of(loaded.data.sample))
        alone = backend.call_threaded(_fit_alone, backend.share(loaded), spec, backend.share(given))
        return backend.result(alone, "Training")
    _log.info(f"Dealt {size:,} rows to {shards} shards.")
    return fit(loaded, spec, backend, given)


def _fit_alone(loaded: Loaded, spec: Spec, given: Rows | None, threads: int) -> Model:
    return fit(loaded, spec, LocalBackend(threads), given)
