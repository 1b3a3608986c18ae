"""The largest inputs that the readers accept. Each limit is far above any real click log."""

RECORD_BYTES = 16 << 20  # the length of one line or record
COLUMNS = 100_000  # the columns of a table
FIELDS = 10_000  # the fields or namespaces of a sparse file
ITEMS = 100_000  # the items in one cell, or the features in one sparse row
NESTING = 32  # the depth of a JSON or Python value
VECTOR = 4096  # the numbers in a vector
