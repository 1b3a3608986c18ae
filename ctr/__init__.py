"""Click-through-rate prediction on CPUs: from a raw log to a stacked, calibrated model."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that `ctr --help` and `ctr predict` import only what they need.
_HOMES = {
    "CTRError": "ctr.errors",
    "Model": "ctr.model",
    "Spec": "ctr.spec",
    "evaluate": "ctr.evaluation",
    "load": "ctr.store",
    "save": "ctr.store",
    "train": "ctr.training",
    "train_folds": "ctr.training",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ctr' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
