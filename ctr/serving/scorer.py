"""What each process that scores holds: the model, and a little of its recent calls."""

import threading
import time
from typing import BinaryIO

import msgspec

from ctr.dataset.rows import Rows
from ctr.errors import ModelFileError
from ctr.serving.calls import Call, Refusal, ScoredCall, parse
from ctr.serving.metrics import Tally
from ctr.serving.published import Mapped

# A caller is current if it came this shortly before the latest call to any process.
_CURRENT_SECONDS, _MOST_CALLERS = 20, 64
# At most this many calls and rows between two ticks are searched for unseen values.
_SAMPLED_CALLS, _SAMPLED_ROWS = 200, 2000


class ScoringService:
    """A call reads `served` once, so a swap never splits one."""

    def __init__(self, served: Mapped, tally: Tally) -> None:
        self.served, self.tally = served, tally
        self.problem: str | None = None
        """Why the file is not the model being served."""
        self._offered: Mapped | None = None
        self._callers: dict[tuple[object, ...], tuple[float, Call]] = {}
        self._samples: list[tuple[int, ScoredCall]] = []
        self._sampled_rows, self._counting = 0, threading.Lock()

    def answer(self, route: str, body: bytes) -> bytes:
        call, served = parse(route, body), self.served
        if not call.rows:
            return b'{"probabilities":[]}'
        scored = call.score(served.model)
        self.tally.count_scores(scored.probabilities)
        self._remember(Call([call.rows[0]], call.context))
        if len(self._samples) < _SAMPLED_CALLS and self._sampled_rows < _SAMPLED_ROWS:
            self._samples.append((served.version, scored))
            self._sampled_rows += len(call.rows)
        return msgspec.json.encode({"probabilities": scored.probabilities.tolist()})

    def tick(self) -> None:
        """Count the unseen and missing values of the sampled calls."""
        with self._counting:
            samples, served, self._samples, self._sampled_rows = self._samples, self.served, [], 0
            if parts := [scored.sample() for version, scored in samples if version == served.version]:
                self.tally.count_columns(served, Rows.concat(parts))

    def offer(self, snapshot: BinaryIO, version: int, loaded_at: float) -> None:
        """Make ready a new model, or raise if the current callers' rows cannot feed it."""
        offered, since = (
            Mapped.of(snapshot, version, loaded_at, True),
            self.tally.last_call - _CURRENT_SECONDS,
        )
        for when, call in list(self._callers.values()):
            if when >= since:
                try:
                    call.score(offered.model)
                except Refusal as refusal:
                    raise ModelFileError(f"the callers' rows cannot feed the new model: {refusal}") from None
        self._offered = offered

    def settle(self, problem: str | None) -> None:
        """Serve the model that was offered, unless any process had a problem with it."""
        if self._offered and not problem:
            self.served = self._offered
        self._offered, self.problem = None, problem

    def _remember(self, call: Call) -> None:
        """Callers are told apart by the fields that they send."""
        fields = (*call.rows[0], None, *(call.context or ()))
        self._callers.pop(fields, None)
        if len(self._callers) >= _MOST_CALLERS:
            del self._callers[next(iter(self._callers))]
        self._callers[fields] = time.monotonic(), call
