"""The order of training: read, check, search on held-out rows, fit on all rows, stack."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from ctr._core import progress
from ctr._core.threads import default_threads, share_threads
from ctr.dataset.rows import Rows
from ctr.model.ensemble import Ensemble
from ctr.model.model import Model, Summary
from ctr.model.spec import Spec
from ctr.readers import Data, Source, describe, open_source
from ctr.schema import Schema
from ctr.training import one_pass
from ctr.training.cache import RowCache
from ctr.training.encoding import cells
from ctr.training.fitting import fit_members, prepare, with_crosses
from ctr.training.holdout import Fold, HeldOut, blend, prepare_fold, splits
from ctr.training.leaks import LeakError, LeakWarning, check_leaks
from ctr.training.search import affordable_folds, fitted_to_size, search
from ctr.training.streamed import fit_streamed, scaled_up
from ctr.training.tally import Tally

_log = logging.getLogger("ctr")
_CACHE_SHARE = 0.2  # of the memory budget; the rest of the rows go to disk
# The sample has one cell (a column of a row) for this many bytes of the budget, within these row counts.
_BYTES_PER_CELL = 256
_LEAST_SAMPLE, _MOST_SAMPLE = 2_000, 400_000
# With no leaves to lean on and no search, FTRL needs larger steps than it takes in the stack.
_LONE_ALPHA = 0.08
_LEAST_HALF_LIFE = 1_000_000
_LEAST_ROWS_TO_HOLD_OUT = 10


def train(
    data: Data,
    spec: Spec | Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    threads: int | None = None,
) -> Model:
    """Fit a model on paths, a frame or a list of dicts. `spec` may be a mapping of settings.

    >>> from ctr.simulate import Simulation, frame
    >>> log = frame(Simulation(rows=2000))
    >>> model = train(log, {"members": ["ftrl", "fm"]}, label="click")
    >>> model.predict(log.head(3)).shape
    (3,)
    """
    spec, threads = as_spec(spec, label), threads or default_threads()
    source, schema = open_log(data, spec)
    if one_pass.suits(schema, spec, source) and (done := one_pass.fit(schema, spec, source, threads)):
        return finish(schema, *done)
    return fit(schema, spec, labelled_rows(source, schema, threads), threads)


def open_log(data: Data, spec: Spec) -> tuple[Source, Schema]:
    """Infer the schema, and report it."""
    source = open_source(data, spec.reading)
    schema = source.infer(spec.columns)
    _log.info(describe(schema))
    return source, schema


def labelled_rows(source: Source, schema: Schema, threads: int) -> Iterator[Rows]:
    with progress.step("Reading", source.size) as advance:
        yield from source.rows(schema, labelled=True, threads=threads, progress=advance)


def as_spec(spec: Spec | Mapping[str, Any] | None, label: str | None = None) -> Spec:
    """A checked spec from any of the ways to give one."""
    spec = spec if isinstance(spec, Spec) else Spec().updated(spec or {})
    spec = spec.updated({"columns.label": label}) if label else spec
    spec.check_applicable()
    if spec.tree_members:
        return spec
    alone: dict[str, Any] = {f"{name}.inputs": "raw" for name in spec.learners}
    if "ftrl" in spec.members and not spec.search and replace(spec, search=True).is_open("ftrl.alpha"):
        alone["ftrl.alpha"] = _LONE_ALPHA / spec.ftrl.epochs**0.5
    return spec.settled(alone)


def fit(
    schema: Schema, spec: Spec, chunks: Iterable[Rows], threads: int, warn_of_leaks: bool = False
) -> Model:
    """Fit a model on labelled rows, which are read once. `spec` has been through `as_spec`."""
    with cached(spec, chunks, threads) as (cache, sample, tally):
        try:
            check_leaks(schema, spec.columns, sample)
        except LeakError as error:
            if not warn_of_leaks:
                raise
            warnings.warn(str(error), LeakWarning, stacklevel=3)
        held_out: HeldOut | None
        if len(sample) == cache.rows:
            ensemble, held_out = fit_in_memory(schema, spec, sample, threads)
        else:
            settled = settle_on_sample(schema, spec, sample, cache.rows, threads)
            stop_early = spec.is_open("gbdt.trees")
            ensemble, held_out = fit_streamed(
                schema, settled, cache, sample, tally.base_rate, stop_early, threads
            )
    return finish(schema, ensemble, held_out, tally)


@contextmanager
def cached(spec: Spec, chunks: Iterable[Rows], threads: int) -> Iterator[tuple[RowCache, Rows, Tally]]:
    """All rows in a cache; a sample, which is all of them if they are few; and their tally."""
    tally = Tally(spec)
    chunks = tally.kept(chunks)
    first = next(chunks, None)
    if first is None:
        tally.check()
    assert first is not None
    with RowCache(
        int(_CACHE_SHARE * spec.memory_bytes), sample_rows(spec, first), spec.seed, threads
    ) as cache:
        sample = cache.fill(chain([first], chunks))
        tally.check()
        yield cache, cache.rescale_weights(sample, tally.weight_unit), tally


def sample_rows(spec: Spec, rows: Rows) -> int:
    """How many rows like these the search may hold in memory."""
    affordable = spec.memory_bytes / _BYTES_PER_CELL * len(rows) / cells(spec, rows)
    return int(min(max(affordable, _LEAST_SAMPLE), _MOST_SAMPLE))


def make_folds(schema: Schema, spec: Spec, rows: Rows, threads: int) -> list[Fold]:
    """As many folds as the search can afford."""
    pairs = splits(rows, bool(schema.time), affordable_folds(spec, rows))
    # Spare slots only serve a stream, and would slow every trial.
    lean = spec.settled({"features.headroom": 0})
    with progress.step("Preparing held-out rows"):
        return share_threads(
            lambda pair, each: prepare_fold(schema, lean, *pair, each), pairs, len(pairs), threads
        )


def settle_on_sample(schema: Schema, spec: Spec, sample: Rows, rows: int, threads: int) -> Spec:
    """The settings for `rows` rows, of which only `sample` is in memory."""
    if spec.search:
        searched, _ = search(spec, make_folds(schema, spec, sample, threads), threads)
        spec = scaled_up(spec, searched, rows / len(sample))
    return with_crosses(schema, spec, sample)


def finish(schema: Schema, ensemble: Ensemble, held_out: HeldOut | None, tally: Tally) -> Model:
    """Fit the stacker and write the summary."""
    summary = Summary(tally.rows, tally.positives)
    ensemble.weight_unit = tally.weight_unit
    ensemble.spec = ensemble.spec.settled(
        {"half_life": ensemble.spec.half_life or max(tally.rows, _LEAST_HALF_LIFE)}
    )
    if held_out:
        ensemble.stacker, scores = blend(held_out, ensemble.spec, ensemble.encoder.base_logit)
        summary = replace(
            summary, held_out_rows=len(held_out.label), scores=scores, coverage=held_out.coverage
        )
    return Model(schema, [ensemble], summary)


def settle_on_all(schema: Schema, spec: Spec, rows: Rows, threads: int) -> tuple[Spec, HeldOut | None]:
    """The settings for rows that are all in memory, and the members' held-out logits under them."""
    spec, held_out = fitted_to_size(spec, rows), None
    if len(rows) >= _LEAST_ROWS_TO_HOLD_OUT:
        spec, held_out = search(spec, make_folds(schema, spec, rows, threads), threads)
    return spec, held_out


def fit_in_memory(schema: Schema, spec: Spec, rows: Rows, threads: int) -> tuple[Ensemble, HeldOut | None]:
    spec, held_out = settle_on_all(schema, spec, rows, threads)
    data = prepare(schema, spec, rows, threads)
    return fit_members(data, data.spec, threads), held_out
