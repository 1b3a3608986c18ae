"""A simulation's rows as tables."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa

from ctr._core.progress import step
from ctr._core.threads import ordered_map
from ctr.dataset.rows import Array
from ctr.errors import SettingError
from ctr.simulate import ads, criteo
from ctr.simulate.draws import Draws
from ctr.simulate.settings import DRIFT_ROWS, Simulation

if TYPE_CHECKING:
    import pandas as pd

Result = TypeVar("Result")

CHUNK_ROWS = 32_768
_PILOT_ROWS = 50_000


def chunks(simulation: Simulation, size: int = CHUNK_ROWS) -> Iterator[pa.Table]:
    """The log as Arrow tables of at most `size` rows. The rows are the same for any size."""
    if size < 1:
        raise SettingError(f"size must be at least 1, not {size!r}")
    return map_chunks(lambda table: table, simulation, threads=1, size=size)


def frame(simulation: Simulation) -> "pd.DataFrame":
    """The whole log in memory."""
    return pa.concat_tables(chunks(simulation)).to_pandas()


def map_chunks(
    finish: Callable[[pa.Table], Result], simulation: Simulation, threads: int, size: int = CHUNK_ROWS
) -> Iterator[Result]:
    """Draw each chunk and pass it through `finish`, on threads and in order."""
    stop = simulation.start + simulation.rows
    starts = range(simulation.start, stop, size)
    intercept = _intercept(Simulation(shape=simulation.shape, world=simulation.world), simulation.click_rate)

    def work(start: int) -> Result:
        return finish(_table(simulation, np.arange(start, min(start + size, stop)), intercept))

    with step("Simulating", simulation.rows) as advance:
        for start, result in zip(starts, ordered_map(work, starts, threads), strict=True):
            yield result
            advance(min(size, stop - start))


def event_seconds(simulation: Simulation, row: Array) -> tuple[Array, Array]:
    """When each of these "ads" rows is shown, and when its click, if it has one, arrives."""
    dice = _dice(simulation)
    shown = ads.seconds(dice, row, simulation.rows_per_day)
    return shown, shown - (simulation.click_delay * np.log(dice.uniform("delay", row))).astype(np.int64)


def _dice(simulation: Simulation) -> Draws:
    return Draws(f"rows {simulation.seed}")


def _table(simulation: Simulation, row: Array, intercept: float) -> pa.Table:
    dice = _dice(simulation)
    columns, logit = _draw(simulation, dice, row)
    probability = _sigmoid(logit + intercept)
    click = (dice.uniform("click", row) < probability).astype(np.int8)
    leading = {name: columns[name] for name in ("id", "timestamp") if name in columns}
    truth = {"true_probability": probability} if simulation.truth else {}
    return pa.table(leading | {"click": click} | columns | truth)


def _draw(simulation: Simulation, dice: Draws, row: Array) -> tuple[dict[str, pa.Array], Array]:
    world, turns = Draws(f"world {simulation.world}"), row * (simulation.drift / DRIFT_ROWS)
    if simulation.shape == "criteo":
        return criteo.draw(world, dice, row, turns)
    return ads.draw(world, dice, row, turns, ads.seconds(dice, row, simulation.rows_per_day))


@lru_cache(maxsize=64)
def _intercept(still: Simulation, click_rate: float) -> float:
    """The intercept that gives this click rate, by bisection on a day of rows that no seed changes."""
    _, logit = _draw(replace(still, rows_per_day=_PILOT_ROWS), Draws("pilot"), np.arange(_PILOT_ROWS))
    low, high = -20.0, 20.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        low, high = (middle, high) if _sigmoid(logit + middle).mean() < click_rate else (low, middle)
    return low


def _sigmoid(logit: Array) -> Array:
    return 1 / (1 + np.exp(-logit))
