"""Parsed rows, kept once and read back in training order: by time if there is one, else shuffled.

Each row gets a rank. Blocks of rows are sorted by rank as they arrive, and spill to a temporary file
once memory's share is used. A range of ranks is then one slice of every block.
"""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from ctr._core.output import scratch_space
from ctr._core.state import State
from ctr._core.threads import in_background, ordered_map
from ctr.dataset.rows import NUMBER, Array, Rows

# Rows of the same instant are shuffled within this many seconds, in case the log is sorted by label.
_JITTER = 0.01
_MANY_BLOCKS = 64


def ranks(rows: Rows, random: np.random.Generator) -> Array:
    """Where each row comes in training. One with no time counts as older than any other."""
    luck = random.random(len(rows))
    return luck if rows.time is None else np.nan_to_num(rows.time, nan=-1e10) + _JITTER * luck


@dataclass(frozen=True)
class _Spilled:
    """An array in the cache file."""

    start: int
    dtype: np.dtype
    shape: tuple[int, ...]


class RowCache:
    """Use in a `with` block. The file has no name, so not even a killed process leaves it behind."""

    def __init__(self, memory: int, sample_rows: int, seed: int, threads: int) -> None:
        self.memory, self.sample_rows, self.threads = memory, sample_rows, threads
        self._order, self._lottery = np.random.default_rng(seed).spawn(2)
        self._blocks: list[dict[str, Array | _Spilled]] = []
        self._drawn: list[tuple[Rows, Array]] = []
        self._weight_unit = 1.0
        self._file: BinaryIO | None = None
        self._lock = threading.Lock()
        self._held = self._written = self._drawn_rows = self.rows = 0

    def __enter__(self) -> "RowCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self._blocks.clear()
        if self._file:
            self._file.close()

    def fill(self, chunks: Iterable[Rows]) -> Rows:
        """Take in all the rows, and return an even sample of them, or all if they are few, in order.

        From here on `Rows.time` holds the rank.
        """
        self._blocks = list(ordered_map(self._store, self._gather(chunks), min(self.threads, 2), ahead=1))
        drawn, self._drawn = self._drawn, []
        tickets = np.sort(np.concatenate([*(tickets for _, tickets in drawn), [1.0]]))
        cut = tickets[min(self.sample_rows, len(tickets) - 1)]
        return Rows.in_time_order([_lucky(*each, cut)[0] for each in drawn])

    def rescale_weights(self, sample: Rows, unit: float) -> Rows:
        """Divide the weights of all rows read from now on, and of the sample, by `unit`."""
        self._weight_unit = unit
        return self._rescaled(sample)

    def unordered(self) -> Iterator[Rows]:
        """All rows, in whatever order is quickest."""
        blocks = (self._slice(block, 0, block["time"].shape[0]) for block in self._blocks)
        return in_background(blocks, self.threads)

    def bounds(self, sampled_ranks: Array, end: float) -> Array:
        """Ranks that cut the rows before `end` into chunks of about a block's size, or half that."""
        chunks = len(self._blocks) + min(len(self._blocks), _MANY_BLOCKS)
        inner = sampled_ranks[np.arange(1, chunks) * len(sampled_ranks) // chunks]
        return np.concatenate(([-np.inf], inner, [end]))

    def chunks(self, bounds: Array) -> Iterator[Rows]:
        """The rows from each of these ranks up to the next, in order."""
        cuts = [np.searchsorted(self._read(block["time"], 0, None), bounds) for block in self._blocks]

        def load(part: tuple[int, int]) -> Rows:
            low, high = part
            filled = [at for at, cut in enumerate(cuts) if cut[low] < cut[high]] or [0]
            slices = [self._slice(self._blocks[at], cuts[at][low], cuts[at][high]) for at in filled]
            return self._rescaled(Rows.in_time_order(slices))

        return filter(len, ordered_map(load, pairwise(range(len(bounds))), min(self.threads, 2), ahead=1))

    def _rescaled(self, rows: Rows) -> Rows:
        if rows.weight is None and self._weight_unit == 1:
            return rows
        return replace(rows, weight=rows.weights / NUMBER(self._weight_unit))

    def _gather(self, chunks: Iterable[Rows]) -> Iterator[tuple[list[Rows], bool]]:
        """Blocks of ranked rows, each with whether it may stay in memory."""
        parts, size, blocks = [], 0, 0
        for chunk in chunks:
            parts.append(replace(chunk, time=ranks(chunk, self._order)))
            self.rows += len(chunk)
            self._draw(parts[-1])
            size += parts[-1].nbytes
            # A pass reads a slice of each block for each chunk, so later blocks grow to keep them few.
            if size >= self.memory // 16 * max(blocks / _MANY_BLOCKS, 1):
                self._held += size
                yield parts, self._held <= self.memory
                parts, size, blocks = [], 0, blocks + 1
        if parts:
            yield parts, self._held + size <= self.memory

    def _draw(self, rows: Rows) -> None:
        """The sample is the rows with the lowest tickets. Keep each row that may still be among them."""
        chance = (self.sample_rows + 8 * self.sample_rows**0.5) / self.rows
        self._drawn.append(_lucky(rows, self._lottery.random(len(rows)), chance))
        self._drawn_rows += len(self._drawn[-1][0])
        if self._drawn_rows > 4 * self.sample_rows:
            self._drawn = [_lucky(*drawn, chance) for drawn in self._drawn]
            self._drawn_rows = sum(len(rows) for rows, _ in self._drawn)

    def _store(self, block: tuple[list[Rows], bool]) -> dict[str, Array | _Spilled]:
        parts, stays = block
        state = Rows.in_time_order(parts).state()
        return {name: array if stays else self._spill(array) for name, array in state.items()}

    def _spill(self, array: Array) -> _Spilled:
        with scratch_space(), self._lock:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115  # closed in __exit__
            spilled = _Spilled(self._written, array.dtype, array.shape)
            self._written += self._file.write(array.reshape(-1).view(np.uint8).data)
            self._file.flush()
        return spilled

    def _read(self, array: Array | _Spilled, start: int, stop: int | None) -> Array:
        if not isinstance(array, _Spilled):
            return array[start:stop]
        assert self._file
        part = np.empty(((array.shape[0] if stop is None else stop) - start, *array.shape[1:]), array.dtype)
        row_bytes = array.dtype.itemsize * int(np.prod(array.shape[1:]))
        with self._lock:
            self._file.seek(array.start + start * row_bytes, os.SEEK_SET)
            self._file.readinto(part.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return part

    def _slice(self, block: dict[str, Array | _Spilled], start: int, stop: int) -> Rows:
        state: State = {}
        first = last = 0
        if "items.offsets" in block:
            offsets = self._read(block["items.offsets"], start, stop + 1)
            state["items.offsets"], first, last = offsets - offsets[0], offsets[0], offsets[-1]
        for name in block.keys() - state.keys():
            state[name] = self._read(block[name], *((first, last) if "." in name else (start, stop)))
        return Rows.from_state(state)


def _lucky(rows: Rows, tickets: Array, chance: float) -> tuple[Rows, Array]:
    chosen = np.flatnonzero(tickets < chance)
    return rows if len(chosen) == len(rows) else rows.take(chosen), tickets[chosen]
