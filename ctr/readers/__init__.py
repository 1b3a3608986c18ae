"""Files, frames and records as `Rows`."""

from ctr.readers.infer import describe
from ctr.readers.layout import labels_of
from ctr.readers.source import Data, Source, open_source

__all__ = ["Data", "Source", "describe", "labels_of", "open_source"]
