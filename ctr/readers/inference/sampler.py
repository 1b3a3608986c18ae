"""Draws the sample for inference evenly from the data, whose first rows may be unlike the rest."""

from dataclasses import dataclass

import numpy as np

from ctr.dataset.rows import Array
from ctr.readers.inference.sample import CellSample
from ctr.readers.parts import Header, ParsedBlock

SAMPLE_ROWS = 100_000
SAMPLE_BYTES = 64 << 20
_SAMPLE_CELLS = 8_000_000
_LEAST_BLOCKS = 16  # With fewer blocks than this, none is dropped unless they take too much memory.
# Passing over blocks takes time too, so the sample comes from no more than these first rows and bytes.
_MOST_PASSED_ROWS = 1_000_000
_MOST_PASSED_BYTES = 256 << 20


@dataclass(frozen=True)
class _KeptBlock:
    block: ParsedBlock
    positions: Array
    """The position in the block of each of the sample's columns."""
    first_row: int

    def __len__(self) -> int:
        return len(self.block.origin)


class Sampler:
    """Keeps evenly spaced blocks. When they are too many, it drops every other one and doubles its stride.

    Args:
        header: The sample's columns.
        spreads: If false, the sample is the first rows, as it must be for a pipe.
    """

    def __init__(self, header: Header, spreads: bool) -> None:
        self.header = header
        self.stride = 1
        self.rows = 0
        """The rows of the blocks that are kept."""
        self._spreads = spreads
        self._most_rows = min(SAMPLE_ROWS, _SAMPLE_CELLS // (len(header.names) + 1))
        self._kept: list[_KeptBlock] = []
        self._kept_bytes = 0
        self._passed_blocks = 0

    def wants_next(self) -> bool:
        """Count one more block, and return whether to parse it and `add` it."""
        self._passed_blocks += 1
        return (self._passed_blocks - 1) % self.stride == 0

    def add(self, block: ParsedBlock, positions: Array, first_row: int) -> None:
        """Keep a block whose first row has the place `first_row`, counted from 0."""
        self._kept.append(_KeptBlock(block, positions, first_row))
        self.rows += len(block.origin)
        self._kept_bytes += block.nbytes
        is_full = len(self._kept) > _LEAST_BLOCKS and self.rows > 2 * self._most_rows
        if self._spreads and len(self._kept) > 1 and (is_full or self._kept_bytes > SAMPLE_BYTES):
            self._kept = self._kept[::2]
            self.stride *= 2
            self.rows = sum(map(len, self._kept))
            self._kept_bytes = sum(kept.block.nbytes for kept in self._kept)

    @property
    def is_done(self) -> bool:
        """Whether to read no further."""
        most_rows = _MOST_PASSED_ROWS if self._spreads else self._most_rows
        most_bytes = _MOST_PASSED_BYTES if self._spreads else SAMPLE_BYTES
        return self.rows > 0 and (
            self.rows * self.stride >= most_rows or self._kept_bytes * self.stride > most_bytes
        )

    def sample(self, has_reached_end: bool) -> CellSample:
        """Return the first rows of every kept block, the same share of each. Call this only once."""
        share = min(self._most_rows / self.rows, 1) if self._spreads else 1
        tables = []
        places = []
        # Each block is let go of as soon as it has been trimmed.
        for kept in filter(len, (self._kept.pop(0) for _ in range(len(self._kept)))):
            rows = np.arange(np.ceil(share * len(kept)), dtype=np.int64)
            tables.append((kept.block.table.take(rows) if share < 1 else kept.block.table, kept.positions))
            places.append(kept.first_row + rows)
        return CellSample(
            self.header, tables, share / self.stride if has_reached_end else None, np.concatenate(places)
        )
