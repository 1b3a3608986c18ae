"""Fitted state as named arrays: the one form in which it is saved, checkpointed and merged."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctr.errors import ModelFileError

State = dict[str, NDArray[Any]]


def nest(parts: Mapping[str, State]) -> State:
    """Combine several states into one, naming each array `prefix/name` after its key in `parts`."""
    return {f"{prefix}/{name}": array for prefix, state in parts.items() for name, array in state.items()}


def part(state: State, prefix: str) -> State:
    """Return the state that `nest` stored under `prefix`, with the prefix removed from its names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in state.items() if name.startswith(start)}


def checked(state: State, name: str, dtype: Any, *shape: int | None) -> NDArray[Any]:
    """Return `state[name]`, after checking its type and shape and that all its values are finite.

    `None` in `shape` allows any length. A missing or unfit array raises a `ModelFileError`.
    """
    array = state.get(name)
    if array is None:
        raise ModelFileError(f"the array {name!r} is missing")
    has_shape = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    ensure(array.dtype == dtype and has_shape, f"the array {name!r} has the wrong type or shape")
    ensure(is_finite(array), f"the array {name!r} holds values that are not finite")
    return array


def restore(live: State, stored: State) -> None:
    """Copy stored arrays into live ones of the same names, types and shapes."""
    for name, array in live.items():
        array[...] = checked(stored, name, array.dtype, *array.shape)


def is_finite(array: NDArray[Any]) -> bool:
    """Return whether an array is free of NaN and infinity."""
    if array.dtype.kind != "f" or not array.size:
        return True
    # Any NaN or infinity shows in the extremes, and finding those needs no temporary of the array's size.
    return bool(np.isfinite([array.min(), array.max()]).all())


def ensure(holds: Any, fault: str) -> None:
    """Raise a `ModelFileError` with the message `fault` unless the condition `holds`.

    Kernels check no bounds, so stored state is validated with this before it reaches them.
    """
    if not holds:
        raise ModelFileError(fault)
