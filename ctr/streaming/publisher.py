"""Decides which of a stream's models are served."""

import logging
import time

from ctr.model import store
from ctr.model.model import Model
from ctr.streaming.guard import Verdict
from ctr.streaming.pipeline import Pipeline
from ctr.streaming.versions import Versions


class Publisher:
    """Publishes each model that has learned something new, unless the referee objects.

    Args:
        versions: The published models of the state folder.
        first: The model that the operator gave, which is the referee's reference.
        with_compact: Whether to publish a compact model too.
        is_resumed: Whether the stream goes on from a checkpoint, and so from the served version.

    Attributes:
        version: The served version.
        time: When it was published, in epoch seconds.
        rows: The rows and corrections that the stream had learned by then. None if the operator's model has
            yet to be served.
        verdict: The verdict on the last model that was to be published.
    """

    def __init__(self, versions: Versions, first: Model, with_compact: bool, is_resumed: bool) -> None:
        self._versions = versions
        self._first = first
        self._with_compact = with_compact
        self.version = versions.current()
        self.time = versions.model.stat().st_mtime if versions.model.exists() else None
        self.rows = self.version.rows if self.version and is_resumed else None
        self.verdict = Verdict()

    def publish(self, model: Model, pipeline: Pipeline) -> bool:
        """Publish the pipeline's model, or a preview of it. Return whether it was written."""
        previewed_rows = model.ensembles[0].rows_learned - pipeline.model.ensembles[0].rows_learned
        rows = pipeline.updates + previewed_rows
        if rows == self.rows:
            return False
        earlier = self.verdict
        self.verdict = Verdict() if self.rows is None else pipeline.verdict(model, self._reference_for(model))
        if self.verdict.objection:
            if not earlier.objection:
                logging.getLogger("ctr").warning(self.verdict.objection)
            return False
        if not self._versions.publish(model, rows, self._with_compact):
            return False
        self.note_served(rows)
        self.time = time.time()
        return True

    def note_served(self, rows: int) -> None:
        """Record that the folder's current version is the stream's model after so many `rows`."""
        self.rows = rows
        self.version = self._versions.current()

    def forget(self) -> None:
        """Forget the served model and the verdict, because the operator has chosen another model."""
        self.rows = None
        self.verdict = Verdict()

    def _reference_for(self, model: Model) -> Model:
        """A rollback may have gone back past a hand-over, to a model that reads other columns."""
        return self._first if self._first.reads_like(model) else store.load(self._versions.model)
