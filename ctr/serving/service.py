"""The state of one scoring process: the model that it serves, and a sample of its recent calls."""

import threading
import time
from collections.abc import Sequence
from typing import BinaryIO

from ctr._core.output import StrPath
from ctr.dataset.rows import Rows
from ctr.errors import ModelFileError
from ctr.model.fresh_counts import FreshCounts
from ctr.serving.calls import Call, Refusal, ScoredCall, parse
from ctr.serving.metrics import ServerMetrics
from ctr.serving.published import MappedModel, ServedModels

# A caller is current if it called at most this long before the latest call to any process.
_CURRENT_SECONDS = 20
_MOST_CALLERS = 64
# Between two counts of unseen and missing values, calls are sampled until either limit is reached.
_SAMPLED_CALLS = 200
_SAMPLED_ROWS = 2000


class ScoringService:
    """Answers requests with the current models, and changes one in two steps: `offer`, then `settle`.

    A request reads `served` only once, so all of its rows are scored by the same models. `paths` are the
    models' files, beside which a stream may keep fresher counts of impressions.

    Attributes:
        served: The models being served.
        metrics: Where this process records its metrics.
        reload_error: Why a model file is not the model being served, or None if each is.
    """

    def __init__(self, served: ServedModels, metrics: ServerMetrics, paths: Sequence[StrPath]) -> None:
        self.served = served
        self._paths = paths
        self._fresh_counts = list(map(_counts_of, served.parts, paths))
        self.metrics = metrics
        self.reload_error: str | None = None
        self._offered: tuple[int, MappedModel] | None = None
        # For each caller, the time and first row of its latest call. The least recent caller comes first.
        self._callers: dict[tuple[object, ...], tuple[float, Call]] = {}
        self._samples: list[tuple[int, ScoredCall]] = []  # each with the version of the model that scored it
        self._sampled_rows = 0
        self._counting = threading.Lock()
        self.refresh_counts()

    def answer(self, route: str, body: bytes) -> bytes:
        """Return the JSON answer to a request for "predict" or "rank", or raise `Refusal`."""
        call = parse(route, body)
        served = self.served
        scored = call.score(*served.models, version=served.version)
        if not call.rows:
            return scored.reply()
        self.metrics.count_scores(scored.probabilities)
        self._remember_caller(Call([call.rows[0]], call.context))
        if len(self._samples) < _SAMPLED_CALLS and self._sampled_rows < _SAMPLED_ROWS:
            self._samples.append((served.main.version, scored))
            self._sampled_rows += len(call.rows)
        return scored.reply()

    def count_samples(self) -> None:
        """Add the unseen and missing values of the sampled calls to the metrics, and start a new sample."""
        with self._counting:
            served = self.served.main
            samples, self._samples = self._samples, []
            self._sampled_rows = 0
            if parts := [scored.sample() for version, scored in samples if version == served.version]:
                self.metrics.count_columns(served, Rows.concat(parts))

    def refresh_counts(self) -> None:
        """Take up the impressions that a stream has counted since it published the served model."""
        for counts in filter(None, self._fresh_counts):
            counts.refresh()

    def offer(self, snapshot: BinaryIO, index: int, version: int, loaded_at: float) -> None:
        """Load a model to replace the one at `index`. Raise if it cannot score the current callers' rows."""
        offered = MappedModel.of(snapshot, version, loaded_at, is_verified=True)
        current_since = self.metrics.last_call - _CURRENT_SECONDS
        for called_at, call in list(self._callers.values()):
            if called_at >= current_since:
                try:
                    call.score(offered.model)
                except Refusal as refusal:
                    raise ModelFileError(f"the callers' rows cannot feed the new model: {refusal}") from None
        self._offered = index, offered

    def settle(self, is_accepted: bool, reload_error: str | None) -> None:
        """Start serving the offered model if every process has accepted it, or else drop it."""
        if self._offered and is_accepted:
            index, offered = self._offered
            self._fresh_counts[index] = _counts_of(offered, self._paths[index])
            self.refresh_counts()
            self.served = self.served.with_part(index, offered)
        self._offered = None
        self.reload_error = reload_error

    def _remember_caller(self, call: Call) -> None:
        """Keep a call to test new models with. Callers are told apart by the fields that they send."""
        fields = (*call.rows[0], None, *(call.context or ()))  # None separates the row from the context
        self._callers.pop(fields, None)
        if len(self._callers) >= _MOST_CALLERS:
            del self._callers[next(iter(self._callers))]
        self._callers[fields] = time.monotonic(), call


def _counts_of(served: MappedModel, path: StrPath) -> FreshCounts | None:
    activity = served.model.ensembles[0].encoder.activity
    return FreshCounts(activity, path) if activity else None
