"""Files, frames and records as `Rows`."""

from ctr.readers.candidates import from_candidates
from ctr.readers.exact import Values
from ctr.readers.infer import describe
from ctr.readers.labels import labels_of
from ctr.readers.lines import LineParser
from ctr.readers.records import from_records
from ctr.readers.skips import Skips
from ctr.readers.source import Data, Source, open_source

__all__ = [
    "Data",
    "LineParser",
    "Skips",
    "Source",
    "Values",
    "describe",
    "from_candidates",
    "from_records",
    "labels_of",
    "open_source",
]
