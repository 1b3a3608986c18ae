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

from ctr.errors import CTRError
from ctr.rows import NUMBER, Array, Rows
from ctr.state import State
from ctr.threads import in_background, ordered_map

# Rows of the same instant are shuffled within this many seconds, in case the log is sorted by label.
_JITTER = 0.01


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
        self._chance = self._weight_unit = 1.0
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
        self._thin()
        ((sample, _),), self._drawn = self._drawn, []
        return Rows.in_time_order([sample])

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
        chunks = 2 * len(self._blocks)
        inner = sampled_ranks[np.arange(1, chunks) * len(sampled_ranks) // chunks]
        return np.concatenate(([-np.inf], inner, [end]))

    def chunks(self, bounds: Array) -> Iterator[Rows]:
        """The rows from each of these ranks up to the next, in order."""
        cuts = [np.searchsorted(self._read(block["time"], 0, None), bounds) for block in self._blocks]

        def load(part: tuple[int, int]) -> Rows:
            slices = (
                self._slice(block, *cut[list(part)]) for block, cut in zip(self._blocks, cuts, strict=True)
            )
            return self._rescaled(Rows.in_time_order(list(slices)))

        return filter(len, ordered_map(load, pairwise(range(len(bounds))), min(self.threads, 2), ahead=1))

    def _rescaled(self, rows: Rows) -> Rows:
        return rows if rows.weight is None else replace(rows, weight=rows.weight / NUMBER(self._weight_unit))

    def _gather(self, chunks: Iterable[Rows]) -> Iterator[tuple[list[Rows], bool]]:
        """Blocks of ranked rows, each with whether it may stay in memory."""
        parts, size = [], 0
        for chunk in chunks:
            parts.append(replace(chunk, time=ranks(chunk, self._order)))
            self._draw(parts[-1])
            self.rows += len(chunk)
            size += parts[-1].nbytes
            if size >= self.memory // 16:
                self._held += size
                yield parts, self._held <= self.memory
                parts, size = [], 0
        if parts:
            yield parts, self._held + size <= self.memory

    def _draw(self, rows: Rows) -> None:
        tickets = self._lottery.random(len(rows))
        lucky = np.flatnonzero(tickets < self._chance)
        self._drawn.append((rows if len(lucky) == len(rows) else rows.take(lucky), tickets[lucky]))
        self._drawn_rows += len(lucky)
        if self._drawn_rows > 2 * self.sample_rows:
            self._thin()

    def _thin(self) -> None:
        """Keep the rows with the lowest tickets."""
        rows = Rows.concat([rows for rows, _ in self._drawn])
        tickets = np.concatenate([tickets for _, tickets in self._drawn])
        if len(rows) > self.sample_rows:
            self._chance = np.partition(tickets, self.sample_rows)[self.sample_rows]
            kept = np.flatnonzero(tickets < self._chance)
            rows, tickets = rows.take(kept), tickets[kept]
        self._drawn, self._drawn_rows = [(rows, tickets)], len(rows)

    def _store(self, block: tuple[list[Rows], bool]) -> dict[str, Array | _Spilled]:
        parts, stays = block
        state = Rows.in_time_order(parts).state()
        return {name: array if stays else self._spill(array) for name, array in state.items()}

    def _spill(self, array: Array) -> _Spilled:
        try:
            with self._lock:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115  # closed in __exit__
                spilled = _Spilled(self._written, array.dtype, array.shape)
                self._written += self._file.write(array.reshape(-1).view(np.uint8).data)
                self._file.flush()
        except OSError as error:
            raise CTRError(
                f"cannot write the row cache in {tempfile.gettempdir()} after {self._written >> 20} MB: "
                f"{error.strerror}. Free some space, or set TMPDIR to a larger disk"
            ) from error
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
