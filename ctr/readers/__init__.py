"""Reads files, frames and records into `Rows`.

`open_source` is the way in. It turns each input into an `InputPart`, and the data then passes through:

- `io`, which finds files and reads their bytes in blocks of whole records;
- `formats`, which splits a block into a `CellTable`;
- `values`, which parses cells as keys, numbers, times, lists and so on;
- `rows`, which applies a `Schema` to a table to give `Rows`, and a `BadRow` for each row that does not fit.

`inference` works out the schema from a sample of the rows.
"""

from ctr.readers.formats.records import from_records
from ctr.readers.inference.description import describe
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
