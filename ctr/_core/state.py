"""Fitted state as named arrays: the one form in which it is saved, checkpointed and merged."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctr.errors import ModelFileError

State = dict[str, NDArray[Any]]


def nest(parts: Mapping[str, State]) -> State:
    """One state from several, with names like `part/array`."""
    return {f"{prefix}/{name}": array for prefix, state in parts.items() for name, array in state.items()}


def part(state: State, prefix: str) -> State:
    """What `nest` filed under this prefix."""
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in state.items() if name.startswith(start)}


def checked(state: State, name: str, dtype: Any, *shape: int | None) -> NDArray[Any]:
    """A stored array of this type and shape (`None` is any length), with only finite values."""
    array = state.get(name)
    ensure(array is not None, f"the array {name!r} is missing")
    assert array is not None
    fits = array.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
    ensure(array.dtype == dtype and fits, f"the array {name!r} has the wrong type or shape")
    ensure(is_finite(array), f"the array {name!r} holds values that are not finite")
    return array


def restore(live: State, stored: State) -> None:
    """Copy stored arrays into live ones of the same names, types and shapes."""
    for name, array in live.items():
        array[...] = checked(stored, name, array.dtype, *array.shape)


def is_finite(array: NDArray[Any]) -> bool:
    """Whether an array is free of NaN and infinity, found without a temporary of its size."""
    return array.dtype.kind != "f" or not array.size or bool(np.isfinite([array.min(), array.max()]).all())


def ensure(holds: Any, fault: str) -> None:
    """Refuse stored state that kernels, which check no bounds, could not run on."""
    if not holds:
        raise ModelFileError(fault)
