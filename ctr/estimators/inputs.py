"""Checks and converts the estimators' arguments: frames, matrices, weights, seeds and thread counts."""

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

        table = X.to_arrow() if hasattr(X, "to_arrow") else pa.table(X)
        # With numpy's types, an integer column with missing values would become floats and round long ids.
        return table.to_pandas(types_mapper=pd.ArrowDtype)
    return None


def text_columns(frame: pd.DataFrame) -> list[Any]:
    """Return the columns that are neither numbers nor booleans: text, categories, times and lists."""
    return [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biuf"]


def may_hold_ids(frame: pd.DataFrame) -> bool:
    """Return whether an integer column goes above 9, so that schema inference must decide if it holds ids."""
    integers = frame.loc[:, [dtype.kind in "iu" for dtype in frame.dtypes]]
    return bool((integers.max() > 9).any())


def select_columns(frame: pd.DataFrame, names: Sequence[Any]) -> pd.DataFrame:
    """Return these columns of the frame in this order, or raise a `DataError` if one is missing."""
    if list(frame.columns) == list(names):
        return frame
    for name in names:
        if name not in frame.columns:
            raise DataError(f"X has no column {name!r}; {suggest(str(name), map(str, frame.columns))}")
    return frame[list(names)]


def checked_matrix(estimator: Any, X: Any, reset: bool, dtype: Any = (np.float64, np.float32)) -> Any:
    """Return `X` as an array or a CSR matrix.

    With `reset`, the estimator records the columns. Otherwise they must match, in a frame by name.
    """
    if (frame := as_frame(X)) is not None:
        X = frame if reset else select_columns(frame, getattr(estimator, "feature_names_in_", frame.columns))
    elif sparse.issparse(X):
        _check_indices(X)
    dtype = dtype and list(dtype)
    return validate_data(estimator, X, reset=reset, accept_sparse="csr", dtype=dtype, ensure_all_finite=False)


def _check_indices(X: Any) -> None:
    """Refuse a sparse matrix with indices out of range. Neither scipy's routines nor our kernels check."""
    try:
        if hasattr(X, "check_format"):
            X.check_format(full_check=True)
        elif X.format == "coo":
            sparse.coo_array((X.data, X.coords), X.shape)  # the constructor checks them
    except ValueError as error:
        raise DataError(f"X is not a valid sparse matrix: {error}") from None


def check_label_count(labels: Array, rows: int) -> None:
    """Raise a `DataError` unless there is one label for each row."""
    if len(labels) != rows:
        raise DataError(f"X and y have inconsistent numbers of samples: {rows:,} and {len(labels):,}")


def weights_of(sample_weight: Any, rows: int) -> Array | None:
    """Return `sample_weight` as float32, after checking that each row has one and that none is negative."""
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
    """Return `random_state` as a spec's setting. `None` keeps the spec's seed, so fits are reproducible."""
    if random_state is None:
        return {}
    if isinstance(random_state, Integral):
        return {"seed": int(random_state) % 2**31}
    return {"seed": check_random_state(random_state).randint(2**31)}


def threads_of(n_jobs: Any) -> int:
    """Return the threads for `n_jobs`: `None` and -1 are all cores, and -2 is all but one."""
    if n_jobs is None:
        return default_threads()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise SettingError(f"n_jobs must be None or a whole number other than 0, not {n_jobs!r}")
    return int(n_jobs) if int(n_jobs) > 0 else max(default_threads() + 1 + int(n_jobs), 1)


def forget_fit(estimator: Any) -> None:
    """Delete the fitted attributes, so that a failed refit cannot pair the old model with new columns."""
    for name in [name for name in vars(estimator) if name.endswith("_") and not name.endswith("__")]:
        delattr(estimator, name)
