"""What the readers refuse. Each limit is far above any real click log."""

RECORD_BYTES = 16 << 20
COLUMNS = 100_000
FIELDS = 10_000
ITEMS = 100_000
NESTING = 32
VECTOR = 4096
