"""What estimators are given, checked: frames, matrices, weights, seeds and thread counts."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import validate_data

from ctr._core.threads import default_threads
from ctr.dataset.rows import NUMBER, Array
from ctr.errors import DataError, SettingError, suggest
from ctr.readers.source import collected


def as_frame(X: Any) -> pd.DataFrame | None:
    """Return any frame, Arrow table or list of dicts as a pandas frame, and anything else as `None`."""
    if isinstance(X, pd.DataFrame):
        return X
    if isinstance(X, list) and X and isinstance(X[0], Mapping):
        return pd.DataFrame(X, dtype=object)
    X = collected(X)
    if hasattr(X, "__arrow_c_stream__") and (hasattr(X, "columns") or hasattr(X, "schema")):
        import pyarrow as pa

        # Arrow's own types keep long ids exact in a column with gaps.
        return (X.to_arrow() if hasattr(X, "to_arrow") else pa.table(X)).to_pandas(types_mapper=pd.ArrowDtype)
    return None


def text_columns(frame: pd.DataFrame) -> list[Any]:
    """The columns whose type is not a number: text, categories, times, lists."""
    return [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biuf"]


def may_hold_ids(frame: pd.DataFrame) -> bool:
    """Return whether a column has integers of several digits, which only the readers can tell from ids."""
    return bool((frame.loc[:, [dtype.kind in "iu" for dtype in frame.dtypes]].max() > 9).any())


def by_name(frame: pd.DataFrame, names: Sequence[Any]) -> pd.DataFrame:
    """These columns, in this order."""
    if list(frame.columns) == list(names):
        return frame
    for name in names:
        if name not in frame.columns:
            raise DataError(f"X has no column {name!r}; {suggest(str(name), map(str, frame.columns))}")
    return frame[list(names)]


def checked(estimator: Any, X: Any, reset: bool, dtype: Any = (np.float64, np.float32)) -> Any:
    """`X` as an array or a CSR matrix as wide as in `fit`. A frame's columns match by name."""
    if (frame := as_frame(X)) is not None:
        X = frame if reset else by_name(frame, getattr(estimator, "feature_names_in_", frame.columns))
    elif sparse.issparse(X):
        _check_indices(X)
    dtype = dtype and list(dtype)
    return validate_data(estimator, X, reset=reset, accept_sparse="csr", dtype=dtype, ensure_all_finite=False)


def _check_indices(X: Any) -> None:
    """scipy lets indices out of range into a matrix, and neither its routines nor our kernels look."""
    try:
        if hasattr(X, "check_format"):
            X.check_format(full_check=True)
        elif X.format == "coo":
            sparse.coo_array((X.data, X.coords), X.shape)
    except ValueError as error:
        raise DataError(f"X is not a valid sparse matrix: {error}") from None


def weights_of(sample_weight: Any, rows: int) -> Array | None:
    """Return `sample_weight` checked: one weight for each row, and none negative."""
    if sample_weight is None:
        return None
    weight = check_array(
        sample_weight, ensure_2d=False, dtype=NUMBER, order="C", copy=True, input_name="sample_weight"
    )
    if weight.shape != (rows,):
        raise DataError(f"sample_weight has the shape {weight.shape}; expected ({rows},), one for each row")
    if weight.min() < 0:
        raise DataError(f"sample_weight cannot be negative, but row {weight.argmin() + 1} has {weight.min()}")
    return weight


def seed_setting(random_state: Any) -> dict[str, Any]:
    """`random_state` as a setting of a spec. `None` leaves the spec's seed, so fits repeat by default."""
    if random_state is None:
        return {}
    is_seed = isinstance(random_state, Integral)
    return {"seed": int(random_state) % 2**31 if is_seed else check_random_state(random_state).randint(2**31)}


def threads_of(n_jobs: Any) -> int:
    """Return the threads for `n_jobs`: `None` and -1 are all cores, and -2 is all but one."""
    if n_jobs is None:
        return default_threads()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise SettingError(f"n_jobs must be None or a whole number other than 0, not {n_jobs!r}")
    return int(n_jobs) if int(n_jobs) > 0 else max(default_threads() + 1 + int(n_jobs), 1)


def forget_fit(estimator: Any) -> None:
    """Drop all fitted state, so that a failed refit cannot leave an old model behind a new width."""
    for name in [name for name in vars(estimator) if name.endswith("_") and not name.endswith("__")]:
        delattr(estimator, name)
