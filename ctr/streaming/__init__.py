"""Keep a model learning from a live source, and resume after any crash. See docs/streaming.md."""

from ctr.streaming.loop import stream
from ctr.streaming.reports import Report
from ctr.streaming.settings import StreamSettings
from ctr.streaming.versions import rollback

__all__ = ["Report", "StreamSettings", "rollback", "stream"]
