"""Files, frames and records as `Rows`."""

from ctr.readers.formats.records import from_records
from ctr.readers.inference.infer import describe
from ctr.readers.rows.candidates import from_candidates
from ctr.readers.rows.exact_values import Values
from ctr.readers.rows.stream_lines import LineParser
from ctr.readers.skips import Skips
from ctr.readers.source import Data, Source, open_source
from ctr.readers.values.labels import labels_of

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
