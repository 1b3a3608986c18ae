"""Drawing a simulation's rows as Arrow tables or a pandas frame.

Legend, here and in the modules of the two shapes:
    world: The random draws behind the true effects, which depend on `Simulation.world`.
    row_draws: The random draws behind the rows, which depend on `Simulation.seed`.
    row: The number of each row in the endless log.
    turns: For each row, how many times drift has replaced the effects and ids since row 0, as a float.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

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
_PILOT_ROWS = 50_000  # the rows on which the intercept is fitted


def chunks(simulation: Simulation, size: int = CHUNK_ROWS) -> Iterator[pa.Table]:
    """Draw a simulated log a chunk at a time, so that it need not fit in memory.

    Args:
        simulation: The log to draw.
        size: The most rows in each chunk. The rows are the same for any size.

    Returns:
        An iterator over Arrow tables of consecutive rows, with the columns that `frame` describes.

    Raises:
        SettingError: If `size` is less than 1.
    """
    if size < 1:
        raise SettingError(f"size must be at least 1, not {size!r}")
    return map_chunks(lambda table: table, simulation, threads=1, size=size)


def frame(simulation: Simulation) -> "pd.DataFrame":
    """Draw a whole simulated log into memory.

    Args:
        simulation: The log to draw.

    Returns:
        A frame with one row for each impression. Its columns are `id` and `timestamp` (for the "ads" shape
        only), the label `click`, the features, and `true_probability` if `simulation.truth` is set. See
        `Simulation.conversion_rate` for those of conversions.
    """
    return pa.concat_tables(chunks(simulation)).to_pandas()


def offers(simulation: Simulation, ad_numbers: ArrayLike) -> "pd.DataFrame":
    """Take each row of a simulated log as a request, and draw what each of some ads would get there.

    Args:
        simulation: The requests, of the "ads" shape. Its settings for conversions and `truth` are not used.
        ad_numbers: The ads, as whole numbers from 0: the same for all requests, of shape (ads,), or of shape
            (requests, ads). An ad always has the same `ad_id`, `campaign` and `price`.

    Returns:
        A frame with a line for each request and ad, request by request. It has the columns of `frame`, with
        `true_probability`. The lines of a request share their `id`.

    Raises:
        SettingError: If the simulation has another shape.
    """
    if simulation.shape != "ads":
        raise SettingError(f"the {simulation.shape!r} shape has no ads to offer; use 'ads'")
    ad = np.broadcast_to(ad_numbers, (simulation.rows, np.shape(ad_numbers)[-1])).astype(np.int64)
    row = np.arange(simulation.start, simulation.start + simulation.rows).repeat(ad.shape[1])
    intercept = _intercept(simulation.shape, simulation.world, simulation.click_rate)
    clicks_only = replace(simulation, truth=True, conversion_rate=0.0, censored=False)
    return _table(clicks_only, row, intercept, ad.ravel()).to_pandas()


def map_chunks(
    finish: Callable[[pa.Table], Result], simulation: Simulation, threads: int, size: int = CHUNK_ROWS
) -> Iterator[Result]:
    """Yield `finish(table)` for each chunk of the log, in order. Drawing and `finish` both run on threads."""
    stop = simulation.start + simulation.rows
    starts = range(simulation.start, stop, size)
    intercept = _intercept(simulation.shape, simulation.world, simulation.click_rate)

    def work(start: int) -> Result:
        return finish(_table(simulation, np.arange(start, min(start + size, stop)), intercept))

    with step("Simulating", simulation.rows) as advance:
        for start, result in zip(starts, ordered_map(work, starts, threads), strict=True):
            yield result
            advance(min(size, stop - start))


def event_seconds(simulation: Simulation, row: Array) -> tuple[Array, Array]:
    """Return the epoch second at which each "ads" row is shown, and that at which its click would arrive."""
    row_draws = _row_draws(simulation)
    shown_at = ads.seconds(row_draws, row, simulation.rows_per_day)
    delay = -simulation.click_delay * np.log(row_draws.uniform("delay", row))
    return shown_at, shown_at + delay.astype(np.int64)


def conversions(simulation: Simulation, row: Array) -> tuple[Array, Array, Array]:
    """Return, for a click on each "ads" row: its chance of converting, whether it does, and when."""
    row_draws = _row_draws(simulation)
    logit, delay = _draw_conversions(simulation, row_draws, row)
    probability = _sigmoid(logit + _conversion_intercept(simulation.world, simulation.conversion_rate))
    converts = row_draws.uniform("conversion", row) < probability
    second = event_seconds(simulation, row)[1] + delay
    if simulation.censored:
        last_row = np.array([simulation.start + simulation.rows - 1])
        converts &= second <= event_seconds(simulation, last_row)[0]
    return probability, converts, second


def _draw_conversions(simulation: Simulation, row_draws: Draws, row: Array) -> tuple[Array, Array]:
    world, turns = _world_and_turns(simulation, row)
    delays = simulation.conversion_delay, simulation.longest_conversion_delay
    return ads.draw_conversions(world, row_draws, row, turns, *delays)


def _world_and_turns(simulation: Simulation, row: Array) -> tuple[Draws, Array]:
    return Draws(f"world {simulation.world}"), row * (simulation.drift / DRIFT_ROWS)


def _row_draws(simulation: Simulation) -> Draws:
    return Draws(f"rows {simulation.seed}")


def _table(simulation: Simulation, row: Array, intercept: float, ad: Array | None = None) -> pa.Table:
    """Return these rows of the log, with their labels."""
    row_draws = _row_draws(simulation)
    columns, logit = _draw(simulation, row_draws, row, ad)
    probability = _sigmoid(logit + intercept)
    click = (row_draws.uniform("click", row) < probability).astype(np.int8)
    leading = {name: columns[name] for name in ("id", "timestamp") if name in columns}
    truth = {"true_probability": probability} if simulation.truth else {}
    labels: dict[str, Any] = {"click": click}
    if simulation.conversion_rate:
        conversion_probability, would_convert, second = conversions(simulation, row)
        labels["converted_at"] = ads.timestamps(second, missing=~(would_convert & (click == 1)))
        truth |= {"true_conversion_probability": conversion_probability} if simulation.truth else {}
    return pa.table(leading | labels | columns | truth)


def _draw(
    simulation: Simulation, row_draws: Draws, row: Array, ad: Array | None = None
) -> tuple[dict[str, pa.Array], Array]:
    """Return the feature columns of these rows, and their true logits without the intercept."""
    world, turns = _world_and_turns(simulation, row)
    if simulation.shape == "criteo":
        return criteo.draw(world, row_draws, row, turns)
    return ads.draw(world, row_draws, row, turns, ads.seconds(row_draws, row, simulation.rows_per_day), ad)


@lru_cache(maxsize=64)
def _intercept(shape: Literal["ads", "criteo"], world: int, click_rate: float) -> float:
    """Return the intercept that gives `click_rate` on pilot rows, which are the same for every seed."""
    pilot = Simulation(shape=shape, world=world, rows_per_day=_PILOT_ROWS)
    return _intercept_for(_draw(pilot, Draws("pilot"), np.arange(_PILOT_ROWS))[1], click_rate)


@lru_cache(maxsize=64)
def _conversion_intercept(world: int, rate: float) -> float:
    logit, _ = _draw_conversions(Simulation(world=world), Draws("pilot"), np.arange(_PILOT_ROWS))
    return _intercept_for(logit, rate)


def _intercept_for(logit: Array, rate: float) -> float:
    """Find by bisection the intercept at which these logits have a mean probability of `rate`."""
    low, high = -20.0, 20.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        if _sigmoid(logit + middle).mean() < rate:
            low = middle
        else:
            high = middle
    return low


def _sigmoid(logit: Array) -> Array:
    return 1 / (1 + np.exp(-logit))
